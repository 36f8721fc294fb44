"""The chain of jobs outlasts storage that is full, failing or stalled."""

import json
import subprocess
import sys
import time

import pytest

from tests import flaky_fs, saboteurs
from tests.harness import STEPS, wait_for
from tests.slurm.login import CLUSTER_SCRIPT

pytestmark = pytest.mark.slurm
RECORDS = r"jobs/\.?\d+\.json"


@pytest.fixture
def run(cluster, new_job, tmp_path):
    """Its jobs run on node1, where `run.fail(RULE, ...)` makes the run folder fail. The test itself is spared."""
    run = new_job("launcher.nodes=1", "launcher.procs_per_node=3", "launcher.sbatch.nodelist=node1")
    run.set_up()
    backing, rules = tmp_path / "backing", tmp_path / "rules.json"
    backing.mkdir()

    def fail(*given):
        rules.with_suffix(".new").write_text(json.dumps(given))
        rules.with_suffix(".new").replace(rules)

    run.fail = fail
    cluster("exec", "node1", "mount", "--bind", run.path, backing)
    flaky = sys.executable, "-P", flaky_fs.__file__, backing, run.path, rules
    server = subprocess.Popen([CLUSTER_SCRIPT, "exec", "node1", *flaky])
    try:
        wait_for(lambda: f" {run.path} fuse" in cluster("exec", "node1", "cat", "/proc/mounts"), 30, pause=0.2)
        yield run
    finally:
        fail()
        cluster.reboot("node1")  # which ends the server and its mounts
        server.wait(30)


@pytest.mark.slow
def test_a_handover_waits_out_a_full_quota_and_requeues_if_that_lasts(cluster, run, undisturbed):
    run.plant(saboteurs.ASK_SCHEDULER_OFTEN)
    first = run.submit("launcher.time=10m", until=10)
    quota = {"ops": "create", "path": RECORDS, "errno": "EDQUOT"}
    run.fail({"ops": "open", "path": RECORDS, "errno": "ESTALE", "times": 6}, quota)
    cluster.slurm("scancel", "--signal=USR2", first)
    run.wait(lambda: run.events("restart"))
    time.sleep(5)
    assert cluster.queue() == [first]
    run.fail()
    run.wait_for_resumes(1)

    run.advance(20)
    _, second = run.job_ids()
    run.fail(quota)
    cluster.admin("scontrol", "update", f"JobId={second}", "EndTime=now+20")
    run.wait_for_resumes(2)
    run.finish().assert_same_bits(undisturbed())
    assert cluster.job(second)["Restarts"] == "1" and len(run.rows()) == STEPS


@pytest.mark.slow
def test_the_script_requeues_a_job_that_an_outage_leaves_with_no_successor(cluster, run):
    # What agents in a container answer when the outage cuts them off from SLURM.
    resubmit = "keepstep.launch.schedulers.slurm.resubmit"
    run.plant(saboteurs.constant(resubmit, "arrange_next_job", f"lambda *_: {resubmit}.REQUEUED"))
    run.gate(5)
    run.fail({"stall": True})
    job_id = run.submit()
    run.wait(lambda: cluster.job(job_id)["JobState"] == "RUNNING")
    cluster.admin("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
    wait_for(lambda: cluster.job(job_id)["Restarts"] == "1", pause=1)
    cluster.admin("scontrol", "update", f"JobId={job_id}", "TimeLimit=60")  # or it is soon warned of the short one

    run.fail({"errno": "EIO"})
    wait_for(lambda: cluster.job(job_id)["JobState"] == "RUNNING", pause=1)
    time.sleep(3)
    run.fail()
    run.advance(5)

    cluster.slurm("scancel", "--signal=USR2", job_id)
    wait_for(lambda: cluster.job(job_id)["Restarts"] == "2", pause=1)
    assert run.job_ids() == [job_id] and run.status()["state"] == "queued"


def test_the_script_also_requeues_a_job_whose_agents_died_before_any_led(cluster, run):
    resubmit = "keepstep.launch.schedulers.slurm.resubmit"
    run.plant(saboteurs.constant(resubmit, "arrange_next_job", f"lambda *_: {resubmit}.REQUEUED"))
    run.plant(saboteurs.at_start("agent", "'--after' in sys.argv or os._exit(1)"))
    job_id = run.submit()
    wait_for(lambda: cluster.job(job_id)["Restarts"] != "0", pause=1)
    assert run.status()["state"] == "queued"
