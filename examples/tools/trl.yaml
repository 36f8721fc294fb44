model_name_or_path: model
dataset_name: data
output_dir: trained

num_train_epochs: 3
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 1.0e-2
logging_steps: 3
save_strategy: "no"  # keepstep saves the run

# For a CPU
use_cpu: true
bf16: false
