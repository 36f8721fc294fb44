"""Scripts whose arguments change, that branch, and that start again with no session."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import keepstep as library
from tests.harness import keepstep
from tests.scripts.project import torch_bytes

pytestmark = pytest.mark.scripts

# It sets no seed, so only keepstep's keeps its data the same.
ATTACHED = """
import argparse, json, pathlib, torch, keepstep
parser = argparse.ArgumentParser()
for option in ("--steps", "--config", "--tally"):
    parser.add_argument(option)
args = parser.parse_args()
scale = json.loads(pathlib.Path(args.config).read_text())["scale"]
model, data = torch.nn.Linear(4, 1), torch.randn(8, 4)
optimizer = torch.optim.Adam(model.parameters())
session = keepstep.attach(model=model, optimizer=optimizer)
for step in range(session.step, int(args.steps)):
    loss = (model(data + torch.randn(8, 4)) - scale).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    session.end_step(loss=loss, scale=scale)
session.finish()
with open(args.tally) as file:
    tally = json.load(file)
with open(args.tally, "w") as file:
    json.dump([*tally, session.step], file)
"""

# It saves its arguments at each start and a checkpoint at every second step, and is killed once, after step 5.
UNATTACHED = """
import os, pickle, sys, torch
assert pickle.loads(pickle.dumps(open)) is open
optimizer = torch.optim.SGD([torch.zeros(1)])
torch.save({"rate": 0.1}, "arguments.pt")
step = torch.load("checkpoint.pt")["step"] if sys.argv[2:] == ["--resume", "from here"] else 0
print("Begins at", step)
while step < 8:
    optimizer.step()
    step += 1
    if step % 2 == 0 and sys.argv[1] == "by name":
        torch.save({"step": step}, "checkpoint.pt")
    elif step % 2 == 0:
        with open("checkpoint.pt" if sys.argv[1] == "open" else "draft", "wb") as file:
            torch.save({"step": step}, file)
        os.replace(file.name, "checkpoint.pt")
    if step == 5 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), 9)
"""

UNDER_HYDRA = """
import hydra

@hydra.main(version_base=None)
def main(config):
    raise ValueError("the batch is too small")

main()
"""

TRAINER = """
import sys, torch, transformers as hf, keepstep
shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
hf.set_seed(0)
model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=16, **shape))
rows = [{"input_ids": [n, 1, n], "labels": [n, 1, n]} for n in range(10)]
plain = {"use_cpu": True, "save_strategy": "no", "lr_scheduler_type": "constant", "per_device_train_batch_size": 2}
trainer = hf.Trainer(model, hf.TrainingArguments("out", max_steps=int(sys.argv[1]), **plain), train_dataset=rows)
keepstep.attach_trainer(trainer)
trainer.train()
"""


def command(steps):
    return "--", "attached.py", "--steps", str(steps), "--config=../outside.json", "--tally", "tally.json"


@pytest.fixture
def attached(script_run):
    Path("attached.py").write_text(ATTACHED)
    Path("../outside.json").write_text('{"scale": 1}')
    Path("tally.json").write_text("[]")
    return script_run


def assert_same_state(run, other):
    assert torch_bytes(library.load_checkpoint(run.path)) == torch_bytes(library.load_checkpoint(other.path))


def test_a_finished_run_is_extended_with_its_frozen_config_and_a_branch_ends_the_same(attached, tmp_path):
    run = attached("checkpoint.shared.keep_every=2", *command(4)).complete()
    Path("../outside.json").write_text('{"scale": 2}')
    said = keepstep("run", *run.args)
    assert "is finished" in said and "has changed since the run froze it: ../outside.json." in said

    assert "Finished at step 6" in keepstep("resume", run.path, *command(6))
    assert {row["step"]: row["scale"] for row in run.rows()} == dict.fromkeys(range(1, 7), 1)
    assert json.loads(Path("tally.json").read_text()) == [4, 6]
    (change,) = run.events("config_changed")
    assert change["step"] == 4 and "--steps 6" in change["changes"]["script"][1]
    assert "is finished" in keepstep("resume", run.path, *command(6))

    Path("../outside.json").write_text('{"scale": 1}')
    branch = attached(f"run.init_from={run.checkpoints()[2]}", *command(6)).complete()
    assert branch.curve() == {step: row for step, row in run.curve().items() if step > 2}
    assert_same_state(branch, run)
    assert branch.status()["parent"]["step"] == 2 and not branch.events("warning")
    keepstep("report", run.path, branch.path, "-o", tmp_path / "report.html")
    assert "--steps" not in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_run_is_branched_and_extended_from_its_bucket(attached, tmp_path):
    url = f"file://{tmp_path}/bucket"
    run = attached(f"checkpoint.remote.url={url}", *command(4)).complete()
    shutil.rmtree(run.path)
    branch = attached(f"run.init_from={url}", *command(6)).complete()
    Path("../outside.json").unlink()
    keepstep("resume", url, f"run.dir={run.path}", *command(6))
    assert_same_state(branch, run)


@pytest.mark.slow
def test_a_trainer_that_finished_in_mid_epoch_is_extended_as_if_it_had_not_stopped(script_run):
    Path("hf.py").write_text(TRAINER)
    whole, run = (script_run("--", "hf.py", steps).complete() for steps in ("8", "3"))
    keepstep("resume", run.path, "--", "hf.py", "8")
    assert run.curve() == whole.curve()
    ours, theirs = (library.load_checkpoint(each.path)["model"] for each in (run, whole))
    assert torch_bytes(ours) == torch_bytes(theirs)


@pytest.mark.parametrize(
    "how", ["by name", pytest.param("open", marks=pytest.mark.slow), pytest.param("rename", marks=pytest.mark.slow)]
)
def test_a_script_that_begins_anew_is_stopped_before_it_overwrites_and_then_resumes_by_its_flag(script_run, how):
    Path("unattached.py").write_text(UNATTACHED)
    torch.save({"step": 99}, "checkpoint.pt")  # another experiment's, which the first attempt may overwrite
    run = script_run("--", "unattached.py", how).complete(code=1)
    assert "about to overwrite" in run.state()["cause"] and "checkpoint.pt" in run.state()["cause"]
    assert torch.load("checkpoint.pt") == {"step": 4} and len(run.events("script_started")) == 2

    assert "Begins at 4" in keepstep("resume", run.path, "script.resume_args=[--resume,'from here']")
    assert torch.load("checkpoint.pt") == {"step": 8}


@pytest.mark.slow
def test_a_script_may_be_let_to_overwrite_and_gets_no_resume_args_at_its_first_start(script_run):
    Path("unattached.py").write_text(UNATTACHED.replace('print("Begins at", step)', "print(sys.argv[2:])"))
    keys = "script.may_overwrite=true", "script.resume_args=[--again]"
    run = script_run(*keys, "--", "unattached.py", "by name").complete()
    assert (run.folder.logs / "rank-00000.log").read_text().splitlines() == ["[]", "['--again']"]


def test_an_exception_under_hydra_is_reported_as_itself_with_the_way_on(script_run):
    Path("hydrated.py").write_text(UNDER_HYDRA)
    said = keepstep("status", (run := script_run("--", "hydrated.py").complete(code=1)).path)
    assert (
        "raised ValueError: the batch is too small. It failed twice with no progress" in said
        and "SystemExit" not in said
    )
    assert said.splitlines()[-1] == f"next        keepstep resume {run.path} --update-code"
