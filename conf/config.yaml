# Every setting, with its default. A group's file sets only what it changes.
defaults:
  - _self_
  - preset: none # before the other groups, so that their files win over it
  - model: gpt_tiny
  - hardware: auto
  - dtype: auto
  - fp8: none
  - impl: auto
  - parallel: auto
  - train: short
  - data: mock
  - launcher: local
  - workload: megatron
  - sweep: null
  - override hydra/sweeper: megasweep

gpus: 1 # the world size; processes on hardware=cpu
dtype: auto # bf16, and fp32 on a CPU
impl: auto # te, and local on a CPU
parity: auto # one starting checkpoint for all layouts; auto is true below a billion parameters
repeats: 1 # run every point on this many seeds, from train.seed up; a verdict on FP8 needs 3
out: null # the sweep folder; by default outputs/MODEL-HASH, where HASH stands for the runs
image: null # a container image; see launcher.container
max_points: 100000
filter: null # keep only the points that meet this, such as tp <= gpus_per_node
layouts: all # as predicted, fastest keeps one for each count of gpus, and one also chooses the count
job_tokens: null # the full job that a short sweep stands for; days and cost are then that job's
skip_oversized: true # do not launch the runs that are predicted not to fit in memory
validate: auto # put each run to Megatron's own validation; auto does in `run` and `tune`, with torch
rehearse: false # run a shrunken copy of a GPU sweep on this machine's CPU
rehearsal_ranks: null # the most ranks in a rehearsal; by default what memory allows, up to 32
trackers: [] # any of tensorboard, wandb and mlflow

preset:
  name: null # the file's name

workload: # its file adds its own settings
  name: null # the file's name

parallel: # each takes a value, a list or auto; all but the sizes also take usual
  dp: null # takes the rest
  tp: auto
  pp: auto
  sp: false
  vpp: 1 # model chunks on each pipeline rank
  cp: 1
  ep: 1
  etp: 1
  first_stage_layers: null # as many as the other stages
  last_stage_layers: null
  layout: null # Megatron's pipeline layout, such as Et*3|(tt|)*29,m|L; auto balances the stages
  dispatcher: alltoall # of tokens to experts; allgather, deepep, hybridep or ncclep
  ep_overlap: false # hide a micro-batch's all-to-alls behind another's work
  recompute: none # selective or full
  recompute_modules: null # what selective recomputes, such as mla_up_proj+mlp; null is core_attn
  offload_modules: null # whose inputs wait in the host's memory, such as expert_fc1+moe_act
  fsdp: none # what Megatron-FSDP shards: no_shard, optim, optim_grads or optim_grads_params
  distributed_optimizer: false
  overlap_grad_reduce: false
  overlap_param_gather: false
  precision_aware_optimizer: false
  optimizer_offload: false # keep its state, and do its step, on the host
  tp_comm_overlap: false
  attention_backend: default # TE's choice; flash, fused or unfused
  sizes: null # the sizes that auto may choose

