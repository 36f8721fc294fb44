import itertools
from types import SimpleNamespace

import pytest

from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.health import full_check, node_test, worker_tests
from keepstep.protocol.messages import GpuHealth


@pytest.mark.parametrize("count", range(3, 8))
def test_pairing_singles_out_the_bad_nodes(count):
    names = "abcdefg"[:count]
    for bad in [*itertools.combinations(names, 1), *itertools.combinations(names, 2 * (count > 4))]:

        def measure(pairs, bad=bad):
            assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
            return [1 if set(pair) & set(bad) else 10 for pair in pairs]

        assert {node for node, speed in full_check.bandwidths(names, measure, 0.5).items() if speed < 10} == set(bad)


@pytest.fixture
def judge(monkeypatch):
    """Takes each node's GFLOP/s in turn, with None for a wrong answer. All must be asked for."""
    monkeypatch.setattr(node_test, "time", SimpleNamespace(sleep=lambda _: None))

    def result(speed):
        return {"right": speed is not None, "device": "cuda", "flops": (speed or 100) * 1e9}

    def run(**timings):
        left, waits = {node: its.copy() for node, its in timings.items()}, []

        def measure(some, seconds):
            waits.append(seconds)
            return {node: [result(100), result(left[node].pop(0))] for node in some}

        _, findings = node_test.judge_products(list(left), measure, 1200, judges_speed=True)
        assert not any(left.values()) and all(wait < waits[0] for wait in waits[1:])  # only the first imports torch
        return {found.node: found.figure for found in findings if not found.passed}

    return run


def test_a_node_is_slow_only_if_it_is_each_time_and_wrong_if_it_is_once(judge):
    assert judge(a=[100], b=[10, 20, 10, 90], c=[100]) == {}
    assert judge(a=[100], b=[10, 20, 10, 10], c=[100]) == {"b": "20 GFLOP/s, 20% of the median"}
    assert judge(a=[100], b=[None], c=[100]) == {"b": "a wrong answer"}
    assert judge(a=[100], b=[10, None], c=[100]) == {"b": "a wrong answer"}


def test_a_node_that_a_rising_median_leaves_behind_is_timed_again_too(judge):
    assert judge(a=[10, 10, 10, 100], b=[50, 90], c=[100]) == {}


LOST, HOT = GpuHealth(1, ["GPU 0 is lost"]), GpuHealth(1, [], slowdowns=["GPU 0 is hot"])


@pytest.mark.parametrize(
    ("unhealthy", "products", "fails_on"),
    [
        ({"a": LOST}, {}, ["job_start", "joining", "retest"]),
        ({}, {"a": {"right": False}}, ["job_start", "joining", "retest"]),
        ({}, {"a": {"device": "cpu"}}, ["job_start", "joining", "retest"]),
        ({"a": LOST, "b": LOST}, {}, ["job_start", "joining"]),
        ({"a": HOT}, {}, ["job_start"]),
        ({}, {"a": {"flops": 1}}, ["job_start"]),
    ],
)
def test_the_occasion_decides_what_counts_against_a_node(monkeypatch, unhealthy, products, fails_on):
    def multiply(config, nodes, test, groups, *_):
        return {node: [{"right": True, "device": "cuda", "flops": 100} | products.get(node, {})] for (node,) in groups}

    monkeypatch.setattr(node_test, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr(worker_tests, "run", multiply)
    nodes = SimpleNamespace(poll=lambda names, _: {node: unhealthy.get(node, GpuHealth(1, [])) for node in names})
    for occasion in ("job_start", "joining", "retest"):
        faults = node_test.NodeTest(LaunchConfig(), nodes, occasion, needs_gpus=True).run(["a", "b", "c"])
        assert faults.keys() == ({*unhealthy, *products} if occasion in fails_on else set())
