# @package _global_
# Llama 2 70B LoRA with the settings and target of MLPerf Training v4.1 (mlcommons/training_policies), on 8 H100s.
# Give it GovReport's training and validation splits as data.path and data.val_path, in prompt/completion rows.
# MLPerf adapts one fused QKV layer, and this adapts q, k and v separately, so it is not a valid submission.
# It also takes precision=fp8, which halves the frozen weights, and parallel.tp up to 8.
# NOT RUN at this size, nor on any GPU.
defaults:
  - override /model: pretrained
  - override /adapter: lora
  - override /parallel: fsdp
  - override /precision: bf16
  - override /launcher: slurm

model: {source: meta-llama/Llama-2-70b-hf}
adapter: {rank: 16, alpha: 32, dropout: 0.1, targets: [q_proj, k_proj, v_proj, o_proj]}
data: {path: YOUR_DATA, seq_len: 8192}
train: {steps: 1024, global_batch: 8, micro_batch: 1, recompute: full}
optim: {lr: 4.0e-4, schedule: cosine, warmup_steps: 0, min_lr_fraction: 0, beta2: 0.999, weight_decay: 1.0e-4, grad_clip: 0.3}
eval: {every: 48, target_loss: 0.925}
launcher: {nodes: 1, gpus_per_node: 8, mem: 0, time: 4h}
