num_layers: 12
hidden_size: 768
num_attention_heads: 12
seq_length: 2048
vocab_size: 50257
