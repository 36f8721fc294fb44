# The default sizes: 0.9M parameters with the byte tokenizer. Trains on a CPU.
name: tiny
