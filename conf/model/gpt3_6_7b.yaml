num_layers: 32
hidden_size: 4096
num_attention_heads: 32
seq_length: 2048
vocab_size: 50257
