"""Runs of a script that attaches DeepSpeed's engine."""

import pytest
import torch
from safetensors.torch import load_file

from tests import saboteurs
from tests.harness import keepstep
from tests.scripts.frameworks import ARGS, torchrun, verdicts, with_kills

pytestmark = pytest.mark.scripts

SLOW = "0", "0 --bf16", "1 --bf16 --fp32-gradients", "1", "2 --offload --bf16", "3 --offload"


@pytest.mark.parametrize("command", ["3 --bf16", *(pytest.param(command, marks=pytest.mark.slow) for command in SLOW)])
def test_it_ends_as_under_torchrun_after_kills_and_exports_the_whole_model(script_run, command):
    stage, *flags = command.split()
    torchrun("engine.py", stage, "stock.pt", *flags)
    run = with_kills(script_run(*ARGS, "engine.py", stage, "killed.pt", *flags), (5, 9, 13)).complete()
    weights = torch.load("stock.pt")
    torch.testing.assert_close(torch.load("killed.pt"), weights, rtol=0, atol=0)
    assert verdicts(run) == {"exact"} and not run.events("warning") and not run.events("adopted")
    assert all(row["engine_step"] == row["step"] for row in run.rows())
    keepstep("export", run.path, "out", "--dtype", "bfloat16" if "--bf16" in flags else "float32")
    torch.testing.assert_close(load_file("out/model.safetensors"), weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "then"), [("2", "3"), ("3", "3")])
def test_it_goes_on_on_another_number_of_ranks_and_in_another_stage(script_run, stage, then):
    run = script_run("launcher.procs_per_node=3", "--", "engine.py", stage, "out.pt")
    run.plant(saboteurs.at_a_step("rank == 0 and step == 6 and once()", "os.kill(os.getpid(), 15)"))
    ahead = run.complete().state()["ahead"]  # the next two steps, on three ranks
    keepstep("resume", run.path, "launcher.procs_per_node=2", "--", "engine.py", then, "out.pt")
    losses = [run.curve()[row["step"]]["loss"] for row in ahead]
    assert len(losses) == 2 and losses == pytest.approx([row["fingerprint"]["loss"] for row in ahead], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "cause"), [("--parts", "keepstep.attach(engine=engine)"), ("--too-often", "no optimizer has applied yet")]
)
def test_what_would_lose_training_is_refused(script_run, flag, cause):
    assert cause in script_run("--", "engine.py", "2", "out.pt", flag).complete(code=1).status()["cause"]
