"""TRL's DPO with LoRA, on made-up pairs that prefer the right sum."""

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import DPOConfig, DPOTrainer

set_seed(0)
pairs = [{"prompt": f"{n} + {n} =", "chosen": f" {2 * n}", "rejected": f" {2 * n + 1}"} for n in range(8)]
has_gpu = torch.cuda.is_available()
trainer = DPOTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    args=DPOConfig(
        "out", max_steps=4, per_device_train_batch_size=2, save_strategy="no", use_cpu=not has_gpu, bf16=has_gpu
    ),
    train_dataset=Dataset.from_list(pairs),
    peft_config=LoraConfig(r=4),
)
trainer.train()
trainer.save_model("adapter")
