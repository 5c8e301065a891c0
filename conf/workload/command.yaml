_target_: megasweep.sweeps.workloads.command.Command
command: ??? # a line or a list of words, with placeholders such as {tp} and {micro_batch_size}
processes: rank # one for each rank, or one for each node if the command starts its own ranks
shell: false # run the line in bash
params: {} # your own values, such as +workload.params.lr=1e-3,1e-4 for {lr}
same_work: [] # the params that leave the work as it is, so that their runs are ranked together
patterns: {} # regular expressions with one group: iteration, loss, step_ms, step_s, ...
