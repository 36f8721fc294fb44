kind: bf16 # products in bf16; master weights, reductions and optimizer state in fp32
