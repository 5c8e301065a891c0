tp: 1
pp: 1
