"""What the tests of frameworks share."""

import json
import subprocess
import sys
from pathlib import Path

import torch

from tests import saboteurs
from tests.scripts.project import KILL, SEALED

ARGS = "launcher.procs_per_node=2", "checkpoint.memory.every=1", "--"


def torchrun(*command, ranks=2):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, f"--nproc-per-node={ranks}", *command], check=True, timeout=600)


def with_kills(run, steps, rank=1):
    """Kills a rank once in each of these steps."""
    run.plant(saboteurs.at_a_step("True", SEALED))
    run.plant(saboteurs.at_a_step(f"rank == {rank} and step in {steps} and once()", KILL, "step_computed"))
    return run


def assert_same_outputs(folder, other):
    """What the script itself has written: its logs, its mean loss and its weights."""
    ours, theirs = (json.loads(Path(each, "result.json").read_text()) for each in (folder, other))
    assert ours == theirs
    torch.testing.assert_close(*(torch.load(f"{each}/weights.pt") for each in (folder, other)), rtol=0, atol=0)


def verdicts(run):
    return {event["last_resume"] for event in run.events("resume_checked")} - {"unchecked"}
