"""Runs of scripts that use transformers' Trainer, TRL or Accelerate."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import keepstep as library
from tests import saboteurs
from tests.harness import keepstep
from tests.scripts.frameworks import ARGS, assert_same_outputs, torchrun, verdicts, with_kills
from tests.scripts.project import KILL, SEALED, assert_same_result

pytestmark = pytest.mark.scripts

FOLDS = """
import os, runpy, sys
os._exit = lambda _: None
for arguments in (["first"], ["second", "--half-batch"]):
    if not ({skips} and os.path.exists(arguments[0] + "/weights.pt")):
        sys.argv[1:] = "trainer", *arguments
        runpy.run_path("tiny_llm.py")
    if not os.path.exists("killed"):
        os.mkdir("killed")
        os.kill(os.getpid(), 9)
"""


def test_trainer_ends_as_under_torchrun_after_kills_in_mid_epoch_and_on_its_edge(script_run):
    torchrun("tiny_llm.py", "trainer", "stock")
    run = with_kills(script_run(*ARGS, "tiny_llm.py", "trainer", "killed"), (4, 5, 11, 13)).complete()
    assert_same_outputs("killed", "stock")
    assert "Attached the Trainer of transformers: model, optimizer, scheduler." in run.output
    # The first resume goes back two steps. The last kill is in `finish`, after early stopping has ended the training.
    assert run.resumes() == [(step, "memory") for step in (1, 4, 10, 12)] and not run.events("warning")
    assert [step for step, row in run.curve().items() if "val_loss" in row] == [4, 8, 12]
    assert [run.curve()[step]["lr"] for step in (8, 9)] == [1e-2, 1e-3]
    logged = json.loads(Path("stock/result.json").read_text())["logs"][1]
    assert sum(run.curve()[step]["loss"] for step in (1, 2, 3)) / 3 == pytest.approx(logged["loss"])
    keepstep("report", run.path, "-o", "report.html")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "trainer --fsdp",
        "trainer --fsdp --lora",
        "trainer --zero1",
        "trainer --zero2 --lora",
        "trainer --zero3",
        "trainer --zero3 --lora",
        "trainer --workers --by-length --line",
        "trainer --model-init",
        "sft",
        "grpo",
    ],
)
def test_other_trainers_end_as_under_torchrun_after_kills(script_run, command):
    kind, *flags = command.split()
    torchrun("tiny_llm.py", kind, "stock", *flags)
    run = with_kills(script_run(*ARGS, "tiny_llm.py", kind, "killed", *flags), (4, 5, 9, 11)).complete()
    assert_same_outputs("killed", "stock")
    assert verdicts(run) == {"exact"} and not run.events("warning")


@pytest.mark.slow
def test_steps_count_on_from_a_checkpoint_of_the_trainers_own(script_run):
    torchrun("tiny_llm.py", "sft", "stock", "--saves")
    shutil.copytree("stock/checkpoint-6", "killed/checkpoint-6")
    shutil.copytree("stock/checkpoint-6", "resumed/checkpoint-6")
    torchrun("tiny_llm.py", "sft", "resumed", "--saves")
    run = with_kills(script_run(*ARGS, "tiny_llm.py", "sft", "killed", "--saves"), (11,)).complete()
    assert_same_outputs("killed", "resumed")
    assert list(run.curve()) == list(range(7, 13)) and run.rows()[1]["epoch"] == 2
    assert verdicts(run) == {"exact"} and run.status()["step"] == 12 and not run.events("warning")


@pytest.mark.slow
def test_a_run_with_no_checkpoint_says_that_the_script_went_on_from_its_own(script_run):
    never = [f"checkpoint.{tier}.every=100" for tier in ("memory", "local", "shared")]
    run = script_run(*never, "--", "tiny_llm.py", "trainer", "out", "--saves")
    run.plant(saboteurs.at_a_step("step == 5 and once()", KILL, "step_computed"))
    run.complete()
    assert "Started from the script's own checkpoint of step 3 on 1 CPU rank. Steps to take again: 1." in run.output
    assert verdicts(run) == {"exact"}


@pytest.mark.slow
@pytest.mark.parametrize("skips", [True, False])
def test_a_later_training_never_gets_the_checkpoint_of_a_finished_one(script_run, skips):
    Path("folds.py").write_text(FOLDS.format(skips=skips))
    run = script_run("checkpoint.memory.every=1", "--", "folds.py").complete()
    torchrun("tiny_llm.py", "trainer", "stock", "--half-batch", ranks=1)
    assert_same_outputs("second", "stock")
    assert len(run.restarts()) == 1 + skips and not run.events("checkpoint_damaged")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "flags", "warning", "has_steps"),
    [
        (["script.attach=never"], [], "", False),
        (["script.attach=never"], ["--line"], "", True),
        ([], ["--find-batch"], "auto_find_batch_size may begin the training anew", False),
        ([], ["--twice"], "a run follows only its first training", True),
    ],
)
def test_what_is_not_attached_runs_unchanged_and_says_why(script_run, keys, flags, warning, has_steps):
    run = script_run(*keys, "--", "tiny_llm.py", "trainer", "out", *flags).complete()
    assert Path("out/result.json").exists() and bool(run.rows()) == bool(run.events("attached")) == has_steps
    assert [warning in event["text"] for event in run.events("warning")] == [True] * bool(warning)


@pytest.mark.slow
def test_dpo_with_lora_ends_with_the_same_bits_and_saves_only_its_adapter(script_run):
    undisturbed = script_run(*ARGS, "tiny_llm.py", "dpo", "undisturbed").complete()
    run = with_kills(script_run(*ARGS, "tiny_llm.py", "dpo", "killed"), (5, 6, 8)).complete()
    assert_same_result(run, undisturbed)
    assert_same_outputs("killed", "undisturbed")
    assert [step for step, _ in run.resumes()] == [2, 5, 7] and "rewards/margins" in run.rows()[-1]
    saved = library.load_checkpoint(run.path)["model"]
    assert len(saved) == 4 and all(".lora_" in name for name in saved)


@pytest.mark.slow
def test_an_adapter_is_not_restored_onto_another_base_model(script_run):
    run = script_run("checkpoint.memory.every=1", "--", "tiny_llm.py", "dpo", "out", "--unseeded")
    run.plant(saboteurs.at_a_step("True", SEALED))
    run.plant(saboteurs.at_a_step("step == 3", KILL))
    assert "is not the one that the adapter was trained on" in run.complete(code=1).status()["cause"]


@pytest.mark.slow
def test_trainer_goes_on_to_its_last_step_on_fewer_ranks(script_run):
    run = script_run(*ARGS, "tiny_llm.py", "trainer", "out", "--max-steps")
    run.plant(saboteurs.at_a_step("rank == 0 and step == 9 and once()", "os.kill(os.getpid(), 15)"))
    assert run.complete().status()["state"] == "stopped"
    keepstep("resume", run.path, "launcher.procs_per_node=1")
    assert list(run.curve()) == list(range(1, 13))
    assert any("ends at step 12" in warning["text"] for warning in run.events("warning"))


@pytest.mark.slow
def test_trainer_goes_on_with_the_same_samples_in_smaller_micro_batches(script_run):
    command = "tiny_llm.py", "trainer", "out", "--max-steps"
    undisturbed, run = script_run("--", *command).complete(), script_run("--", *command)
    run.plant(saboteurs.at_a_step("step == 3 and once()", "os.kill(os.getpid(), 15)"))
    keepstep("resume", run.complete().path, "--", *command, "--half-batch")
    epochs = [[row["epoch"] for row in each.rows()] for each in (run, undisturbed)]
    assert epochs[0] == epochs[1] and not run.events("warning")
    torch.testing.assert_close(run.curve(), undisturbed.curve(), rtol=0, atol=0.02)  # dropout draws other masks


@pytest.mark.slow
def test_an_accelerate_loop_ends_with_the_same_bits_and_exports_its_model(script_run):
    undisturbed = script_run(*ARGS, "accelerated.py").complete()
    run = with_kills(script_run(*ARGS, "accelerated.py"), (4, 5, 8)).complete()
    assert_same_result(run, undisturbed)
    assert [step for step, _ in run.resumes()] == [1, 4, 7] and not run.events("warning")
    sums = [row["sum_of_targets"] for row in undisturbed.rows()]
    assert [sum(sums[first : first + 4]) for first in (0, 4, 8)] == [2 - 2**-27] * 3  # each sample once in an epoch

    keepstep("export", run.path, "exported")
    saved = {name.removeprefix("module."): t for name, t in library.load_checkpoint(run.path)["model"].items()}
    torch.testing.assert_close(load_file("exported/model.safetensors"), saved, rtol=0, atol=0)
    keepstep("export", run.path, "half", "--dtype", "bfloat16")
    assert load_file("half/model.safetensors")["0.weight"].dtype == torch.bfloat16
    assert "attaches model, optimizer, scheduler" in keepstep("export", run.path, "out", "--object", "ema", code=2)
    assert "only named tensors" in keepstep("export", run.path, "out", "--object", "optimizer", code=2)
