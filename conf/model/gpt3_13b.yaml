# The GPT-3 paper lists a width of 5140, but its 40 heads of 128 make 5120.
num_layers: 40
hidden_size: 5120
num_attention_heads: 40
seq_length: 2048
vocab_size: 50257
