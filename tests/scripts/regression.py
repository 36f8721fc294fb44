"""A small DDP loop. Its first argument is its number of steps, and the others each give it one oddity."""

import os
import sys
import time

import torch
import torch.distributed as dist

import keepstep

steps, oddities = int(sys.argv[1]), sys.argv[2:]
is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
if "unseeded" in oddities:
    torch.seed()  # from the system's entropy, and so anew at each start
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
history = []


def train():
    history.append(0)
    loss = model(torch.randn(8, 4) + len(history) / 1000 * ("forgetful" in oddities)).square().mean().tanh()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    return loss


while "unattached" in oddities:
    train()

session = keepstep.attach(model=model, optimizer=optimizer, scheduler=scheduler)
for step in range(session.step + 1, steps + 1):
    if "slow rank" in oddities or "slow node" in oddities:
        is_slow = dist.get_rank() == 1 and ("slow rank" in oddities or is_first_attempt)
        time.sleep(0.25 if is_slow else 0.05)
        with session.section("plots"):
            time.sleep(0.25 if dist.get_rank() == 0 else 0)
    loss = train()
    is_spike = "spikes" in oddities and (step == 15 or (step == 12 and is_first_attempt))
    session.end_step(loss=loss + 5 * is_spike)
session.finish()
dist.destroy_process_group()
