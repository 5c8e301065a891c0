# The GPT-3 paper lists 24 heads of 128, which do not make its width; 16 do.
num_layers: 24
hidden_size: 2048
num_attention_heads: 16
seq_length: 2048
vocab_size: 50257
