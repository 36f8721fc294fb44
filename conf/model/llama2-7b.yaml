# Llama 2 7B: 6,738,415,616 parameters.
name: llama2-7b
dim: 4096
n_layers: 32
n_heads: 32
n_kv_heads: 32
ffn_dim: 11008
vocab_size: 32000
