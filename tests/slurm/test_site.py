"""SLURM as sites set it up: variables, hidden partitions, several clusters, containers and other signals."""

import os
import sys
import time

import pytest

from keepstep.launch.records import configs, jobs
from keepstep.launch.schedulers import liveness
from keepstep.launch.schedulers.slurm import controller, resubmit
from tests import saboteurs
from tests.harness import STEPS
from tests.slurm.login import keepstep

pytestmark = pytest.mark.slurm
ONE_NODE = "launcher.nodes=1", "launcher.procs_per_node=3"
HELD = "launcher.sbatch.hold=true"


def program(path, code):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{code}\n")
    path.chmod(0o755)
    return path


@pytest.mark.slow
def test_each_kind_of_signal_saves_and_the_next_job_is_the_same_job(cluster, new_job, undisturbed):
    run = new_job(*ONE_NODE, "checkpoint.shared.every=never")
    keepstep("nodes", "exclude", "node2", "--file", run.home / "exclusions.json")
    # As a site's prolog would, this gives each job a TMPDIR of its own.
    prolog = f'echo "$TMPDIR" >> {run.home}/inherited\nexport TMPDIR={run.home}/tmp-$SLURM_JOB_ID\nmkdir $TMPDIR'
    run.args.append(f"launcher.setup=['. {program(run.home / 'prolog', prolog)}']")
    site = {"SBATCH_QOS": "long", "SBATCH_PARTITION": "hidden", "SBATCH_EXCLUDE": "node1", "SQUEUE_PARTITION": "main"}
    run.submit(until=5, env=os.environ | site | {"TMPDIR": str(run.home)})
    signals = ["--full", "--signal=TERM"], ["--batch", "--signal=USR2"], ["--signal=USR1"]
    for count, flags in enumerate(signals, 1):
        run.advance(5 * count)
        cluster.slurm("scancel", *flags, run.job_ids()[-1])
        run.wait_for_resumes(count)
    run.finish().assert_same_bits(undisturbed())
    assert [step for step, _ in run.resumes()] == [6, 11, 16] and len(run.rows()) == STEPS
    keys = "Account", "QOS", "Partition", "ExcNodeList", "JobState"
    kept = [[cluster.job(job_id)[key] for key in keys] for job_id in run.job_ids()]
    assert kept == [["lab", "long", "hidden", "node[1-2]", "COMPLETED"]] * 4
    assert (run.home / "inherited").read_text().split() == [str(run.home)] * 4


@pytest.mark.slow
def test_agents_in_a_container_go_on_from_job_to_job(cluster, new_job, undisturbed):
    """The container has no SLURM commands, and only srun can start its Python."""
    run = new_job(*ONE_NODE, "launcher.spares=1", "launcher.time=10m", "checkpoint.shared.every=5")
    container = f'[ "$SLURM_STEP_ID" ] || exit 127\nPATH=/nowhere exec {sys.executable} "$@"'
    run.args.append(f"launcher.python={program(run.home / 'python', container)}")
    run.plant(saboteurs.ASK_SCHEDULER_OFTEN)
    job_id = run.submit(until=5, env=os.environ | {"SBATCH_QOS": "long"})
    assert 500 < int(run.environment(0)["SLURM_JOB_END_TIME"]) - time.time() < 600

    cluster.admin("scontrol", "update", f"JobId={job_id}", "EndTime=now+25")
    run.wait_for_resumes(1)
    assert "the time limit is" in run.events("stopping")[0]["text"]

    run.advance(12)
    cluster.slurm("scancel", "--signal=KILL", f"{run.job_ids()[-1]}.{run.environment(0)['SLURM_STEP_ID']}")
    run.wait_for_resumes(2)
    assert "The agents ended with code" in run.events("new_job")[-1]["text"]

    run.advance(17)
    cluster("kill-node", cluster.job(run.job_ids()[-1])["BatchHost"])  # and with it the script
    run.wait_for_resumes(3)
    run.advance(22)
    cluster.slurm("scancel", "--signal=USR2", run.job_ids()[-1])
    run.wait_for_resumes(4)
    run.finish().assert_same_bits(undisturbed())
    assert [cluster.job(job_id)["QOS"] for job_id in run.job_ids()] == ["long"] * 4


def test_exclusions_are_obeyed_or_reported(cluster, new_job, tmp_path):
    file = tmp_path / "exclusions.json"
    keepstep("nodes", "exclude", "node2", "--file", file)
    broken = program(tmp_path / "bin/sinfo", "exit 1")
    without_sinfo = os.environ | {"PATH": f"{broken.parent}:{os.environ['PATH']}"}

    def excluded(*overrides, **options):
        run = new_job(f"launcher.exclusions={file}", HELD, *overrides)
        return cluster.job(run.submit(**options))["ExcNodeList"], run.printed

    assert excluded("launcher.sbatch.partition=hidden")[0] == "node2"
    assert excluded(env=without_sinfo)[0] == "node2"
    keepstep("nodes", "exclude", "of-another-cluster", "--file", file)
    nodes, printed = excluded(env=without_sinfo)
    assert nodes == "(null)" and "may get the excluded nodes node2, of-another-cluster: sinfo did not" in printed


def test_a_requeue_adds_to_the_users_own_exclusions(cluster, new_job):
    run = new_job("launcher=manual", "launcher.nodes=1")
    run.set_up()
    keepstep("nodes", "exclude", "node3", "--run", run.path)
    job_id = cluster.slurm("sbatch", "--parsable", "--exclude=node4", "--output=/dev/null", "--wrap=sleep 100")
    run.wait(lambda: cluster.job(job_id)["JobState"] == "RUNNING")
    job, own = liveness.claim(run.folder, kind="slurm", id=job_id), controller.OwnJob(job_id, 0, 1, "node1")
    for _ in range(2):  # the leader and its watch on the time limit may both ask
        assert resubmit.arrange_next_job(run.folder, configs.read(run.folder), job.number, own, ()) == resubmit.REQUEUED
    assert [cluster.job(job_id)[key] for key in ("ExcNodeList", "Restarts")] == ["node4,node3", "1"]


def test_a_job_on_another_cluster_is_live_until_it_is_cancelled(cluster, new_job):
    run = new_job("launcher.nodes=1", "launcher.sbatch.clusters=other")
    run.submit()
    filters = {"SQUEUE_PARTITION": "main", "SQUEUE_USERS": "root", "SQUEUE_FORMAT2": "Name"}
    assert "already running" in keepstep("run", *run.args, code=2, env=os.environ | filters)
    assert run.status()["state"] == "queued" and not cluster.queue()
    assert controller.cancel(jobs.latest(run.folder), only_pending=True)
    assert run.status()["state"] == "stopped"


def test_following_a_job_asks_the_controller_once_in_half_a_minute(cluster, new_job, tmp_path):
    run = new_job(HELD)
    run.submit()
    counting = program(tmp_path / "bin/squeue", f'echo >> {tmp_path}/asked\nexec {cluster.path}/bin/squeue "$@"')
    follow = "timeout", "8", sys.executable, "-P", "-m", "keepstep", "logs", run.path, "--follow"
    cluster("login", "env", f"PATH={counting.parent}:{os.environ['PATH']}", *follow, check=False)
    assert (tmp_path / "asked").read_text() == "\n"
