num_layers: 96
hidden_size: 12288
num_attention_heads: 96
seq_length: 2048
vocab_size: 50257
