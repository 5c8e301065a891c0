num_layers: 24
hidden_size: 1024
num_attention_heads: 16
seq_length: 2048
vocab_size: 50257
