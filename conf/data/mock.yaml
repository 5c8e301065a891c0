# Megatron makes up the tokens.
path: null
