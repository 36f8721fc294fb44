"""Makes the mistake that its argument names. It has no process group of its own."""

import os
import sys
from pathlib import Path

import torch

import keepstep

mistake, rank = sys.argv[1], int(os.environ["RANK"])
model = torch.nn.Linear(2, 3 if Path("wider").exists() else 2)
optimizer = torch.optim.SGD([{"params": model.parameters(), "note": Path() if mistake == "unstorable" else None}])
session = keepstep.attach(model=model, optimizer=optimizer)
if mistake == "twice":
    keepstep.attach(model=model)
steps = {"unequal": 3 + rank, "reshaped": 5}.get(mistake, 3)
for step in range(1 if mistake == "from the start" else session.step + 1, steps + 1):
    if mistake == "reshaped" and step == 5:
        Path("wider").touch()
        os.kill(os.getpid(), 9)
    session.end_step(loss=torch.nan if mistake == "nan" and step == 3 else 1.0)
if mistake != "unfinished":
    session.finish()
