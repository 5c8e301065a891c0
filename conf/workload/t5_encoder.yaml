# @package _global_
defaults:
  - override /model: t5_small

train:
  global_batch_size: 8 # the sequences of a call, so that every layout does the same work
  micro_batch_size: auto # each dp rank's share; a number here decides the batch instead

workload:
  _target_: megasweep.sweeps.workloads.t5_encoder.T5Encoder
  compile: false # with torch.compile
  compile_backend: null # inductor, and neuron on hardware=neuron
  process_group: null # gloo on a CPU, nccl on GPUs, and neuron on hardware=neuron
  warmup: 3
  calls: 20
  tolerance: null # of the check against the unsharded model; by default it follows the dtype
