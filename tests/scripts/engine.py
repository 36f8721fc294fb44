"""DeepSpeed's engine with one line of attach, for 12 steps of two micro-batches. All ranks take the same 6 samples."""

import os
import sys

import deepspeed
import torch
from torch import nn

import keepstep

stage, out, *flags = sys.argv[1:]
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 33), nn.Tanh(), nn.Linear(33, 1))
model[0].weight.requires_grad = False
zero = {"stage": int(stage), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
if stage == "3":
    zero |= {"stage3_param_persistence_threshold": 20, "sub_group_size": 100}
if "--offload" in flags:
    zero["offload_optimizer"] = {"device": "cpu"}
config = {
    "train_micro_batch_size_per_gpu": 6,
    "gradient_accumulation_steps": 2,
    "bf16": {"enabled": "--bf16" in flags},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_max_lr": 0.01}},
    "zero_force_ds_cpu_optimizer": False,
    "zero_optimization": zero,
}
if "--fp32-gradients" in flags:
    config["data_types"] = {"grad_accum_dtype": "fp32"}
trained = [weight for weight in model.parameters() if weight.requires_grad]
groups = [{"params": trained[:2], "weight_decay": 0}, {"params": trained[2:]}]
engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)
objects = {"model": model, "optimizer": optimizer} if "--parts" in flags else {"engine": engine}
session = keepstep.attach(**objects)
for step in range(session.step, 12):
    for micro in range(1 if "--too-often" in flags else 2):
        x = torch.randn(6, 7, generator=torch.Generator().manual_seed(2 * step + micro)).to(model[0].bias.dtype)
        loss = (engine(x) - x[:, :1]).pow(2).mean()
        engine.backward(loss)
        engine.step()
    session.end_step(loss=loss, engine_step=engine.global_steps)
session.finish()
with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=stage == "3"):
    if os.environ["RANK"] == "0":
        torch.save({name: weight.clone() for name, weight in model.state_dict().items()}, out)
os._exit(0)  # gloo's threads may abort an interpreter that is shutting down, which torchrun takes for a failure