model:
  name: null # the file's name
  num_layers: ???
  hidden_size: ???
  num_attention_heads: ???
  seq_length: ???
  vocab_size: 50257
  max_position_embeddings: null # seq_length
  ffn_hidden_size: null # 4 x hidden_size, or about 8/3 x with swiglu
  swiglu: false
  init_method_std: 0.02
  num_query_groups: null # one for each head
  kv_channels: null # hidden_size / num_attention_heads
  normalization: null # LayerNorm
  norm_epsilon: null # 1e-5
  position_embedding_type: null # learned_absolute
  rotary_base: null # 10000
  untie_embeddings_and_output_weights: false
  disable_bias_linear: false
  add_qkv_bias: false
  qk_layernorm: false
  num_experts: null
  moe_router_topk: null # 2
  moe_router_pre_softmax: false
  moe_ffn_hidden_size: null # ffn_hidden_size
  moe_shared_expert_intermediate_size: null
  moe_layer_freq: null # every layer; N for every Nth, or a list of 0 and 1
  moe_shared_expert_gate: false
  moe_latent_size: null # the experts work at the model's width
  moe_router_score_function: null # softmax
  moe_router_num_groups: null # a token may choose any experts
  moe_router_group_topk: null # the groups that it chooses them from
  moe_router_topk_scaling_factor: null
  moe_router_enable_expert_bias: false
  quick_geglu: false # in place of swiglu
  squared_relu: false
  glu_linear_offset: null # 0
  activation_func_clamp_value: null
  window_size: null # full attention; 127,0 is a window of 128 tokens
  window_attn_skip_freq: null # every layer has the window; N for all but every Nth, or a list
  softmax_type: null # vanilla; off-by-one, or learnable for attention sinks
  attention_output_gate: false
  qk_l2_norm: false
  multi_latent_attention: false
  q_lora_rank: null # the queries are not compressed
  kv_lora_rank: null # 32
  qk_head_dim: null # 128
  qk_pos_emb_head_dim: null # 64
  v_head_dim: null # 128
  rope_type: null # yarn with latent attention
  rotary_scaling_factor: null # 1; these three are YaRN's
  mscale: null # 1
  mscale_all_dim: null # 0
  mtp_num_layers: null # of multi-token prediction, besides num_layers
  mtp_use_repeated_layer: false
  experimental_attention_variant: null # gated_delta_net or dsa
  linear_attention_freq: null # N for a gated delta net in all but every Nth layer, or a list
  linear_conv_kernel_dim: null # 4
  linear_key_head_dim: null # 128
  linear_value_head_dim: null # 128
  linear_num_key_heads: null # 16
  linear_num_value_heads: null # 32
  hybrid_layer_pattern: null # a letter for each layer, such as M-M*-E; needs megatron.script
  hybrid_override_pattern: null # its name before Megatron 0.17
  mamba_state_dim: null # 128
  mamba_head_dim: null # 64
  mamba_num_groups: null # 8
  mamba_num_heads: null # 2 x hidden_size / mamba_head_dim
  # Only for workload=t5_encoder:
  source: null # a Hugging Face model, or a folder
  gated: false # the feed-forward of T5 v1.1

train:
  micro_batch_size: 2 # a value, a list, auto or usual
  global_batch_size: 16 # auto is 16, or the first multiple of it that the most GPUs divide
  train_iters: 20 # either of the next two replaces it, as does megatron.args.train_samples
  tokens: null # a budget, such as 1e12 or 20B, from which each run counts its steps
  tokens_per_parameter: null # the same for each of the model's parameters, embeddings included
  common_batch_size: null # round budgets to whole steps of this, so its divisors see equal tokens
  seed: 1234
  lr: 1.0e-3
  min_lr: 0.0
  lr_decay_style: cosine
  lr_warmup_iters: 0
  lr_wsd_decay_fraction: null # 0.2; the share of the run in which lr_decay_style=WSD decays
  adam_beta1: 0.9
  adam_beta2: 0.95
  weight_decay: 0.1
  clip_grad: 1.0
  attention_dropout: 0.0
  hidden_dropout: 0.0
  split: 98,2,0
  eval_iters: 2
  eval_tokens: null # in each evaluation, whatever the batch size; replaces eval_iters
  eval_interval: null # only at the end
  evals: null # this many, evenly spaced; replaces eval_interval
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
  attention_mask: false # load a seq x seq mask under impl=te too, which never reads it

hardware:
  name: null # the file's name
  device: cuda
  compute_capability: null
  memory_gb: null
  peak_tflops: null # dense bf16, which MFU is measured against
  gpu_hour_price: null # in any currency, for the cost of the full job
  gpus_per_node: 8 # launcher.gpus_per_node replaces it
  nvlink_domain: null # the GPUs that NVLink joins, if that is more than a node's
  gpu_name: null # a regular expression that recognises this GPU in nvidia-smi's output
  multicast: null # whether an NVSwitch joins a node's GPUs; by default on capability 9 and 10
  # Step times are predicted where these three and peak_tflops are set. Each is for one GPU, one way.
  memory_gb_s: null
  node_link_gb_s: null
  network_gb_s: null
  host_link_gb_s: 64 # to the host's memory, for offloading; this is PCIe 5
  # What a run gets of those peaks. `megasweep fit` finds yours.
  matmul_efficiency: 0.75
  attention_efficiency: 0.5
  memory_efficiency: 0.8
  node_link_efficiency: 0.7
  network_efficiency: 0.8
  node_link_latency_us: 5
  network_latency_us: 30
  launch_us: 45 # the host's time for each kernel
  fp8_speedup: 1.8 # of a matrix product
  expert_efficiency: 0.8 # of the experts' grouped products, against a dense one
  expert_launch_factor: 1.0 # times launch_us, in a layer of experts
  all_to_all_efficiency: 0.8 # of the tokens' way to their experts, against a ring
  activation_factor: 1.0 # times the activations that are counted
  usable_memory: 0.975 # the GiB that torch can allocate, for each GB of memory_gb

