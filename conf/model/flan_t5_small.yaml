# For workload=t5_encoder. The sizes are those of the checkpoint's encoder.
source: google/flan-t5-small
num_layers: 8
hidden_size: 512
num_attention_heads: 6
kv_channels: 64
ffn_hidden_size: 1024
gated: true
vocab_size: 32128
seq_length: 128
