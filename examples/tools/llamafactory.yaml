model_name_or_path: model
dataset_dir: .  # for dataset_info.json
dataset: chats
template: chatml
output_dir: trained
overwrite_output_dir: true

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_dropout: 0.1

num_train_epochs: 3
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 1.0e-2
logging_steps: 3
save_strategy: "no"  # keepstep saves the run
report_to: none

# For a CPU
use_cpu: true
