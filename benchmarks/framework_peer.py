"""Lightning, or DeepSpeed's ZeRO-2, on the benchmark shape. For torchrun, or `keepstep run`."""

import argparse
import json
import os
import sysconfig
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("framework", choices=["lightning", "deepspeed"])
parser.add_argument("--precision", default="bf16")
parser.add_argument("--save-every", type=int, default=0)
parser.add_argument("--deep", action="store_true", help="a GPT-2 with many small tensors")
flags, env = parser.parse_args(), os.environ
rank, ranks, attempt = (int(env[key]) for key in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))


def write_row(step):
    if rank == ranks - 1:
        with (flags.out / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, "attempt": attempt, "time": time.time(), "pid": os.getpid()}), file=file)


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def on_train_batch_start(self, *_):  # after the last step's save, as a run's row is
            if self.global_step > self.resumed_step:
                write_row(self.global_step)

        def on_train_start(self):
            self.resumed_step = self.global_step

        def configure_optimizers(self):
            return optimizer

    saver = lightning.pytorch.callbacks.ModelCheckpoint(flags.out, every_n_train_steps=flags.save_every)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_steps=10**6,
        precision="bf16-mixed" if flags.precision == "bf16" else "32-true",
        callbacks=[saver] if flags.save_every else [],
        enable_checkpointing=bool(flags.save_every),
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(Module(), loader, ckpt_path=max(flags.out.glob("*.ckpt"), key=os.path.getmtime, default=None))


def with_deepspeed():
    import deepspeed

    import keepstep

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    zero = {"stage": 2, "reduce_bucket_size": 2**22, "allgather_bucket_size": 2**22}
    config = {"train_micro_batch_size_per_gpu": 8, "bf16": {"enabled": flags.precision == "bf16"}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"zero_optimization": zero})
    if (flags.out / "latest").exists():
        engine.load_checkpoint(flags.out)
    session = keepstep.attach(engine=engine)
    for batch in session.batches(loader, epochs=10**6):
        engine.backward(loss := engine(batch, labels=batch).loss)
        engine.step()
        if flags.save_every and engine.global_steps % flags.save_every == 0:
            engine.save_checkpoint(flags.out, tag=str(engine.global_steps // flags.save_every % 2))
        write_row(engine.global_steps)
        session.end_step(loss=loss)


# A fresh store for each restart: without one, torchrun's restarts often meet the last attempt's addresses.
store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timedelta(minutes=5))
dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=ranks)
text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes()[: 256 * 320]
rows = torch.tensor(list(text)).view(-1, 256)
loader = DataLoader(rows, batch_size=8, sampler=DistributedSampler(rows))
if flags.deep:
    settings = GPT2Config(vocab_size=257, n_positions=256, n_embd=128, n_layer=16, n_head=2, use_cache=False)
    model = GPT2LMHeadModel(settings)
else:
    shape = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "intermediate_size": 1024}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=257, use_cache=False, **shape))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
with_lightning() if flags.framework == "lightning" else with_deepspeed()
