"""Runs of torchrun scripts that know nothing of keepstep."""

import re
import signal
from pathlib import Path

import pytest

from tests.harness import keepstep
from tests.scripts.project import starts

pytestmark = pytest.mark.scripts


def test_a_script_runs_as_under_torchrun_through_a_kill_a_warning_a_stop_and_an_update(script_run, tmp_path):
    project = tmp_path / "project"
    run = script_run("launcher.nodes=2", "launcher.spares=1", "--", "train.py", "--steps", "9", "a b", "--", "-h")
    for step in (3, 6):
        (project / f"gate-{step}").touch()
    run.start().wait((project / "waits-at-3").exists)
    (project / "trainer.py").write_text("VERSION = 2")
    run.signal(1, signal.SIGKILL)
    run.wait(lambda: len(starts(project, 0)) == len(starts(project, 1)) == 2)
    (project / "gate-3").unlink()
    run.wait((project / "waits-at-6").exists)
    run.process.send_signal(signal.SIGUSR2)
    run.wait(lambda: len(starts(project, 0)) == len(starts(project, 1)) == 3)
    assert re.search(r"output +last printed [\d.]+ s ago", keepstep("status", run.path))
    said = keepstep("stop", run.path)
    assert "Stopped train.py" in said and "gets SIGTERM" in said and "save" not in said
    assert run.end().status()["state"] == "stopped" and run.restarts() == [("crash", "node1"), ("paused",)]
    assert (run.home / "output").read_text().count("Saving 6 after 1 SIGTERM") == 2

    (project / "gate-6").unlink()
    output = keepstep("resume", run.path, "--update-code")
    assert "Rank 0 ends at 9\natexit has run" in output and "Rank 1 ends" not in output
    assert "Rank 1 ends at 9" in keepstep("logs", run.path)
    assert (project / "unclosed-1").read_text() == "flushed"
    seen = starts(project, 1)
    assert [(start["step"], start["version"]) for start in seen] == [(0, 1), (0, 1), (6, 1), (6, 2)]
    assert (seen[0]["name"], seen[0]["data"], seen[0]["path"]) == ("__main__", "data", str(run.folder.script))
    assert seen[0]["args"] == ["--steps", "9", "a b", "--", "-h"]
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"
    assert [seen[1]["env"][name] for name in names] == ["1", "0", "2", "1", "1", "1"]
    assert [(start["random"], start["hash"]) for start in seen] == [(seen[0]["random"], seen[0]["hash"])] * 4
    assert not set(seen[0]["random"]) & set(starts(project, 0)[0]["random"])

    about = run.status()
    assert (about["state"], about["script"], about["steps"]) == ("finished", "train.py", None)
    assert about["goodput"] is None and about["seconds"]["useful"] > 0 and about["excluded_nodes"] == []
    assert [incident["seconds"] for incident in about["incidents"]] == [None, None]
    assert "goodput     unknown" in output and "It cost" not in output and "Its cost is unknown" in output
    assert "is finished" in keepstep("run", *run.args)
    assert "only if that calls keepstep.attach" in keepstep("export", run.path, tmp_path / "out", code=2)
    assert "only if that calls keepstep.attach" in keepstep("checkpoints", run.path)
    keepstep("report", run.path, "-o", tmp_path / "report.html")
    assert "command: train.py" in (page := (tmp_path / "report.html").read_text()) and "--steps" not in page


def test_a_module_that_fails_twice_ends_the_run_with_its_own_traceback(script_run, tmp_path):
    (tmp_path / "project/conf/broken.py").write_text(
        "import atexit, os, sys, time\n"
        "atexit.register(print, 'cleaned up')\n"
        "time.sleep(1e3 if os.environ['RANK'] == '0' else 0)\n"
        "sys.exit(3) if os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' else 1 / 0\n"
    )
    run = script_run("launcher.nodes=2", "--", "-m", "conf.broken").complete(code=1)
    about = run.status()
    assert "Rank 1 on node1 raised ZeroDivisionError" in about["cause"] and about["excluded_nodes"] == []
    assert about["traceback"].splitlines()[1].endswith('conf/broken.py", line 4, in <module>')
    log = keepstep("logs", run.path, "--rank", 1)
    assert "SystemExit: 3" in log and log.count("cleaned up") == 2


@pytest.mark.slow
def test_silence_is_a_hang_and_running_time_renews_the_restarts(script_run, tmp_path):
    (tmp_path / "project/quiet.py").write_text(
        "import os, signal, time\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] in '01':\n"
        "    time.sleep(1e3)\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "for second in range(1000):\n"
        "    print('second', second), time.sleep(1)\n"
    )
    limits = "recovery.hang_timeout=4s", "recovery.max_restarts=1", "script.progress_after=1s", "script.stop_timeout=1s"
    run = script_run(*limits, "--", "quiet.py").start()
    run.wait(lambda: "second 6" in run.output)
    run.process.send_signal(signal.SIGINT)
    assert run.end().status()["state"] == "stopped" and run.restarts() == [("hang",)] * 2
    assert "script.stop_timeout" in run.events("warning")[0]["text"]
    assert "quiet.py" in keepstep("logs", run.path, "--rank", 0)  # its stack


def test_a_script_that_exits_on_a_sigterm_of_its_own_has_stopped_and_not_finished(script_run, tmp_path):
    (tmp_path / "project/gate-3").touch()
    run = script_run("--", "train.py", "--steps", "9").start()
    run.wait((tmp_path / "project/waits-at-3").exists)
    run.signal(0, signal.SIGTERM)
    assert run.end().status()["state"] == "stopped" and "Saving 3 after 1 SIGTERM" in run.output


def test_a_scripts_worker_imports_nothing_of_the_trainer(script_run):
    Path("modules.py").write_text("import sys; print(*sys.modules)")
    run = script_run("--", "modules.py").complete()
    modules = (run.folder.logs / "rank-00000.log").read_text().split()
    assert "keepstep.launch.script.worker" in modules
    assert not [name for name in modules if name.startswith("keepstep.trainer")]
