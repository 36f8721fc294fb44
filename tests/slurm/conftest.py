"""If the cluster cannot start, the tests fail."""

import itertools

import pytest

pytest.register_assert_rewrite("tests.slurm.login", "tests.slurm.cluster")
from tests.slurm.cluster import started  # noqa: E402
from tests.slurm.login import SlurmRun  # noqa: E402


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    with started(tmp_path_factory.getbasetemp()) as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster, tmp_path):
    _cluster.give(tmp_path)
    yield _cluster
    _cluster.reset()


@pytest.fixture
def new_job(cluster, tmp_path):
    """A run of three ranks, one on each node."""
    runs, numbers = [], itertools.count()

    def make(*overrides):
        home = tmp_path / str(next(numbers))
        job = "launcher=slurm", "launcher.nodes=3", f"launcher.exclusions={home}/exclusions.json"
        rules = "recovery.node_timeout=5s", f"checkpoint.local.dir={cluster.path}/scratch"
        runs.append(SlurmRun(cluster, home, *job, *rules, *overrides))
        return runs[-1]

    yield make
    for run in runs:
        if run.folder.events.exists():
            print(run.folder.events.read_text())  # shown if the test has failed
