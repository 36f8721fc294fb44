"""A user's project for the tests of `keepstep run -- train.py`."""

import json
import signal

import torch

import keepstep as library

KILL = f"os.kill(os.getpid(), {signal.SIGKILL:d})"
SEALED = "[sealed.result() for sealed in session.checkpoints._sealing.values()]"

# It counts to --steps on all ranks, waits at the step that `gate` names, and saves its count at SIGTERM.
TRAIN = """
import atexit, json, os, random, signal, sys, time
from pathlib import Path
import numpy, torch, torch.distributed as dist
import trainer
from conf import settings

home, steps, rank = Path.cwd(), int(sys.argv[2]), int(os.environ["RANK"])
signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
atexit.register(print, "atexit has run")
dist.init_process_group("gloo")
step = int((home / "saved").read_text()) if (home / "saved").exists() else 0
start = {
    "step": step, "version": trainer.VERSION, "name": __name__, "args": sys.argv[1:], "path": sys.path[0],
    "data": Path(__file__).with_name("data.bin").read_text(), "env": dict(os.environ),
    "random": [random.random(), numpy.random.rand(), torch.rand(()).item()], "hash": hash("text"),
}
with open(home / f"starts-{rank}", "a") as file:
    print(json.dumps(start), file=file)
unclosed = open(home / f"unclosed-{rank}", "w")
unclosed.write("flushed")
def refer_to_globals(): pass  # a cycle, so that only the garbage collector would find the file
while step < steps:
    dist.all_reduce(votes := torch.tensor([len(signals), (home / f"gate-{step}").exists()]))
    if votes[0]:
        time.sleep(0.5)
        print(f"Saving {step} after {len(signals)} SIGTERM")
        (home / f"saved-{rank}").write_text(str(step))
        (home / f"saved-{rank}").replace(home / "saved")
        break
    if votes[1]:
        (home / f"waits-at-{step}").touch()
        time.sleep(0.05)
    else:
        step += 1
dist.destroy_process_group()
print(f"Rank {rank} ends at {step}")
"""


def make_project(folder):
    """It has a `trainer.py` and a `conf/` of its own, as keepstep does."""
    (folder / "conf").mkdir(parents=True)
    (folder / "conf/settings.py").touch()
    (folder / "trainer.py").write_text("VERSION = 1")
    (folder / "train.py").write_text(TRAIN)
    (folder / "data.bin").write_text("data")
    return folder


def starts(project, rank):
    """What that rank saw at each of its starts."""
    file = project / f"starts-{rank}"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def assert_same_result(run, other):
    """The losses, and every bit of the last checkpoint's state."""
    assert run.curve() == other.curve()
    ours, theirs = (library.load_checkpoint(each.path) for each in (run, other))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert torch_bytes(ours[name]) == torch_bytes(theirs[name]), name


def torch_bytes(value):
    """Nested state with each tensor as its bytes, so that `==` compares bits."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: torch_bytes(item) for key, item in value.items()}
    return type(value)(map(torch_bytes, value)) if type(value) in (list, tuple) else value
