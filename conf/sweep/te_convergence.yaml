# @package _global_
# The GPT-126m matrix that Transformer Engine ran in its CI until March 2025.
defaults:
  - override /model: gpt_126m
  - override /dtype: bf16
  - override /train: te_convergence

skip_oversized: false # the matrix is the same on every GPU

parallel:
  dp: auto
  sp: auto
  sizes: [1, 2, 4]

fp8:
  margin: 0
  amax_history_len: 32
  amax_compute_algo: max

env:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
  NVTE_FLASH_ATTN: 1
  NVTE_ALLOW_NONDETERMINISTIC_ALGO: 0

hydra:
  sweeper:
    params:
      impl: te,local
      fp8: none,hybrid
