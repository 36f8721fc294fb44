# @package _global_
# Qwen3-30B-A3B from scratch, on 16 nodes of 8 H100s. A node divides each layer's 128 experts, and four nodes shard a replica.
# Give it data.path.
# NOT RUN at this size, nor on any GPU. The memory that it leaves free is for ranks whose experts get more than their share.
defaults:
  - override /model: transformers
  - override /parallel: hsdp
  - override /precision: bf16
  - override /launcher: slurm

model: {source: Qwen/Qwen3-30B-A3B, init: random}
parallel: {ep: 8, shards: 32}
data: {path: YOUR_DATA, seq_len: 4096}
train: {steps: 100000, global_batch: 512, micro_batch: 1}
optim: {lr: 3.0e-4}
eval: {every: 500, max_samples: 256}
launcher: {nodes: 16, gpus_per_node: 8, mem: 0, time: 1d}
