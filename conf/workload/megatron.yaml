_target_: megasweep.sweeps.workloads.megatron.Megatron
