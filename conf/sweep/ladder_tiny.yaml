# @package _global_
# Three tiny sizes for a CPU. Give it data.path=, from `megasweep data --tokenizer bytes`.
defaults:
  - override /hardware: cpu

model:
  seq_length: 32
  vocab_size: 256
  position_embedding_type: rope
  init_method_std: 0.15 # from 0.02, models this narrow learn little more than the letters' frequencies

train:
  tokens_per_parameter: 2
  common_batch_size: 16
  evals: 2
  eval_tokens: 4096
  split: 90,10,0
  micro_batch_size: auto

megatron:
  args:
    lr_warmup_fraction: 0.1

layouts: one
parity: false # a run is never held to another's losses

hydra:
  sweeper:
    params:
      model:
        - {name: 7k, num_layers: 1, hidden_size: 16, num_attention_heads: 2}
        - {name: 13k, num_layers: 1, hidden_size: 24, num_attention_heads: 3}
        - {name: 21k, num_layers: 1, hidden_size: 32, num_attention_heads: 4}
      train.lr: 4e-3,1.5e-2,6e-2
      train.global_batch_size: 8,16
