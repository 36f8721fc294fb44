"""A real SLURM cluster on this machine. If it cannot start, the tests fail."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import keepstep, wait_for

NODES = [f"node{number}" for number in range(1, 5)]


class Cluster:
    def __init__(self, path):
        self.path = path

    def __call__(self, *args, check=True):
        done = subprocess.run([Path(__file__).with_name("cluster.sh"), *map(str, args)], capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def slurm(self, *command):
        return self("exec", "head", *command)

    def job(self, job_id):
        return dict(f.split("=", 1) for f in self.slurm("scontrol", "show", "job", job_id).split() if "=" in f)

    def signal(self, worker, name):
        self("exec", worker["node"], "bash", "-c", f"kill -{name} {worker['pid']}")

    def drain(self, explain=str):
        wait_for(lambda: not self.slurm("squeue", "--noheader"), 240, lambda: self("status") + explain(), pause=0.5)

    def reset(self):
        for job_id in self.slurm("squeue", "--noheader", "--format=%i").split():
            self.slurm("scancel", job_id)
        for node in NODES:
            self("start-node", node)
            self("heal", node)
        states = "sinfo", "--noheader", "--Node", "--partition=main", "--format=%t"
        wait_for(lambda: set(self.slurm(*states).split()) == {"idle"}, explain=lambda: self("status"), pause=0.3)


@pytest.fixture(scope="session")
def _cluster():
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="slurm-")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CLUSTER_DIR", str(cluster.path))
        patch.setenv("SLURM_CLUSTER_ACCOUNTING", "0")
        patch.setenv("SLURM_CONF", str(cluster.path / "etc/slurm.conf"))
        patch.setenv("PATH", f"{cluster.path}/bin:{os.environ['PATH']}")
        try:
            cluster("up", len(NODES))
            yield cluster
        finally:
            cluster("down")


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    _cluster.reset()


@pytest.fixture
def new_job(cluster, new_run):
    """A run of three ranks, one on each node, that `submit` hands to SLURM."""

    def make(*overrides):
        scratch = f"checkpoint.local.dir={cluster.path}/scratch"
        run = new_run("launcher=slurm", "launcher.nodes=3", "recovery.node_timeout=5s", scratch, *overrides)

        run.args.append(f"launcher.exclusions={run.home}/exclusions.json")

        def submit(*more, until=None):
            if until is not None:
                run.gate(until)
            run.printed = keepstep("run", *run.args, *more)
            if until:
                run.advance(until)
            return run.status()["job_id"]

        def finish(state="finished"):
            run.gate()
            cluster.drain(lambda: run.output + run.folder.events.read_text())
            assert run.status()["state"] == state, run.output
            return run

        run.submit, run.finish = submit, finish
        return run

    return make
