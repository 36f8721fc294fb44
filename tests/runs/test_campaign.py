"""A campaign on real runs: stages, a ramp, changes, going back, branches, hooks, and looking back."""

import fcntl
import html
import json
import re
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from keepstep.launch import cli
from keepstep.launch.config import Checkpoint, SharedTier
from keepstep.launch.monitoring import history, report
from keepstep.launch.records import configs
from keepstep.run.folder import RunFolder
from keepstep.trainer.data import held_out
from keepstep.trainer.evaluation import BestStep
from tests import saboteurs
from tests.harness import SMALL, Run, gone, keepstep, wait_for

MODEL = tuple(key for key in SMALL if not key.startswith(("data.path", "train.steps", "train.global_batch")))
# Steps 1 to 4 have 64 tokens each, and later ones 128. Stage 1 begins at step 11, and the last step is 22.
PLAN = "train.global_batch=8", "train.batch_ramp=[{batch:4,until:256}]", "train.tokens=2560", "optim.schedule=wsd"
STAGES = "data.weights=[3,1]", "data.stages=[{at:1024,weights:[1,3]}]"
KEPT = "checkpoint.shared.every=never", "checkpoint.shared.keep_every=4", "optim.lr=0.01"
HOOK = """
import json, os, sys, time
from pathlib import Path
home, folder = Path(sys.argv[1]), Path(sys.argv[2])
(home / "called").touch()
while (home / "closed").exists():
    time.sleep(0.02)
with (home / "calls").open("a") as calls:
    print(json.loads((folder / "manifest.json").read_text())["step"], os.environ["KEEPSTEP_STEP"], file=calls)
"""


