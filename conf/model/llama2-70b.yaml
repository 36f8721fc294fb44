# Llama 2 70B: 68,976,648,192 parameters.
name: llama2-70b
dim: 8192
n_layers: 80
n_heads: 64
n_kv_heads: 8
ffn_dim: 28672
vocab_size: 32000
