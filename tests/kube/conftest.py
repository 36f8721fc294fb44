"""If the cluster cannot start, the tests fail."""

import itertools

import pytest

pytest.register_assert_rewrite("tests.kube.user")
from tests.kube.user import KubeRun, started  # noqa: E402


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    with started(tmp_path_factory.getbasetemp() / "kube") as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster, monkeypatch):
    for name, value in _cluster.env.items():
        monkeypatch.setenv(name, value)
    yield _cluster
    _cluster.reset()


@pytest.fixture
def new_job(cluster, tmp_path):
    """A run of three ranks, one on each node."""
    runs, numbers = [], itertools.count()

    def make(*overrides, **options):
        home = tmp_path / str(next(numbers))
        runs.append(KubeRun(cluster, home, "launcher.nodes=3", "recovery.node_timeout=5s", *overrides, **options))
        return runs[-1]

    yield make
    for run in runs:
        if run.folder.events.exists():
            print(run.folder.events.read_text())  # shown if the test has failed
