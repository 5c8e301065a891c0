# Every setting, with its default. A group's file sets only what it changes.
defaults:
  - _self_
  - model: gpt_tiny
  - hardware: auto
  - dtype: auto
  - fp8: none
  - impl: auto
  - parallel: auto
  - train: short
  - data: mock
  - launcher: local
  - sweep: null
  - override hydra/sweeper: megasweep

gpus: 1 # the world size; processes on hardware=cpu
dtype: auto # bf16, and fp32 on a CPU
impl: auto # te, and local on a CPU
parity: auto # one starting checkpoint for all layouts; auto is true below a billion parameters
out: null # the sweep folder; by default outputs/MODEL-HASH, where HASH stands for the runs
max_points: 100000

parallel: # each takes a value, a list or auto
  dp: null # takes the rest
  tp: auto
  pp: auto
  sp: false
  sizes: null # the sizes that auto may choose

model:
  name: null # the file's name
  num_layers: ???
  hidden_size: ???
  num_attention_heads: ???
  seq_length: ???
  vocab_size: 50257
  max_position_embeddings: null # seq_length
  ffn_hidden_size: null # 4 x hidden_size
  init_method_std: 0.02

train:
  micro_batch_size: 2
  global_batch_size: 16
  train_iters: 20
  seed: 1234
  lr: 1.0e-3
  min_lr: 0.0
  lr_decay_style: cosine
  lr_warmup_iters: 0
  adam_beta1: 0.9
  adam_beta2: 0.95
  weight_decay: 0.1
  clip_grad: 1.0
  attention_dropout: 0.0
  hidden_dropout: 0.0
  split: 98,2,0
  eval_iters: 2
  eval_interval: null # only at the end
  log_interval: 1

fp8:
  name: null # the file's name
  format: null
  recipe: null
  margin: 0 # these three apply to the delayed recipe alone
  amax_history_len: 1024
  amax_compute_algo: max

data:
  path: null # a .bin/.idx prefix, or a blend: [0.7, PREFIX, 0.3, PREFIX]

hardware:
  name: null # the file's name
  device: cuda
  compute_capability: null
  memory_gb: null
  gpu_name: null # a regular expression that recognises this GPU in nvidia-smi's output

launcher:
  name: local
  devices: null # the GPUs to use; by default every visible one
  max_parallel: null # as many runs as the devices allow
  timeout_min: null

megatron:
  path: null # a Megatron-LM checkout; by default the built-in trainer
  args: {}

env:
  CUDA_DEVICE_MAX_CONNECTIONS: 1 # Megatron requires it for tensor parallelism

hydra:
  help:
    app_name: megasweep run
    template: |
      Run a sweep and write its report: megasweep run [FLAGS] KEY=VALUE ...

      Comma lists, range() and glob() sweep, with or without --multirun. For example:
        megasweep run model=gpt_126m gpus=8 parallel.sp=auto fp8=none,hybrid out=first

      == Groups (GROUP=OPTION) ==
      $APP_CONFIG_GROUPS
      == Settings (KEY=VALUE, +env.NAME=VALUE, +megatron.args.FLAG=VALUE) ==
      $CONFIG
      == Flags ==
      $FLAGS_HELP
