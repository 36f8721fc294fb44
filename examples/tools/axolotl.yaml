base_model: model
datasets:
  - path: data/train.jsonl
    type: chat_template
dataset_num_proc: 1
sequence_len: 64
output_dir: trained
seed: 0

adapter: lora
lora_r: 4
lora_alpha: 8
lora_dropout: 0.1
lora_target_linear: true

num_epochs: 3
micro_batch_size: 2
gradient_accumulation_steps: 2
optimizer: adamw_torch
learning_rate: 1.0e-2
logging_steps: 3
save_strategy: "no"  # keepstep saves the run

# For a CPU
bf16: false
plugins: [on_cpu.OnCpu]
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false
lora_embedding_kernel: false
