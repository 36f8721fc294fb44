"""Runs of scripts that call `keepstep.attach`."""

import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import keepstep as library
from keepstep.launch import cli
from tests import saboteurs
from tests.harness import keepstep
from tests.scripts.project import KILL, SEALED, assert_same_result

pytestmark = pytest.mark.scripts


def test_a_ddp_script_ends_with_the_same_bits_after_kills_a_nan_and_a_stop(script_run, tmp_path):
    args = "launcher.procs_per_node=3", "checkpoint.memory.every=1", "recovery.hang_timeout=1h", "--", "convnet.py"
    undisturbed, run = script_run(*args).complete(), script_run(*args)
    run.plant(saboteurs.at_a_step("True", SEALED))
    # After the first step, on an epoch's edge, and just after the state has gained a tensor.
    run.plant(saboteurs.at_a_step("rank == 1 and step in (2, 5, 8) and once()", KILL, "step_computed"))
    run.start(until=8)
    about = run.status()
    assert (about["state"], about["step"], about["steps"]) == ("running", 8, None) and about["loss"] > 0
    run.process.send_signal(signal.SIGINT)
    assert "Stopped at step 9" in run.end().output

    Path("nan-once").touch()
    assert_same_result(run.complete(), undisturbed)
    assert run.restarts() == [*[("crash", "node0")] * 3, ("anomaly",)] and not run.events("warning")
    # The first kill is so early that the run starts anew, and the second goes back two steps for its proof.
    assert run.resumes()[:3] == [(2, "memory"), (7, "memory"), (9, "shared")]
    assert [event["last_resume"] for event in run.events("resume_checked")] == ["exact"] * 2 + ["unchecked"] * 3
    assert [row["epoch"] for row in undisturbed.rows()] == [0] * 4 + [1] * 4 + [2] * 4

    state = library.load_checkpoint(run.path)
    assert state.keys() == {"model", "optimizer", "schedule", "ema", "history"}
    assert state["history"]["best"] == float("inf") and state["history"]["late"].shape == (2, 1, 1, 2, 1)
    files = [path.read_bytes() for path in run.checkpoints()[12].glob("*.safetensors")]
    assert sum(b'"model/6.weight@' in file for file in files) == 1
    assert all(b"/model/1.running_mean@" in file for file in files)
    assert "verified" in keepstep("checkpoints", run.path, "--verify")
    assert "step 12  loss" in keepstep("logs", run.path)
    keepstep("report", run.path, undisturbed.path, "-o", tmp_path / "report.html")


@pytest.mark.parametrize(
    ("ranks", "flags", "fewer"),
    [(3, [], 2), pytest.param(4, ["--hsdp"], 2, marks=pytest.mark.slow)],
    ids=["fsdp", "hsdp"],
)
def test_a_sharded_script_survives_a_kill_and_loads_on_fewer_ranks(script_run, ranks, flags, fewer):
    every = "checkpoint.memory.every=1", "checkpoint.shared.every=never", "checkpoint.shared.keep_every=6"
    args = f"launcher.procs_per_node={ranks}", *every, "--", "sharded.py", *flags
    undisturbed, run = script_run(*args).complete(), script_run(*args)
    run.plant(saboteurs.at_a_step("rank == 1 and step == 5 and once()", KILL, "step_computed"))
    run.plant(saboteurs.at_a_step("rank == 0 and step == 10", "os.kill(os.getpid(), 15)"))
    run.complete()
    assert run.status()["state"] == "stopped" and run.resumes()[0][1] == "memory"
    assert run.curve() == {step: row for step, row in undisturbed.curve().items() if step <= 10}

    saved = library.load_checkpoint(run.path)
    earlier = library.load_checkpoint(run.checkpoints()[6])["model"]
    assert cli.dispatch(["export", str(run.path), "mean", "--average", "2"]) == 0
    mean = {name: (tensor + earlier[name]) / 2 for name, tensor in saved["model"].items()}
    torch.testing.assert_close(load_file("mean/model.safetensors"), mean, rtol=0, atol=0)
    keepstep("resume", run.path, f"launcher.procs_per_node={fewer}")
    torch.testing.assert_close(torch.load("restored-10.pt"), dict(saved["model"]), rtol=0, atol=0)
    assert f"The checkpoint has {ranks} ranks, and this attempt {fewer}" in run.events("warning")[0]["text"]
    assert library.load_checkpoint(run.path)["optimizer"]["state"][0]["step"] == 12


