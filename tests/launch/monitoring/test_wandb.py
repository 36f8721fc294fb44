"""The real client, offline and against a server on loopback."""

import shutil
import signal

import pytest

from keepstep.launch.monitoring import wandb_id
from tests.harness import STEPS, keepstep
from tests.wandb_server import Server


@pytest.fixture
def server(monkeypatch, tmp_path):
    with Server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        for name in ("CONFIG", "CACHE", "DATA"):
            monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
        yield server
        server.answers.set()
        server.shutdown()


def assert_holds_the_whole_history(server, run, *others):
    assert server.runs.keys() == set(map(wandb_id.of, (run.folder, *others)))
    assert len(server.runs) == 1 + len(others)
    remote = server.runs[wandb_id.of(run.folder)]
    keys = "step", "attempt", "loss"
    assert remote["history"][0]["_timestamp"] == run.rows()[0]["time"]
    assert [row["_step"] for row in remote["history"].values()] == list(range(len(run.rows())))
    assert [[row[k] for k in keys] for row in remote["history"].values()] == [
        [row[k] for k in keys] for row in run.rows()
    ]
    assert remote["config"]["optim"]["value"]["lr"] == 1e-3 and 0 < remote["summary"]["goodput"] < 1
    return remote


def test_online_it_is_one_run_through_a_hang_a_restart_and_a_new_job(server, new_run):
    run = new_run(
        "wandb.mode=online", "checkpoint.memory.every=5", "launcher.env.TOKEN=hunter2", "launcher.srun.export=hunter2"
    )
    server.answers.clear()
    run.start(until=2).wait(lambda: server.requests)
    run.advance(12)
    run.signal(0, signal.SIGKILL)
    run.wait(lambda: run.rows()[-1]["attempt"] == 2)  # all that while W&B hung
    server.answers.set()
    run.wait(lambda: server.alerts)
    run.advance(15)
    keepstep("stop", run.path)
    run.end().complete()
    remote = assert_holds_the_whole_history(server, run)
    assert list(server.runs) == [run.folder.id]
    assert len(run.rows()) > STEPS and "hunter2" not in str(remote)
    assert ["SIGKILL" in alert["text"] for alert in server.alerts] == [True]
    assert "SIGKILL" in remote["summary"]["incidents"][0] and remote["summary"]["state"] == "finished"
    assert "step" in str(remote["config"]["_wandb"]["value"]["m"])  # the axis


def test_offline_nothing_leaves_until_sync_which_can_be_repeated(server, new_run, undisturbed, tmp_path):
    run = new_run()
    shutil.copytree(undisturbed().path, run.path)
    assert "offline-run-" in keepstep("sync", run.path, "--offline", tmp_path / "out")
    (record,) = tmp_path.glob(f"out/wandb/offline-run-*/run-{wandb_id.of(run.folder)}.wandb")
    assert repr(run.rows()[-1]["loss"]).encode() in record.read_bytes() and not server.requests
    server.rows_status = 403
    assert "403" in keepstep("sync", run.path, code=1)
    server.rows_status, whole = 200, run.folder.metrics.read_bytes()
    for size in (len(whole) // 2, len(whole)):
        run.folder.metrics.write_bytes(whole[:size])
        assert server.url in keepstep("sync", run.path)
        assert_holds_the_whole_history(server, run)


def test_a_copy_that_was_never_resumed_uploads_its_whole_history_as_a_run_of_its_own(server, new_run, undisturbed):
    original, copy = undisturbed(), new_run()
    keepstep("sync", original.path)
    shutil.copytree(original.path, copy.path)
    assert "is a copy" in keepstep("sync", copy.path)
    assert list(server.runs) == [original.folder.id, wandb_id.of(copy.folder)]
    assert_holds_the_whole_history(server, copy, original.folder)


@pytest.mark.slow
def test_with_no_key_the_run_warns_and_finishes(server, new_run, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    run = new_run("wandb.mode=online").start(until=1)
    run.wait(lambda: any("W&B" in event["text"] for event in run.events("warning")))
    assert "`keepstep sync` uploads it" in run.finish().output
    assert "wandb login" in keepstep("sync", run.path, code=1)


@pytest.mark.slow
def test_an_outage_in_the_middle_is_warned_of(server, new_run):
    run = new_run("wandb.mode=online").start(until=2)
    run.wait(lambda: any(remote["history"] for remote in server.runs.values()))
    server.rows_status = 503
    run.advance(4)
    run.wait(lambda: run.events("warning"))
    assert "503" in run.output
    server.rows_status = 200
    assert_holds_the_whole_history(server, run.finish())


def test_scores_are_uploaded_once_and_displace_no_row_of_a_run_that_goes_on(server, undisturbed, tmp_path):
    run = shutil.copytree(undisturbed().path, tmp_path / "run")
    rows = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(rows[:20]))
    keepstep("score", run, "--step", 10, "acc=0.5")
    keepstep("sync", run)
    (run / "metrics.jsonl").write_text("".join(rows))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("mode: offline", "mode: online"))
    keepstep("score", run, "--step", 30, "acc=0.75")
    (remote,) = server.runs.values()
    logged = [row.get("step") or (row["scored_step"], row["score/acc"]) for row in remote["history"].values()]
    assert logged == [*range(1, 21), (10, 0.5), *range(21, 31), (30, 0.75)]
