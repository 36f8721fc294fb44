import pytest

from keepstep.checkpoint import cadence
from keepstep.proof import Comparison, Expected, Fingerprint

RECORDED = Fingerprint(loss=2.0, samples=1, batch=2, rates=3, hardware=4)
LOSSES = [2.0, 2.05] * 5  # so the noise is 0.2


def verdicts(*changes, losses=LOSSES):
    """What each of these steps gives, if the first three are on record."""
    comparison = Comparison(Expected(fingerprints=[RECORDED._asdict()] * 3, losses=losses), resumed_step=10)
    return [verdict and verdict.name for verdict in (comparison.take(RECORDED._replace(**each)) for each in changes)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{}, {}, {}, {"samples": 9}], [None, "exact", None, None]),
        ([{}, {}, {"loss": 9}], [None, "exact", "inexact"]),
        ([{}, {}, {"samples": 9}], [None, "exact", "diverged"]),
        ([{"batch": 9}, {}], [None, "inexact"]),
        ([{"loss": 2.3}, {"loss": 2.1}], [None, "inexact"]),
        ([{"loss": 2.3}, {"loss": 2.3}], [None, "diverged"]),
        ([{"loss": 3.1}, {}], ["diverged", None]),
        ([{"rates": 9}], ["diverged"]),
        ([{"samples": None, "rates": None, "batch": None}] * 2, [None, "exact"]),
        ([{"loss": None}] * 2, [None, "unchecked"]),
        ([{"hardware": 9, "samples": 9}] * 2, [None, "unchecked"]),
    ],
)
def test_the_verdict_comes_after_two_steps_or_at_a_divergence(changes, expected):
    assert verdicts(*changes) == expected


def test_a_loss_is_not_judged_until_its_noise_is_known():
    assert verdicts({"loss": 9}, {"loss": 9}, losses=LOSSES[:9]) == [None, "inexact"]


@pytest.mark.parametrize(("steps", "kept"), [({0: 7, 1: 8, 2: 9}, {1, 2}), ({0: 2, 1: 6}, {1}), ({0: 9}, {0})])
def test_a_snapshot_that_is_two_steps_old_is_kept(steps, kept):
    assert cadence.older_slots(steps, step=10, behind=2) == kept
