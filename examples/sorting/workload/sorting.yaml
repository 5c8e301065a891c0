_target_: sorting.Sorting
size: 10000
method: builtin
