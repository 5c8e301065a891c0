# @package _global_
# The demo's first part: every layout of one and two ranks, where fp32 shows any difference.
defaults:
  - override /hardware: cpu
  - override /dtype: fp32

parallel:
  sp: auto

train:
  micro_batch_size: 4

hydra:
  sweeper:
    params:
      gpus: 1,2
