"""A script's last checkpoints are whole and finite, or the run does not count as finished."""

from pathlib import Path

import pytest
import torch

import keepstep
from tests import harness, saboteurs

pytestmark = pytest.mark.scripts

# At the step that it is given, its gradient is NaN, though its loss is finite. It reports no `loss`.
# A negative step puts a NaN into its mask, which may hold infinities.
SCRIPT = """
import sys, torch, keepstep
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
model.register_buffer("mask", torch.full((2,), -torch.inf))
model.register_buffer("large", torch.full((4,), 6e4, dtype=torch.float16))
optimizer = torch.optim.AdamW(model.parameters())
session = keepstep.attach(model=model, optimizer=optimizer)
for step in range(session.step, 8):
    out = model(torch.ones(2)).sum()
    (out + (out * 0).sqrt() if step + 1 == int(sys.argv[1]) else out).backward()
    optimizer.step()
    optimizer.zero_grad()
    model.mask[0] = torch.nan if -(step + 1) == int(sys.argv[1]) else 0
    session.end_step(output=out)
session.finish()
"""


def run_of(script_run, bad_step):
    Path("spoiled.py").write_text(SCRIPT)
    run = script_run(
        *(f"checkpoint.{tier}.every=2" for tier in ("memory", "local", "shared")), "--", "spoiled.py", str(bad_step)
    )
    run.plant(saboteurs.AWAIT_COPIES)
    return run


@pytest.mark.parametrize(
    "bad_step", [6, pytest.param(8, marks=pytest.mark.slow), pytest.param(-6, marks=pytest.mark.slow)]
)
def test_weights_that_are_not_finite_are_never_committed(script_run, bad_step):
    run = run_of(script_run, bad_step).complete(code=1)
    assert "is not finite, so this step is not saved" in run.status()["cause"]
    assert max(run.checkpoints()) == abs(bad_step) - 2
    assert keepstep.load_checkpoint(run.path)["model"]["weight"].isfinite().all()


@pytest.mark.slow
def test_a_finished_script_whose_last_checkpoint_is_damaged_trains_those_steps_again(script_run):
    run = run_of(script_run, 0).complete()
    weights = keepstep.load_checkpoint(run.path)["model"]
    assert "is finished" in harness.keepstep("resume", run.path)
    harness.flip_byte(next(run.checkpoints()[8].glob("rank-*")))
    harness.keepstep("resume", run.path)
    assert run.resumes() == [(6, "shared")]
    torch.testing.assert_close(keepstep.load_checkpoint(run.path)["model"], weights, rtol=0, atol=0)
