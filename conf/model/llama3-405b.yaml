# Llama 3.1 405B: 405,853,388,800 parameters.
name: llama3-405b
dim: 16384
n_layers: 126
n_heads: 128
n_kv_heads: 8
ffn_dim: 53248
vocab_size: 128256
rope_theta: 500000.0
rope_scaling: 8.0
