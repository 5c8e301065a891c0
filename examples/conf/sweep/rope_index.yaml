# @package _global_
# What do images and videos add to the time of GLM-4V's rotary position index?
defaults:
  - override /workload: function

workload: # the paths start at --config-dir
  function: ../rope_index.py:get_rope_index
  inputs: ../rope_index.py:batch
  check: ../rope_index.py:check_shapes
  params:
    rows: 2
  size: tokens
  variant: path
  baseline: text
  requires:
    too few tokens to hold the media: path == 'text' or tokens - tokens // 4 >= 144
  max_seconds: 1

hydra:
  sweeper:
    params:
      workload.params.tokens: 1,2,4,8,16,32,64,128,256,512,1024,2048,4096,8192,16384,32768,65536,131072
      workload.params.path: text,multimodal
