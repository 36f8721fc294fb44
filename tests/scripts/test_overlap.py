"""A snapshot holds its own step, whether or not its copy overlaps the next pass."""

from pathlib import Path

import pytest

from tests import saboteurs
from tests.scripts.project import KILL, SEALED, assert_same_result

# Its weights take long to copy, and its forward pass writes to BatchNorm's buffers at once.
SCRIPT = """
import sys, torch, keepstep
torch.manual_seed(0)
device = sys.argv[1]
width = 4096 if device == "cuda" else 8
model = torch.nn.Sequential(torch.nn.BatchNorm1d(width), torch.nn.Dropout(), torch.nn.Linear(width, width)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
session = keepstep.attach(model=model, optimizer=optimizer)
for step in range(session.step, 6):
    loss = model(torch.randn(4, width, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    session.end_step(loss=loss)
session.finish()
"""


@pytest.mark.parametrize(
    ("device", "overlaps"),
    [
        pytest.param("cpu", True, marks=pytest.mark.scripts),
        pytest.param("cuda", False, marks=pytest.mark.gpu),
        pytest.param("cuda", True, marks=pytest.mark.gpu),
    ],
)
def test_a_killed_script_ends_with_the_same_bits(script_run, device, overlaps):
    Path("one_rank.py").write_text(SCRIPT)
    keys = f"train.device={device}", f"script.overlap_copy={overlaps}", "checkpoint.memory.every=1"
    args = *keys, "launcher.procs_per_node=1", "--", "one_rank.py", device
    undisturbed, run = script_run(*args).complete(), script_run(*args)
    run.plant(saboteurs.at_a_step("True", SEALED, "step_computed"))
    run.plant(saboteurs.at_a_step("step == 4 and once()", KILL, "step_computed"))
    assert_same_result(run.complete(), undisturbed)
    assert run.resumes() == [(1, "memory")] and run.status()["last_resume"] == "exact"
    assert any("has no effect" in warning["text"] for warning in run.events("warning")) == (device == "cpu")