@pytest.fixture(scope="session")
def corpus(common):
    """Sources whose sequences of 16 bytes each name themselves."""
    with (common / "corpus.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in ("web", "books", "math"):
            if not (path := common / f"{name}.txt").exists():
                path.write_text("".join(f"{name:<6}{number:09d}\n" for number in range(500)))
    return common


def planned(corpus):
    paths = f"data.path=[{corpus}/web.txt,{corpus}/books.txt]", f"eval.sets.math={corpus}/math.txt"
    return *MODEL, *paths, *PLAN, *STAGES, *KEPT, "eval.max_samples=8", "eval.prompts=[web]", "eval.max_new_tokens=3"


@pytest.fixture(scope="session")
def campaign(corpus):
    """Made once. Do not change it."""
    run = Run(corpus / "campaign", base=planned(corpus))
    with (run.home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if run.state().get("state") != "finished":
            run.start(until=4)
            for step in range(4, 21, 4):  # so that no save has to wait for another
                run.advance(step)
                run.saved("shared", step)
            run.finish()
    return run


@pytest.fixture
def copy(campaign, new_run):
    run = new_run(base=())
    shutil.copytree(campaign.path, run.path)
    (run.folder.code / "planted_faults.py").unlink()
    return run


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0):
        capsys.readouterr()
        returned, (out, err) = cli.dispatch(list(map(str, args))), capsys.readouterr()
        assert returned == code, out + err
        return json.loads(out) if "--json" in args else out + err

    return run


@pytest.fixture
def trained(call):
    def of(run, steps):
        """The source and index of each sequence, checked against its text."""
        found = []
        for step in steps:
            for shown in call("data", "show", run.path, "--step", step, "--json"):
                name = Path(shown["source"]).stem
                assert shown["text"].startswith(f"{name:<6}{shown['index']:09d}\n")
                found.append((name, shown["index"]))
        return found

    return of


def share_of_web(sequences):
    return sum(name == "web" for name, _ in sequences) / len(sequences)


def last_rows(run):
    return {row["step"]: row for row in run.rows()}


def test_the_stages_and_the_ramp_are_followed_and_each_source_is_measured(campaign, trained):
    rows = campaign.rows()
    assert [row["global_batch"] for row in rows] == [4] * 4 + [8] * 18
    assert [row["stage"] for row in rows] == [0] * 10 + [1] * 12
    assert [event["step"] for event in campaign.events("stage")] == [11]
    first, second = trained(campaign, range(1, 11)), trained(campaign, range(11, 23))
    assert (share_of_web(first), share_of_web(second)) == (0.75, 0.25) and len({*first, *second}) == 160
    assert rows[0]["loss"] == pytest.approx(0.75 * rows[0]["loss/web"] + 0.25 * rows[0]["loss/books"])
    assert rows[-1]["val_loss/math"] > max(rows[-1]["val_loss/web"], rows[-1]["val_loss/books"])
    assert (rows[1]["lr"], rows[-1]["lr"]) == pytest.approx((0.01, 0.001))
    assert re.search(r"web +7,920 +0 +1,152 +0.15", campaign.output)
    status = campaign.status()
    assert (status["tokens"], status["total_tokens"], status["steps"]) == (2560, 2560, 22)
    assert [event["step"] for event in campaign.events("generation")] == [10, 20, 22]


def test_kills_change_no_bit_and_lose_neither_a_call_of_the_hook_nor_the_best_step(campaign, corpus, new_run):
    run = new_run("checkpoint.shared.keep_every=null", "checkpoint.shared.keep=1", base=planned(corpus))
    (run.home / "hook.py").write_text(HOOK)
    (run.home / "closed").touch()
    run.args += [f"checkpoint.on_commit=[{sys.executable},{run.home}/hook.py,{run.home}]", "checkpoint.shared.every=3"]
    run.args += ["checkpoint.memory.every=2", "eval.every=5", "checkpoint.shared.keep_best=val_loss/alien"]
    (run.home / "alien.txt").write_text("QZ" * 100)  # its loss rises
    run.args.append(f"eval.sets.alien={run.home}/alien.txt")
    run.start(until=3).signal(0, signal.SIGKILL)
    run.advance(11)
    run.wait((run.home / "called").exists)
    run.kill_everything()
    run.gate()
    run.start().wait(lambda: 22 in run.checkpoints())
    committed = sorted({event["step"] for event in run.events("checkpoint")} | {22})
    assert set(committed) <= set(run.checkpoints()) and run.process.poll() is None
    (run.home / "closed").unlink()
    run.end()

    assert set((run.home / "calls").read_text().splitlines()) >= {f"{step} {step}" for step in committed}
    ours, theirs = last_rows(run), last_rows(campaign)
    keys = "loss", "loss/web", "lr", "grad_norm", "tokens"
    assert [[ours[step][key] for key in keys] for step in theirs] == [
        [row[key] for key in keys] for row in theirs.values()
    ]
    torch.testing.assert_close(run.tensors(), campaign.tensors(), rtol=0, atol=0)
    best = min((row["val_loss/alien"], step) for step, row in ours.items() if "val_loss/alien" in row)[1]
    assert set(run.checkpoints()) == {best, 22} and best != 22
    assert re.search(rf" {best} .*best \(val_loss/alien", keepstep("checkpoints", run.path))


@pytest.mark.slow
def test_going_back_with_another_mix_and_batch_keeps_the_budget_and_repeats_nothing(campaign, copy, corpus, trained):
    paths = f"data.path=[{corpus}/math.txt,{corpus}/web.txt]"
    changes = paths, "data.weights=[1,1]", "data.stages=[]", "train.global_batch=16", "eval.sets.math=null"
    printed = keepstep("resume", copy.path, "--step", 12, *changes)
    assert "tokens left: 1,280 in 10 steps -> 1,280 in 5 steps" in printed
    assert [event["step"] for event in copy.events("rewound")] == [12]
    assert copy.resumes() == [(12, "shared")] and not copy.events("warning") and not copy.events("checkpoint_lost")
    new = {row["tokens"]: row["lr"] for row in copy.rows() if row["attempt"] == 2}
    assert list(new) == [1536, 1792, 2048, 2304, 2560]
    assert new == pytest.approx({row["tokens"]: row["lr"] for row in campaign.rows() if row["tokens"] in new})
    before, after = trained(copy, range(1, 13)), trained(copy, range(13, 18))
    assert before == trained(campaign, range(1, 13)) and share_of_web(after) == 0.5
    assert len({*before, *after}) == 160
    status = copy.status()
    assert (status["state"], status["step"], status["steps"]) == ("finished", 17, 17)
    assert status["seconds"]["replayed"] == 0
    assert list(copy.checkpoints()) == [4, 8, 12, 16, 17] and len(list(copy.path.glob("checkpoints/aside-*"))) == 3
    assert history.History(copy.folder).steps["step"].tolist() == list(range(1, 18))


def test_a_change_shows_its_consequences(copy, call):
    manual = "resume", copy.path, "launcher=manual"
    assert "is finished" in call(*manual, "train.global_batch=16")
    assert "has trained 2,560" in call(*manual, "train.tokens=1000", code=2)
    assert "It has: 4, 8, 12" in call(*manual, "--step", 5, code=2)
    assert "would end at step 22" in call(*manual, "--step", 22, code=2)
    printed = call(*manual, "train.steps=60", "data.weights=[1,1]")
    assert "learning rate: 1.000e-03 -> 1.000e-02" in printed and "jumps to 10.0 times" in printed
    assert "tokens left: 0 in 0 steps -> 4,864 in 38 steps" in printed and "the run is in stage 1" in printed
    printed = call(*manual, "--step", 16, "data.seq_len=32", "data.val_fraction=0.2")
    assert "jumps" not in printed and "web.txt starts again in a new order" in printed
    assert "It keeps its position" in call(*manual, "data.seq_len=16")
    assert copy.status()["step"] == 16 and "step-00000016" in call("export", copy.path, "out")
    assert "data.val_fraction: 0.01 -> 0.2" in call(*manual, "--step", 12) and not copy.events("rewound")
    call("run", "launcher=manual", f"run.init_from={copy.path}", "run.dir=b", "train.epochs=1", "data.weights=[0,1]")
    branch = configs.read(RunFolder("b"))
    assert (branch.steps, branch.optim.warmup_steps) == (62, 6)  # one source's epoch, and a warm-up of its own


@pytest.mark.slow
def test_a_branch_takes_what_was_in_force_and_goes_on_in_the_data(campaign, copy, new_run, call, trained):
    decay = "train.steps=4", "optim.warmup_steps=0", "optim.decay_fraction=1"
    same_sums = "train.device=cpu", "train.micro_batch=4"  # the parent's, which follows from its ramp
    branch = new_run(f"run.init_from={copy.checkpoints()[12]}", *decay, base=same_sums).complete()
    config = configs.read(branch.folder)
    assert (config.data.weights, config.data.stages, config.train.batch_ramp) == ([1, 3], [], [])
    assert (config.train.global_batch, config.optim.lr, config.model.dim) == (8, 0.01, 32)
    assert (config.resolved.budget, config.checkpoint.shared.keep_every, config.eval.prompts) == (None, None, [])
    assert "optim.decay_fraction: 0.2 -> 1.0" in branch.output and "1.000e-02 -> 7.750e-03" in branch.output
    assert branch.rows()[0]["loss"] == campaign.rows()[12]["loss"]
    assert trained(branch, range(1, 5)) == trained(campaign, range(13, 17))
    assert f"{copy.path} at step 12; with its steps, this run is at 16" in call("status", branch.path)
    (ancestor,) = history.History(branch.folder).ancestors()
    assert ancestor.steps["step"].tolist() == list(range(1, 13))

    again = "run", "launcher=manual", f"run.init_from={branch.path}"
    call(*again, "run.dir=mixed", "data.weights=[1,0]")
    later = trained(RunFolder("mixed"), range(1, 4))
    assert share_of_web(later) == 1 and not {*later} & {*trained(campaign, range(1, 17))}
    call(*again)
    shutil.rmtree(copy.path)
    assert "is finished" in call("run", *branch.args)
    shutil.rmtree(branch.path)
    call(*again)
    assert len(list(Path("runs").iterdir())) == 1


def test_a_branch_in_the_ramp_takes_its_batch_and_one_without_its_data_is_refused(campaign, call):
    call("run", "launcher=manual", f"run.init_from={campaign.checkpoints()[4]}", "run.dir=early")
    config = configs.read(RunFolder("early"))
    assert (config.train.global_batch, config.data.weights, config.steps) == (4, [3, 1], 200)
    assert config.optim.warmup_steps == 20  # like its parent's, it follows from its length
    shutil.copytree(campaign.checkpoints()[4], "bare")
    call("run", "launcher=manual", "run.init_from=bare", "run.dir=of-bare")
    assert configs.read(RunFolder("of-bare")).resolved.data == config.resolved.data
    assert "Put it back" in call("export", "bare", "out", code=2)


@pytest.mark.parametrize("given", ["+recipe=mine", "optim={lr:0.001,schedule:cosine}"])
def test_a_branch_obeys_a_value_that_equals_the_default(campaign, call, given):
    Path("mine/recipe").mkdir(parents=True)
    Path("mine/recipe/mine.yaml").write_text("# @package _global_\noptim: {lr: 0.001, schedule: cosine}")
    call(
        "run",
        "--config-dir=mine",
        "launcher=manual",
        f"run.init_from={campaign.path}",
        "run.dir=b",
        given,
        "eval.sets={}",
    )
    config = configs.read(RunFolder("b"))
    assert (config.optim.lr, config.optim.schedule, config.eval.sets, config.model.dim) == (0.001, "cosine", {}, 32)


def test_the_best_step_is_sought_anew_on_another_set(campaign):
    config = configs.read(campaign.folder)
    best = {"metric": "val_loss/math", "on": held_out.fingerprint(config, "val_loss/math"), "value": 1, "step": 5}
    session = SimpleNamespace(step=9, progress=SimpleNamespace(loop={"best": best}))
    config = replace(config, checkpoint=Checkpoint(shared=SharedTier(keep_best="val_loss/math")))
    other = replace(config.resolved, other_data=dict.fromkeys(config.resolved.other_data, "other"))
    assert BestStep(config, session).plain() == {"best": best}
    assert BestStep(replace(config, resolved=other), session).plain() == {}


@pytest.mark.slow
def test_a_hook_that_fails_or_hangs_is_reported_and_dies_with_its_leader(new_run):
    run = new_run("train.steps=2", "checkpoint.shared.every=1", "checkpoint.shared.keep=1")
    (hook := run.home / "hook.sh").write_text(
        f"#!/bin/sh\n[ $KEEPSTEP_STEP = 1 ] && exit 3\nsleep 600 & echo $! >>{run.home}/pids\nwait"
    )
    hook.chmod(0o755)
    run.start(f"checkpoint.on_commit=[{hook}]", until=1).saved("shared", 1)
    run.gate()
    pids = run.home / "pids"
    sleeper = psutil.Process(int(run.wait(lambda: pids.exists() and pids.read_text())))
    for process in (psutil.Process(run.process.pid), *run.agents().values()):
        process.kill()
    wait_for(lambda: gone(sleeper), 30)
    run.process.wait()
    run.complete(f"checkpoint.on_commit=[{hook}]", "checkpoint.on_commit_timeout=1s")
    said = " ".join(event["text"] for event in run.events("warning"))
    assert "exited with code 3 for step 1" in said and "outlasted checkpoint.on_commit_timeout=1s for step 2" in said
    assert list(run.checkpoints()) == [2] and not list(run.path.glob("checkpoints/*/*.hold"))


def test_an_average_is_the_mean_in_fp32_and_a_step_is_given_once(campaign, call):
    assert "averaged with steps 12, 16," in call("export", campaign.checkpoints()[20], "mean", "--average", 3)
    states = [campaign.tensors(step) for step in (12, 16, 20)]
    for name, tensor in load_file("mean/model.safetensors").items():
        ours = f"model/{name.removeprefix('model.')}"
        assert torch.equal(tensor, sum(state[ours] for state in states) / 3)
    assert "Give --step once" in call("export", campaign.path, "out", "--step", 4, "--step", 8, code=2)
    assert "has 2 up to step 8" in call("export", campaign.path, "out", "--step", 8, "--average", 3, code=2)
    assert "has no best checkpoint" in call("export", campaign.path, "out", "--best", code=2)


@pytest.mark.slow
def test_a_checkpoint_is_scored_later_and_the_report_has_it_all(campaign, copy, corpus, call, tmp_path):
    scored = json.loads(
        keepstep("eval", copy.path, "--step", 20, f"eval.sets.new={corpus}/math.txt", "--json").splitlines()[-1]
    )
    row = campaign.rows()[19]
    assert (scored["val_loss/new"], scored["val_loss"]) == (row["val_loss/math"], row["val_loss"])
    assert scored["replies"] == {"web": campaign.events("generation")[1]["reply"]}
    assert sorted(path.name for path in copy.home.iterdir()) == ["run"] and copy.rows() == campaign.rows()
    assert "no bearing" in call("eval", copy.path, "optim.lr=1", code=2)
    assert "not a score" in call("score", copy.path, "--step", 20, "acc=high", code=2)
    assert "has got to step 22" in call("score", copy.path, "--step", 99, "acc=1", code=2)
    call("score", copy.path, "--step", 20, "<b>acc=0.25")
    call("resume", copy.path, "launcher=manual", "train.steps=40", "optim.lr=0.02")

    report.write([copy.folder, campaign.folder], tmp_path / "a.html", None)
    page = (tmp_path / "a.html").read_text()
    figures = dict(reversed(re.findall(r'<figcaption>(.*?)</figcaption><div data-figure="(.*?)"', page)))
    for title in ("Loss", "Learning rate", "Gradient norm", "Batch", "Scores"):
        marks = json.loads(html.unescape(figures[title]))["layout"]["annotations"]
        assert [(mark["x"], mark["text"]) for mark in marks] == [(10.5, "stage 1"), (22.5, "changed")]
    assert "<td>&lt;b&gt;acc</td><td>20</td><td>0.25</td>" in page and "<td>22</td><td>web</td>" in page
    assert "<th>optim.lr</th>" in page and "<th>held-out loss</th>" in page and "scaling efficiency" not in page
    shutil.copytree(campaign.path, copy.home / "other")
    header, first, _ = call("status", copy.home).splitlines()
    assert "optim.lr" in header and " 0.01 " in first and f"{campaign.rows()[-1]['val_loss']:.4f}" in first


@pytest.mark.slow
def test_the_event_of_a_skipped_batch_gives_the_command_that_shows_it(campaign, corpus, new_run, call, trained):
    run = new_run("train.tokens=512", base=planned(corpus))
    run.plant(saboteurs.bad_values("batch.samples.start == 8", saboteurs.NAN_LOSS))
    run.complete()
    (event,) = run.events("batch_skipped")
    assert (event["step"], event["first_sample"], event["last_sample"]) == (3, 8, 11)
    command = re.search("`keepstep (.*)`", event["text"])[1].split()
    assert call(*command, "--json") == call("data", "show", campaign.path, "--step", 3, "--json")
    assert f"keepstep data show {run.path} --step 3`" in run.events("restart")[0]["text"]
    assert trained(run, [3]) == trained(campaign, [4]) and run.rows()[-1]["tokens"] == 512


def test_a_plan_has_each_sources_epochs_and_many_repeats_are_warned_of(corpus, call):
    plan = call("plan", *planned(corpus), "--json")
    assert [(source["name"], source["tokens"]) for source in plan["sources"]] == [("web", 1152), ("books", 1408)]
    long = *planned(corpus), "train.tokens=1e5"
    for printed in (call("plan", *long), call("run", *long, "launcher=manual")):
        assert "books.txt for 9.4 epochs" in " ".join(printed.split()) and "web.txt for" not in printed
    assert "does not exist" in str(call("plan", "data.path=[a.txt,b.txt]", "--json")["warnings"])
