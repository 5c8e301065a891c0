# @package _global_
# Which layout of four L40S is fastest, and does FP8 help?
defaults:
  - override /model: gpt_350m
  - override /hardware: l40s

gpus: 4
parallel:
  sp: auto
train:
  global_batch_size: 64
  train_iters: 50
  lr: 3.0e-4

hydra:
  sweeper:
    params:
      fp8: none,hybrid,current
      train.micro_batch_size: 2,4
