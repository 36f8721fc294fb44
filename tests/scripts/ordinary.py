"""An ordinary loop. Its arguments each give it one habit. It kills itself once, after step 11, if `kill` exists."""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import keepstep

habits = set(sys.argv[1:])
torch.manual_seed(0)
x, y = torch.randn(64, 8), torch.randn(64, 1)
model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
weights = list(model.parameters())
is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
optimizer = torch.optim.AdamW(weights[::-1] if "reordered" in habits and is_restart else weights, 1e-2)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
scaler = torch.GradScaler("cpu", growth_interval=4)
average = torch.optim.swa_utils.AveragedModel(model)
updates, previous = 0, torch.zeros(8, 8)

objects = {"model": model, "optimizer": optimizer}
if "forgetful" not in habits:
    objects |= {"scheduler": scheduler, "scaler": scaler, "average": average}
if "larger" in habits and is_restart:
    objects["extra"] = nn.Linear(64, 64)
if "no variables" not in habits:
    objects["loop"] = keepstep.variables(globals(), "updates", "previous")
session = keepstep.attach(**objects)
if "late scheduler" in habits:
    late = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def batches():
    if "own iterator" in habits:
        endless = itertools.chain.from_iterable(itertools.repeat(DataLoader(range(64), 8, generator=torch.Generator())))
        yield from (next(endless) for _ in range(session.step, 24))
    elif "from the start" in habits:
        yield from (torch.randint(64, (8,)) for _ in range(24))
    else:
        for _ in range(session.epoch, 3):
            yield from session.batches(torch.randperm(int(Path("samples").read_text())).split(8))


limit = 20 if "own limit" in habits else None
for indices in batches():
    if limit and updates >= limit:
        break
    inputs = x[indices] + (0 if "no variables" in habits else previous)
    loss = nn.functional.mse_loss(model(inputs * (torch.nan if "bad" in habits and updates == 4 else 1)), y[indices])
    scaler.scale(loss).backward()
    if "accumulates" not in habits or updates % 2:
        if "own schedule" in habits:
            optimizer.param_groups[0]["lr"] = 1e-2 / (1 + updates)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        average.update_parameters(model)
    updates, previous = updates + 1, x[indices] / 10
    session.end_step(loss=loss)
    time.sleep(0.02)
    if updates == 11 and Path("kill").exists():
        Path("kill").replace("samples") if Path("kill").read_text() else Path("kill").unlink()
        os.kill(os.getpid(), 9)
session.finish()
