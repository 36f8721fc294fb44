"""Hugging Face Trainer on the benchmark shape, or on a GPU on the work of `gpu.py`. For torchrun, or `keepstep run`."""

import argparse
import json
import os
import sysconfig
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--precision", default="bf16")
parser.add_argument("--save-every", type=int, default=0)
parser.add_argument("--deep", action="store_true", help="a GPT-2 with many small tensors")
parser.add_argument("--large", action="store_true", help="ten times the parameters")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--lora", help="the folder of the model to adapt")
parser.add_argument("--mixture", help="the folder of its config.json")
parser.add_argument("--liger", action="store_true")
parser.add_argument("--gpu-micro-batch", type=int)
parser.add_argument("--gpu-work", type=json.loads)
flags, env = parser.parse_args(), os.environ
out, gpu = flags.out, flags.gpu_work
rank, ranks, attempt = (int(env[key]) for key in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))


class Rows(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if gpu:
            torch.cuda.synchronize()
        if rank == ranks - 1:
            with (out / "metrics.jsonl").open("a") as file:
                row = {"step": state.global_step, "attempt": attempt, "time": time.time(), "pid": os.getpid()}
                print(json.dumps(row), file=file)


# A fresh store for each restart: without one, torchrun's restarts often meet the last attempt's addresses.
store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timedelta(minutes=5))
backend, length = ("nccl", gpu["length"]) if gpu else ("gloo", 256)
dist.init_process_group(backend, store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=ranks)
text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes()[: 256 * 320] * (length // 256)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.tensor(list(text)).view(-1, length)]
shape = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "intermediate_size": 1024}
if flags.large:
    shape = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 16, "intermediate_size": 3072}
shape |= {"vocab_size": 257, "use_cache": False}
if flags.lora:
    from peft import LoraConfig, get_peft_model

    base = LlamaForCausalLM.from_pretrained(flags.lora, dtype=torch.bfloat16, use_kernels=False)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
elif flags.mixture:
    with torch.device("cuda" if gpu else "cpu"):
        settings = AutoConfig.from_pretrained(flags.mixture, output_router_logits=True, use_cache=False)
        model = AutoModelForCausalLM.from_config(settings)
elif flags.deep:
    settings = GPT2Config(vocab_size=257, n_positions=256, n_embd=128, n_layer=16, n_head=2, use_cache=False)
    model = GPT2LMHeadModel(settings)
else:
    with torch.device("cuda" if gpu else "cpu"):
        model = LlamaForCausalLM(LlamaConfig.from_dict(gpu["settings"] if gpu else shape))
arguments = TrainingArguments(
    str(out),
    max_steps=10**6,
    per_device_train_batch_size=flags.gpu_micro_batch or 8,
    gradient_accumulation_steps=gpu["batch"] // flags.gpu_micro_batch if gpu else 1,
    save_strategy="steps" if flags.save_every else "no",
    save_steps=flags.save_every or 1,
    save_total_limit=2,
    bf16=flags.precision == "bf16",
    torch_compile=flags.compile,
    use_liger_kernel=flags.liger,
    optim="adamw_torch_fused",
    use_cpu=not gpu,
    ddp_backend=backend,
    ddp_find_unused_parameters=False,
    report_to="none",
    disable_tqdm=True,
)
whole = [path.parent for path in out.glob("checkpoint-*/trainer_state.json")]
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Rows()])
trainer.train(str(max(whole, key=lambda path: int(path.name.split("-")[1]))) if whole else None)
