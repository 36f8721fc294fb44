"""A node that computes wrong numbers, which are plausible."""

import pytest

from keepstep.launch.records import checkpoints
from tests import saboteurs
from tests.harness import keepstep

pytestmark = pytest.mark.site

CHECKED = "recovery.replay_share=0.2", "checkpoint.shared.every=3", "checkpoint.shared.keep=1"


@pytest.mark.slow
def test_wrong_nodes_are_outvoted_even_if_their_leader_dies_and_the_run_has_the_same_bits(new_run, undisturbed):
    """The first spare is wrong too, from the step that the run goes back to."""
    run = new_run("launcher.nodes=3", "launcher.spares=2", "parallel=fsdp", *CHECKED)
    run.plant(saboteurs.wrong_numbers("node1", "step >= 12"))
    run.plant(saboteurs.wrong_numbers("node3", "True"))
    run.plant(saboteurs.AWAIT_COPIES)
    run.plant(saboteurs.leading_in_turn("node1"))
    hear = "hear=keepstep.launch.leader.attempts.mismatch_handler.MismatchHandler.hear"
    dying = f"lambda *args, {hear}: [time.sleep(1), os._exit(9)] if first_time(0) else hear(*args)"
    run.plant(saboteurs.constant("keepstep.launch.leader.attempts.mismatch_handler", "MismatchHandler.hear", dying))
    run.start(until=13)
    run.wait(lambda: sorted(run.checkpoints()) == [9, 12])
    run.finish().assert_same_bits(undisturbed("fsdp"))
    assert run.restarts() == [("lost", "node1"), ("miscomputed", "node3")] and run.resumes() == [(9, "shared")] * 2
    first, _ = run.events("node_excluded")
    assert "node1 computes wrong numbers: at step 15" in first["cause"] and "node0 and node2 have" in first["cause"]
    assert not run.events("checkpoint_lost") and list(run.checkpoints()) == [30]


def test_a_spare_decides_between_two_nodes(new_run, undisturbed):
    run = new_run("launcher.nodes=2", "launcher.spares=1", *CHECKED)
    run.plant(saboteurs.wrong_numbers("node1", "step >= 2"))
    run.complete().assert_same_bits(undisturbed(ranks=2))
    assert run.restarts() == [("disputed", "node0"), ("miscomputed", "node1")]
    assert run.status()["excluded_nodes"] == ["node1"] and len(run.events("start")) == 2


def test_with_no_third_node_it_goes_back_and_stops_if_the_step_differs_again(new_run, undisturbed):
    run = new_run("launcher.nodes=2", *CHECKED)
    run.plant(saboteurs.wrong_numbers("node1", "12 <= step < 17 and not (RUN.parent / 'mended').exists()"))
    run.plant(saboteurs.AWAIT_COPIES)
    about = run.complete(code=1).status()
    assert [(event["step"], event["trusted_step"]) for event in run.events("mismatch")] == [(15, 9)] * 2
    assert "That has happened twice" in about["cause"] and not about["excluded_nodes"]

    (run.home / "mended").touch()
    keepstep("resume", run.path)
    assert run.resumes() == [(9, "shared")] * 2
    run.assert_same_bits(undisturbed(ranks=2))


def test_a_replica_whose_weights_drift_is_caught_before_they_are_saved(new_run, undisturbed):
    run = new_run("launcher.nodes=3", "launcher.spares=1", "recovery.replay_share=0", "checkpoint.shared.every=10")
    run.args += ["checkpoint.peer.every=never", "checkpoint.local.every=never"]  # or they might still have step 10
    drift = "session.state.weights()[0].view(sys.modules['torch'].int32)[0] ^= 1"
    run.plant(saboteurs.at_a_step("step == 20 and rank == 2 and once()", drift, "step_computed"))
    run.start(until=10)
    run.saved("shared", 10)
    run.finish().assert_same_bits(undisturbed())
    assert run.restarts() == [("miscomputed", "node2")] and run.resumes() == [(10, "shared")]


@pytest.mark.slow
def test_a_run_that_gives_up_still_excludes_the_node_and_exports_no_tainted_step(new_run):
    run = new_run("launcher.nodes=3", "recovery.max_restarts=0", *CHECKED)
    run.plant(saboteurs.wrong_numbers("node1", "step >= 12"))
    run.plant(saboteurs.AWAIT_COPIES)
    assert run.complete(code=1).status()["excluded_nodes"] == ["node1"] and list(run.checkpoints()) == [9, 12]
    assert checkpoints.pick(run.folder, None) == run.checkpoints()[9]

    keepstep("resume", run.path, "optim.lr=1e-4")
    assert run.resumes() == [(9, "shared")] and not run.events("checkpoint_lost")
    assert "settings were changed after step 9" in run.events("warning")[-1]["text"]
