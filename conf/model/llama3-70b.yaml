# Llama 3.1 70B: 70,553,706,496 parameters.
name: llama3-70b
dim: 8192
n_layers: 80
n_heads: 64
n_kv_heads: 8
ffn_dim: 28672
vocab_size: 128256
rope_theta: 500000.0
rope_scaling: 8.0
