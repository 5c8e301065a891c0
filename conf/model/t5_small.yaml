# For workload=t5_encoder. The sizes are those of the checkpoint's encoder.
source: google-t5/t5-small
num_layers: 6
hidden_size: 512
num_attention_heads: 8
kv_channels: 64
ffn_hidden_size: 2048
gated: false
vocab_size: 32128
seq_length: 128