def test_the_last_checkpoint_has_the_state_at_finish_and_a_death_after_that_trains_no_more(script_run):
    run = script_run("checkpoint.shared.every=4", "--", "one_pass.py").complete()
    assert [row["step"] for row in run.rows()] == [1, 2, 3, 4] and len(run.restarts()) == 1
    assert torch.equal(library.load_checkpoint(run.path)["optimizer"]["state"][0]["exact"], torch.full((2, 2), 0.1))
    assert "verified, final" in keepstep("checkpoints", run.path, "--verify")


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("unstorable", "optimizer.state_dict()['param_groups'][0]['note'] is a pathlib"),
        pytest.param("twice", "attach was called twice", marks=pytest.mark.slow),
        ("unequal", "After step 3, 1 of 2 ranks called finish"),
        pytest.param("unfinished", "ended after step 3 without calling session.finish()", marks=pytest.mark.slow),
        ("nan", "Step 3 was not finite again on its replay, so no node is blamed"),
        pytest.param(
            "reshaped", "model/weight has the shape (3, 2), but in the checkpoint it has (2, 2)", marks=pytest.mark.slow
        ),
    ],
)
def test_a_mistake_fails_the_run_with_its_cause_and_blames_no_node(script_run, mistake, said):
    run = script_run("launcher.nodes=2", "checkpoint.memory.every=1", "--", "mistakes.py", mistake)
    run.plant(saboteurs.at_a_step("True", SEALED))
    about = run.complete(code=1).status()
    assert said in about["cause"] and about["excluded_nodes"] == []


@pytest.mark.slow
def test_a_loop_that_ignores_the_sessions_step_is_warned_of_before_any_restart(script_run):
    (warning,) = script_run("--", "mistakes.py", "from the start").complete().events("warning")
    assert "range(session.step, N)" in warning["text"]


@pytest.mark.slow
def test_spikes_are_replayed_only_if_asked_and_one_that_recurs_is_trained_on(script_run):
    command = "checkpoint.memory.every=1", "--", "regression.py", "16", "spikes"
    assert script_run(*command).complete().restarts() == []
    run = script_run("recovery.spike=1", *command).complete()
    plans = [event["text"] for event in run.events("restart")]
    replay, accept = "Rolling back to replay it.", "The run trains on that batch."
    assert plans == [f"Step 12 spiked. {replay}", f"Step 15 spiked. {replay}", f"Step 15 spiked. {accept}"]
    assert [step for step, row in run.curve().items() if row["loss"] > 5] == [15]


SLOW = "launcher.nodes=2", "launcher.spares=1", "recovery.slow_after=1s", "recovery.slow_factor=2"


@pytest.mark.slow
def test_a_slow_node_is_replaced_and_a_section_does_not_count_as_slowness(script_run):
    run = script_run(*SLOW, "--", "regression.py", "40", "slow node").complete()
    assert run.restarts() == [("unfit", "node1")] and len(run.events("node_slow")) == 1
    assert run.status()["excluded_nodes"] == ["node1"]


@pytest.mark.slow
def test_no_node_stays_blamed_for_a_rank_that_has_more_work(script_run):
    run = script_run(*SLOW, "--", "regression.py", "45", "slow rank")
    run.plant(saboteurs.first_agent("node1"))  # so that the next leader has to know why node1 left
    run.complete()
    assert "as node1 did with the same ranks" in run.events("node_slow")[1]["text"]
    assert len(run.restarts()) == 1 and run.status()["excluded_nodes"] == []
