_target_: megasweep.sweeps.workloads.function.Function
function: ??? # what is timed: MODULE:NAME or FILE.py:NAME
inputs: ??? # builds its arguments
check: null # looks at its output
params: {} # for inputs, or else for the function
size: null # the parameter along which latency is plotted
variant: null # the parameter whose values are compared; by default the function itself
baseline: null # the variant that speed-ups are over; by default the first
requires: {} # a reason to reject a point: the condition on params that avoids it
fresh_inputs: false # build them anew before each call, for a function that changes them
warmup: 10
calls: 200
max_seconds: 2 # after which the timed calls stop early
