# Llama 3.2 1B: 1,235,814,400 parameters.
name: llama3-1b
dim: 2048
n_layers: 16
n_heads: 32
n_kv_heads: 8
ffn_dim: 8192
vocab_size: 128256
tie_embeddings: true
rope_theta: 500000.0
rope_scaling: 32.0
