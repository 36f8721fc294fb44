import itertools

import pytest

from launch.leader import checkup


@pytest.mark.parametrize("count", range(3, 8))
def test_pairing_singles_out_the_bad_nodes(count):
    names = "abcdefg"[:count]
    for bad in [*itertools.combinations(names, 1), *itertools.combinations(names, 2 * (count > 4))]:

        def measure(pairs, bad=bad):
            assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
            return [1 if set(pair) & set(bad) else 10 for pair in pairs]

        assert {node for node, speed in checkup.bandwidths(names, measure, 0.5).items() if speed < 10} == set(bad)


@pytest.mark.parametrize(
    ("timings", "passed", "figure"),
    [
        ([100], True, "100 GFLOP/s, 100% of the median"),
        ([10, 20, 10, 90], True, "90 GFLOP/s, 90% of the median"),
        ([10, 20, 10, 10], False, "20 GFLOP/s, 20% of the median"),
        ([None], False, "a wrong answer"),
        ([10, None], False, "a wrong answer"),
    ],
)
def test_a_node_is_slow_only_if_it_is_each_time_and_wrong_if_it_is_once(monkeypatch, timings, passed, figure):
    monkeypatch.setattr(checkup.time, "sleep", lambda _: None)
    left = {"a": [100], "b": timings.copy(), "c": [100]}

    def result(speed):
        return {"right": speed is not None, "device": "cpu", "flops": (speed or 100) * 1e9}

    _, findings = checkup.products("abc", lambda some: {n: [result(100), result(left[n].pop(0))] for n in some})
    assert [(found.node, found.passed) for found in findings] == [("a", True), ("b", passed), ("c", True)]
    assert findings[1].figure == figure and not left["b"]
