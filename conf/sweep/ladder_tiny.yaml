# @package _global_
# Three tiny sizes for a CPU. Give it data.path=, from `megasweep data --tokenizer bytes`.
defaults:
  - override /hardware: cpu

model:
  seq_length: 32
  vocab_size: 256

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
        - {name: 8k, num_layers: 1, hidden_size: 16, num_attention_heads: 2}
        - {name: 14k, num_layers: 1, hidden_size: 24, num_attention_heads: 3}
        - {name: 22k, num_layers: 1, hidden_size: 32, num_attention_heads: 4}
      train.lr: 3e-3,1e-2,3e-2
      train.global_batch_size: 8,16
