"""Hugging Face Trainer on the benchmark shape, saving every step. For torchrun; `python benchmarks/peer.py FOLDER`."""

import json
import os
import sys
import sysconfig
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

out, env = Path(sys.argv[1]), os.environ
rank, attempt = int(env["RANK"]), int(env["TORCHELASTIC_RESTART_COUNT"])


class Rows(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if rank == 1:
            with (out / "metrics.jsonl").open("a") as file:
                row = {"step": state.global_step, "attempt": attempt, "time": time.time(), "pid": os.getpid()}
                print(json.dumps(row), file=file)


# A fresh store for each restart: without one, torchrun's restarts often meet the last attempt's addresses.
store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timedelta(minutes=5))
dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=2)
text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes()[: 256 * 320]
rows = [{"input_ids": ids, "labels": ids} for ids in torch.tensor(list(text)).view(-1, 256)]
shape = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "intermediate_size": 1024}
arguments = TrainingArguments(
    str(out),
    max_steps=10**6,
    per_device_train_batch_size=8,
    save_steps=1,
    save_total_limit=2,
    bf16=env["PRECISION"] == "bf16",
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    report_to="none",
    disable_tqdm=True,
)
whole = [path.parent for path in out.glob("checkpoint-*/trainer_state.json")]
trainer = Trainer(
    LlamaForCausalLM(LlamaConfig(vocab_size=257, **shape)), arguments, train_dataset=rows, callbacks=[Rows()]
)
trainer.train(str(max(whole, key=lambda path: int(path.name.split("-")[1]))) if whole else None)
