import json
import time
from types import SimpleNamespace

from keepstep.launch.records import jobs
from keepstep.launch.schedulers import liveness
from keepstep.launch.schedulers.slurm import controller
from keepstep.run.folder import RunFolder


def test_watching_asks_slurm_seldom_and_at_once_when_the_run_ends(tmp_path, monkeypatch):
    (run := RunFolder(tmp_path)).make()
    jobs.create(run, 1, kind="slurm", id="7")
    now, asked = 0, []
    # Not `time.monotonic` itself, which other threads of this process read.
    monkeypatch.setattr(liveness, "time", SimpleNamespace(monotonic=lambda: now, time=time.time))
    monkeypatch.setattr(controller, "slurm_state", lambda job: asked.append(now) or "RUNNING")
    watch = liveness.JobWatch(run)
    while now < 3600:
        assert watch.look() == (True, "running")
        now += 2
    assert sum(moment >= 600 for moment in asked) <= 3000 / 30
    run.state.write_text(json.dumps({"job": 1, "state": "finished"}))
    watch.look()
    assert asked[-1] == now
