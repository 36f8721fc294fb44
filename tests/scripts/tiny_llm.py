"""transformers' Trainer, or TRL's DPO with LoRA, on a tiny Llama with dropout. Each has 4 steps an epoch, for 3."""

import json
import sys
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
from transformers import Trainer

import keepstep

kind, out, *flags = sys.argv[1:]
if kind == "dpo":
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer


class Decay(transformers.TrainerCallback):
    """It has state of its own, and changes the optimizer's at the start of each epoch."""

    epochs = 0

    def on_epoch_begin(self, args, state, control, optimizer, **_):
        self.epochs += 1
        optimizer.param_groups[0]["weight_decay"] += 0.01 * self.epochs

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def texts(count, length):
    ids = torch.randint(3, 32, (count, length), generator=torch.Generator().manual_seed(count + length))
    return [" ".join(map(str, row)) for row in ids.tolist()]


transformers.set_seed(0)
if "--unseeded" in flags:
    torch.seed()  # from the system's entropy, and so anew at each start
shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, attention_dropout=0.1, **shape))
vocabulary = {word: n for n, word in enumerate(["PAD", "BOS", "EOS", *map(str, range(3, 32))])}
words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="PAD"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.TokenizersBackend(tokenizer_object=words, pad_token="PAD", bos_token="BOS", eos_token="EOS")
arguments = {
    "output_dir": out,
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 3,
    "learning_rate": 1e-2,
    "logging_steps": 3,
    "save_strategy": "no",
    "disable_tqdm": True,
}

if "--half-batch" in flags:
    arguments |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
if "--max-steps" in flags:
    arguments["max_steps"] = 12

if kind == "dpo":
    pairs = {"prompt": [f"{text} " for text in texts(28, 3)], "chosen": texts(28, 4), "rejected": texts(28, 5)}
    data = datasets.Dataset.from_dict(pairs)
    config = DPOConfig(**arguments, eval_strategy="steps", eval_steps=5, bf16=False, disable_dropout=False)
    lora = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    trainer = DPOTrainer(
        model, args=config, train_dataset=data, eval_dataset=data, processing_class=tokenizer, peft_config=lora
    )
else:
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts(28, 8))["input_ids"]]
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
    evaluation = {"eval_strategy": "epoch", "eval_on_start": True, "metric_for_best_model": "loss"}
    config = transformers.TrainingArguments(**arguments | plateau | evaluation | {"num_train_epochs": 5})
    callbacks = [Decay(), transformers.EarlyStoppingCallback(2, 10)]  # it ends the training after 3 epochs
    trainer = Trainer(model, config, train_dataset=rows, eval_dataset=rows[:4], callbacks=callbacks)

keepstep.attach_trainer(trainer)
output = trainer.train()
if trainer.is_world_process_zero():
    timed = ("_runtime", "_per_second")
    logs = [{k: v for k, v in row.items() if not k.endswith(timed)} for row in trainer.state.log_history]
    Path(out).mkdir(exist_ok=True)
    Path(out, "result.json").write_text(json.dumps({"loss": output.training_loss, "logs": logs}))
    torch.save(trainer.model.state_dict(), Path(out, "weights.pt"))
