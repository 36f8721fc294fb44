"""A node that computes wrong numbers, which are plausible."""

import pytest

from tests import saboteurs

CHECKED = "recovery.replay_share=0.2", "checkpoint.shared.every=3", "checkpoint.shared.keep=1"


def test_two_nodes_outvote_a_third_and_the_run_goes_back_to_the_same_bits(new_run, undisturbed):
    run = new_run("launcher.nodes=3", "launcher.spares=1", "parallel=fsdp", *CHECKED)
    run.plant(saboteurs.wrong_numbers("node1", "step >= 12"))
    run.start(until=6)
    run.saved("shared", 6)
    run.advance(9)
    run.saved("shared", 9)
    run.advance(12)
    run.saved("shared", 12)
    run.wait(lambda: sorted(run.checkpoints()) == [9, 12])
    run.finish().assert_same_bits(undisturbed("fsdp"))
    assert run.restarts() == [("miscomputed", "node1")] and run.resumes() == [(9, "shared")]
    (excluded,) = run.events("node_excluded")
    assert "at step 15, for the " in excluded["cause"] and "node0 and node2 have" in excluded["cause"]
    assert not run.events("checkpoint_lost") and list(run.checkpoints()) == [30]


@pytest.mark.parametrize("wrong", ["node0", "node1"])
def test_a_spare_decides_between_two_nodes(new_run, undisturbed, wrong):
    run = new_run("launcher.nodes=2", "launcher.spares=1", *CHECKED)
    run.plant(saboteurs.wrong_numbers(wrong, "step >= 2"))
    run.complete().assert_same_bits(undisturbed(ranks=2))
    assert run.restarts() == [("disputed", "node0"), ("miscomputed", wrong)]
    assert run.status()["excluded_nodes"] == [wrong] and len(run.events("start")) == 2


def test_with_no_third_node_it_warns_and_blames_nobody(new_run):
    run = new_run("launcher.nodes=2", *CHECKED)
    run.plant(saboteurs.wrong_numbers("node1", "12 <= step < 17"))
    run.complete()
    assert [(event["step"], event["trusted_step"]) for event in run.events("mismatch")] == [(15, 9)]
    assert not run.restarts() and not run.status()["excluded_nodes"]


def test_a_replica_whose_weights_drift_is_caught_before_they_are_saved(new_run, undisturbed):
    run = new_run("launcher.nodes=3", "launcher.spares=1", "recovery.replay_share=0", "checkpoint.shared.every=10")
    drift = "session.state.weights()[0].view(sys.modules['torch'].int32)[0] ^= 1"
    run.plant(saboteurs.at_a_step("step == 20 and rank == 2 and once()", drift, "step_computed"))
    run.start(until=10)
    run.saved("shared", 10)
    run.finish().assert_same_bits(undisturbed())
    assert run.restarts() == [("miscomputed", "node2")] and run.resumes() == [(10, "shared")]
