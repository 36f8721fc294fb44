"""Runs of a Lightning script that has no line of keepstep."""

import json
from pathlib import Path

import pytest

from tests import saboteurs
from tests.harness import keepstep
from tests.scripts.frameworks import ARGS, assert_same_outputs, torchrun, verdicts, with_kills

pytestmark = pytest.mark.scripts

SLOW = "--manual --old-name", "--fsdp", "--stream", "--workers", "--reload", "--by-hand"


@pytest.mark.parametrize("flags", ["--early", *(pytest.param(flags, marks=pytest.mark.slow) for flags in SLOW)])
def test_it_ends_as_under_torchrun_after_kills_in_mid_epoch_after_validation_and_on_an_epochs_edge(script_run, flags):
    torchrun("lit.py", "stock", *flags.split())
    run = with_kills(script_run(*ARGS, "lit.py", "killed", *flags.split()), (4, 5, 6, 7, 9, 10, 11, 13)).complete()
    assert_same_outputs("killed", "stock")
    assert verdicts(run) == {"exact"} and all("is a stream" in event["text"] for event in run.events("warning"))
    if flags == "--early":
        assert [step for step, _ in run.resumes()] == [1, 4, 5, 6, 8, 9, 10]  # the last kill is in `finish`
        assert [step for step, row in run.curve().items() if "val_loss" in row] == [2, 4, 6, 8, 10]


@pytest.mark.slow
def test_a_search_for_the_rate_a_look_at_the_data_and_unfreezing_change_no_bit(script_run):
    flags = "--finetune", "--tune"
    torchrun("lit.py", "stock", *flags, ranks=1)
    run = with_kills(script_run(*ARGS[1:], "lit.py", "killed", *flags), (4, 9, 10, 18), rank=0).complete()
    assert_same_outputs("killed", "stock")
    assert len(run.restarts()) == 4 and verdicts(run) == {"exact"} and not run.events("warning")


@pytest.mark.slow
def test_a_slow_callback_is_no_hang(script_run):
    run = script_run("recovery.hang_timeout=5s", "--", "lit.py", "out", "--pause").complete()
    assert not run.restarts() and max(row["seconds"] for row in run.rows()) > 8


@pytest.mark.slow
def test_slurms_ranks_and_spawning_stay_out_of_the_way(script_run):
    torchrun("lit.py", "stock")
    slurm = [f"launcher.env.SLURM_{text}" for text in ("NTASKS=1", "PROCID=0", "LOCALID=0", "NODEID=0", "JOB_NAME=job")]
    run = script_run(*slurm, *ARGS, "lit.py", "stopped", "--slurm")
    run.plant(saboteurs.at_a_step("rank == 0 and step == 6 and once()", "os.kill(os.getpid(), 15)"))
    assert run.complete().status()["state"] == "stopped"
    keepstep("resume", run.path)
    assert_same_outputs("stopped", "stock")


@pytest.mark.slow
def test_it_goes_on_on_fewer_ranks_and_is_extended(script_run):
    run = script_run(*ARGS, "lit.py", "out")
    run.plant(saboteurs.at_a_step("rank == 0 and step == 5 and once()", "os.kill(os.getpid(), 15)"))
    keepstep("resume", run.complete().path, "launcher.procs_per_node=1")
    assert [row["epoch"] for row in run.rows()] == [0] * 4 + [1] * (1 + 6) + [2] * 8
    keepstep("resume", run.path, "--", "lit.py", "out", "--longer")
    assert json.loads(Path("out/result.json").read_text())["steps"] == max(run.curve()) == 19 + 16


@pytest.mark.slow
def test_steps_count_on_from_a_checkpoint_of_lightnings_own(script_run):
    torchrun("lit.py", "first")
    flags = "--longer", "--from", str(next(Path("first").rglob("*.ckpt")))
    torchrun("lit.py", "stock", *flags)
    run = with_kills(script_run(*ARGS, "lit.py", "killed", *flags), (18,)).complete()
    assert_same_outputs("killed", "stock")
    assert max(run.curve()) == 20 and min(run.curve()) > 2 and verdicts(run) == {"exact"}


@pytest.mark.slow
def test_a_trainer_on_only_some_of_the_ranks_runs_unchanged_and_says_why(script_run):
    run = script_run("launcher.procs_per_node=2", "--", "lit.py", "out", "--alone").complete()
    (warning,) = run.events("warning")
    assert "it trains on 1 of the run's 2 ranks" in warning["text"] and not run.rows()
