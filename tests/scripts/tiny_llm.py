"""transformers' Trainer, or one of TRL's, on a tiny Llama with dropout. Most have 4 steps an epoch, for 3."""

import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import tokenizers
import torch
import transformers
from transformers import Trainer

import keepstep

kind, out, *flags = sys.argv[1:]
if kind != "trainer" or "--lora" in flags:
    from peft import LoraConfig, get_peft_model
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
    from trl.trainer.callbacks import BEMACallback

    lora = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])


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


def shard_on_a_cpu():
    """On a CPU, Accelerate falls back to DDP. This makes it take its paths for GPUs, over gloo."""
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    arguments.update(use_cpu=False, dataloader_pin_memory=False)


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
if "--workers" in flags:
    arguments |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
if "--by-length" in flags:
    arguments["train_sampling_strategy"] = "group_by_length"
if "--saves" in flags:
    arguments |= {"save_strategy": "steps", "save_steps": 3}
if "--find-batch" in flags:
    arguments["auto_find_batch_size"] = True
if "--fsdp" in flags:
    shard_on_a_cpu()
    arguments |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
if stage := next((flag[-1] for flag in flags if flag.startswith("--zero")), None):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    shard_on_a_cpu()
    zero = {"stage": int(stage), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    batch = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    arguments |= {"deepspeed": {"zero_optimization": zero, **batch}}

if kind == "sft":
    data = datasets.Dataset.from_dict({"text": texts(28, 8)})
    config, average = SFTConfig(**arguments, bf16=False), BEMACallback(update_freq=2, update_after=2)
    trainer = SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[average])
elif kind == "grpo":  # a generation lasts for three steps
    data = datasets.Dataset.from_dict({"prompt": texts(28, 3)})
    generating = {"num_generations": 2, "max_completion_length": 4, "steps_per_generation": 2, "num_iterations": 3}
    config = GRPOConfig(**arguments, **generating, max_steps=12, bf16=False)

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    trainer = GRPOTrainer(model, reward, config, train_dataset=data, processing_class=tokenizer)
elif kind == "dpo":
    pairs = {"prompt": [f"{text} " for text in texts(28, 3)], "chosen": texts(28, 4), "rejected": texts(28, 5)}
    data = datasets.Dataset.from_dict(pairs)
    config = DPOConfig(**arguments, eval_strategy="steps", eval_steps=5, bf16=False, disable_dropout=False)
    trainer = DPOTrainer(
        model, args=config, train_dataset=data, eval_dataset=data, processing_class=tokenizer, peft_config=lora
    )
else:
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts(28, 8))["input_ids"]]
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
    plateau = {} if stage else plateau  # DeepSpeed steps the scheduler, with no metric
    evaluation = {"eval_strategy": "epoch", "eval_on_start": True, "metric_for_best_model": "loss"}
    config = transformers.TrainingArguments(**arguments | plateau | evaluation | {"num_train_epochs": 5})
    callbacks = [Decay(), transformers.EarlyStoppingCallback(2, 10)]  # it ends the training after 3 epochs
    model = get_peft_model(model, lora) if "--lora" in flags else model
    trainer = Trainer(model, config, train_dataset=rows, eval_dataset=rows[:4], callbacks=callbacks)

if "--model-init" in flags:  # as hyperparameter_search leaves a Trainer
    trainer.model_init, trainer.model, trainer.model_wrapped = lambda: model, None, None
if "--line" in flags:
    keepstep.attach_trainer(trainer)
output = trainer.train(transformers.trainer_utils.get_last_checkpoint(out) if Path(out).exists() else None)
if "--twice" in flags:
    trainer.train()
assert trainer.is_deepspeed_enabled == bool(stage)
weights = trainer.model.state_dict() | (average.running_model.state_dict(prefix="average.") if kind == "sft" else {})
if "--fsdp" in flags:
    assert model.lm_head.weight.to_local().shape == (32 // trainer.args.world_size, 16)
    weights = {name: weight.full_tensor() for name, weight in weights.items()}
if stage == "3":
    weights = {
        name: deepspeed.utils.safe_get_full_fp32_param(w) for name, w in model.named_parameters() if w.requires_grad
    }
if trainer.is_world_process_zero():
    timed = ("_runtime", "_per_second", "_time")
    timed += ("total_flos",) if stage == "3" else ()  # it counts the weights that happen to be gathered
    logs = [{k: v for k, v in row.items() if not k.endswith(timed)} for row in trainer.state.log_history]
    Path(out).mkdir(exist_ok=True)
    Path(out, "result.json").write_text(json.dumps({"loss": output.training_loss, "logs": logs}))
    torch.save(weights, Path(out, "weights.pt"))
os._exit(0)  # gloo's threads may abort an interpreter that is shutting down, which torchrun takes for a failure
