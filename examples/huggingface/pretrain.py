"""transformers' Trainer on a tiny Llama, which learns the bytes of this file."""

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
text = torch.tensor(list(Path(__file__).read_bytes()))
rows = [{"input_ids": ids, "labels": ids} for ids in text.unfold(0, size=32, step=4)]
shape = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
arguments = TrainingArguments(
    "out",
    max_steps=40,
    learning_rate=5e-3,
    eval_strategy="steps",
    eval_steps=20,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(LlamaForCausalLM(shape), arguments, train_dataset=rows[:-16], eval_dataset=rows[-8:])
trainer.train()
