# For workload=t5_encoder. The sizes are those of the checkpoint's encoder.
source: google/t5-v1_1-xxl
num_layers: 24
hidden_size: 4096
num_attention_heads: 64
kv_channels: 64
ffn_hidden_size: 10240
gated: true
vocab_size: 32128
seq_length: 512
