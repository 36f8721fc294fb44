# Llama 3.1 8B: 8,030,261,248 parameters.
name: llama3-8b
dim: 4096
n_layers: 32
n_heads: 32
n_kv_heads: 8
ffn_dim: 14336
vocab_size: 128256
rope_theta: 500000.0
rope_scaling: 8.0