launcher:
  name: local
  max_parallel: null # the most runs at once
  timeout_min: null # for each run
  hang_factor: null # a run has hung after this many step times without progress,
  hang_min: 5 # but never in under these minutes,
  startup_min: 30 # nor in under these while it starts, evaluates or saves
  stop_after_failures: 3 # cancel the rest when this many first runs die of one set-up error
  stop_diverged: auto # stop a run whose loss has blown up; auto does, but in runs cut to a few steps
  prune: auto # stop a run that is clearly behind its rivals; auto does in a search for loss
  container: none # what runs an image: none, apptainer or pyxis
  mounts: [] # PATH or HOST:INSIDE[:ro], besides the sweep folder, the data and the checkout
  python: null # the ranks' interpreter; megasweep's own, or python3 in an image
  # Only for launcher=local:
  devices: null # the GPUs to use; by default every visible one
  # Only for launcher=slurm:
  partition: null
  account: null
  qos: null
  constraint: null
  exclude: null
  readmit: null # repaired nodes, which the sweep had excluded for their failures
  gpus_per_node: null # the partition's most; on hardware=cpu, the ranks on a node
  gpu_request: gres # or gpus-per-node, or none
  gpu_type: null
  cpus_per_gpu: null # a GPU's share of its node's CPUs
  supervisor_python: null # a Python with megasweep on the nodes; by default the one that submits
  setup: [] # shell lines that precede each job
  sbatch: {} # any other option, such as exclusive: true
  srun: [] # any other option, such as --mpi=pmix
  report_sbatch: {} # what differs for the small job that writes the report
  max_requeues: 2
  single_allocation: false
  wait: null # for the runs to end; the command does not, and megasweep.run() does
  dry_run: false

megatron:
  path: null # a Megatron-LM checkout; by default the built-in trainer
  script: null # the entry, such as pretrain_hybrid.py, within path or anywhere
  version: null # that of the checkout, or of the built-in trainer
  args: {}

tracking: # for trackers=; all stays on this machine unless the last two say otherwise
  project: null # W&B's project, by default megasweep, and MLflow's experiment, by default the sweep
  group: null # the sweep folder's name
  entity: null # W&B's team
  wandb_mode: null # online; by default $WANDB_MODE, or else offline
  mlflow_uri: null # a server or a store; by default $MLFLOW_TRACKING_URI, or else mlruns in out

tune: # only for `megasweep tune`
  max_runs: 30 # in the folder, with the repeats
  max_gpu_hours: null # of all attempts in the folder
  steps: 12 # of each run, in a search for a layout
  parallel: 3 # runs at once on Slurm; on one machine only a search for loss shares out the GPUs
  finalists: 3 # the most layouts or settings that are repeated
  repeats: auto # the seeds that each of them runs on; auto is 3, or 1 in a search for loss
  seed: 0 # of Optuna's draws, in a search for loss

sharding: {} # more rules for `explain` and for a T5 encoder, such as embed: dp

env:
  CUDA_DEVICE_MAX_CONNECTIONS: auto # 1 where Megatron needs it; otherwise 8, or 32 on Blackwell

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
      --config-dir, -cd DIR    a folder with your own configs and options
      --config-path, -cp DIR   the same, and start from its config.yaml
      --config-name, -cn NAME  the config to start from
      --cfg, -c job|hydra|all  show the config of the first point, and run nothing
      --resolve                with --cfg, fill in the interpolations
      --package, -p KEY        with --cfg, show only this part
      --info, -i [TOPIC]       show Hydra's config, defaults, defaults-tree, plugins or searchpath
      --multirun, -m           implied: lists always sweep
      --help, -h               show this text
