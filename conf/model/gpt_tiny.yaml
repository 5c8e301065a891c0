num_layers: 4
hidden_size: 64
num_attention_heads: 4
seq_length: 32
vocab_size: 256
