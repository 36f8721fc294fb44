"""Console scripts, and an adapter of a user's own."""

import re
from pathlib import Path

import pytest

import keepstep as library
from tests.harness import REPO, keepstep
from tests.scripts.frameworks import ARGS, verdicts, with_kills
from tests.scripts.project import assert_same_result

pytestmark = pytest.mark.scripts

RUNNER = """
import os, types, torch, keepstep
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())

def train_step(batch):
    (loss := torch.dropout(model(batch), 0.1, True).pow(2).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss

runner = types.SimpleNamespace(model=model, optimizer=optimizer, epochs=3, train_step=train_step, calls=0)
runner.loader = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4, shuffle=True)
runner.counters, runner.call_callbacks = keepstep.variables(runner, "calls"), lambda: None
"""


def write_documented_adapter():
    (adapter,) = re.findall(r"```python\n(.*?)```", (REPO / "docs/reference/adapters.md").read_text(), re.DOTALL)
    Path("adapter.py").write_text(f"{RUNNER}{adapter}print('precision', os.environ.get('ACCELERATE_MIXED_PRECISION'))")


def test_the_documented_adapter_keeps_its_bits_and_accelerate_launch_runs_it_in_the_worker(script_run):
    write_documented_adapter()
    undisturbed = script_run(*ARGS, "adapter.py").complete()
    launch = "accelerate", "launch", "--num_processes=8", "--mixed_precision=bf16", "adapter.py"
    run = with_kills(script_run(*ARGS, *launch), (5, 7)).complete()
    assert_same_result(run, undisturbed)
    assert verdicts(run) == {"exact"} and max(run.curve()) == 12 and "precision bf16" in run.output
    assert "processes of `accelerate launch` (8) has no effect" in run.output


@pytest.mark.parametrize("launcher", ["torchrun", "python", "deepspeed"])
def test_another_launcher_is_refused(script_run, launcher):
    assert f"leave out {launcher}" in keepstep("run", "--", launcher, "train.py", code=2)


def test_attach_trainer_does_nothing_outside_a_run():
    assert library.attach_trainer(object()) is None
