# @package _global_
# Four sizes at two budgets, over learning rate and batch size. Give it data.path= and hardware=.
model:
  seq_length: 2048
  vocab_size: 50257 # GPT-2's, as `megasweep data` makes by default
  swiglu: true
  normalization: RMSNorm
  position_embedding_type: rope
  disable_bias_linear: true

train:
  common_batch_size: 1024 # each batch size that divides it ends, and evaluates, at the same tokens
  evals: 4
  eval_tokens: 10M
  micro_batch_size: auto

megatron:
  args:
    lr_warmup_fraction: 0.05

layouts: one # the predictor gives each run a layout that fits, on one of these counts
gpus: [1, 2, 4, 8]
parity: false # a run is never held to another's losses

parallel:
  sp: usual
  distributed_optimizer: usual
  overlap_grad_reduce: usual
  overlap_param_gather: usual

hydra:
  sweeper:
    params:
      model:
        - {name: 44m, num_layers: 6, hidden_size: 512, num_attention_heads: 8}
        - {name: 124m, num_layers: 12, hidden_size: 768, num_attention_heads: 12}
        - {name: 251m, num_layers: 16, hidden_size: 1024, num_attention_heads: 16}
        - {name: 534m, num_layers: 24, hidden_size: 1280, num_attention_heads: 20}
      train.tokens_per_parameter: 10,40 # two, so that a law can tell size from tokens
      train.lr: 5e-4,1e-3,2e-3,4e-3,8e-3
      train.global_batch_size: 32,128,512
