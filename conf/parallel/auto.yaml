tp: auto
pp: auto
