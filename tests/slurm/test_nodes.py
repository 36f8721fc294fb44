"""Nodes that lose power or their network."""

import pytest

from tests import saboteurs
from tests.harness import wait_for
from tests.slurm.login import keepstep

pytestmark = pytest.mark.slurm
SAVING = "checkpoint.local.every=8", "checkpoint.shared.every=never", "checkpoint.peer.every=never"
IN_MEMORY = "checkpoint.local.every=never", "checkpoint.shared.every=never", "checkpoint.peer.every=1"


def at_step_10(run, *overrides):
    job_id = run.submit(*SAVING, *overrides, until=8)
    run.saved("local", 8)
    run.advance(10)
    return job_id


@pytest.mark.parametrize("who", ["batch host", "leader"])
def test_a_spare_takes_over_from_another_nodes_disk_or_memory(cluster, new_job, undisturbed, who):
    run = new_job("launcher.spares=1")
    if who == "leader":  # the others come late, so that the leader trains
        run.plant(saboteurs.first_agent("node2"))
        run.plant(saboteurs.AWAIT_COPIES)
        job_id, expected = run.submit(*IN_MEMORY, until=10), (10, "peer")
        run.reach(10)
    else:
        job_id, expected = at_step_10(run), (8, "local")
    victim = run.leader() if who == "leader" else cluster.job(job_id)["BatchHost"]
    before = [worker["node"] for worker in run.status()["workers"]]
    cluster("kill-node", victim)
    run.wait(run.resumes)
    status = run.status()
    assert [w["node"] for w in status["workers"]] == ["node4" if node == victim else node for node in before]
    assert (status["job_id"], status["excluded_nodes"]) == (job_id, [victim])
    run.finish().assert_same_bits(undisturbed())
    (resume,) = run.events("resume")
    assert (resume["step"], resume["tier"], resume["replica_ranks"]) == (*expected, [before.index(victim)])


@pytest.mark.slow
def test_with_no_spare_it_goes_on_with_fewer_nodes_until_another_joins(cluster, new_job, undisturbed):
    run = new_job("launcher.min_nodes=2", "parallel=fsdp", "train.micro_batch=4")
    job_id = at_step_10(run)
    cluster("kill-node", "node2")
    run.wait(lambda: run.events("spare_joined"))
    run.wait_for_resumes(2)
    status = run.status()
    assert [worker["node"] for worker in status["workers"]] == ["node1", "node3", "node4"]
    assert status["job_id"] == job_id == run.environment(2)["SLURM_JOB_ID"]

    cluster.slurm("scancel", run.events("spare_requested")[0]["id"])  # only that node leaves, and is asked for again
    run.wait(lambda: len(run.events("spare_requested")) == 2)
    run.finish().assert_close(undisturbed())
    assert [(event["step"], event["ranks"]) for event in run.events("resume")][:3] == [(8, 2), (11, 3), (12, 2)]
    assert run.status()["excluded_nodes"] == ["node2"] and len(run.job_ids()) == 1


def test_with_no_spare_a_new_job_runs_without_the_node_and_so_do_later_runs(cluster, new_job, undisturbed):
    run = new_job()
    job_id = at_step_10(run)
    cluster("kill-node", "node1")
    run.finish().assert_same_bits(undisturbed())
    successor = run.status()["job_id"]
    assert successor != job_id and cluster.job(successor)["ExcNodeList"] == "node1"
    assert run.events("resume")[0]["step"] == 8

    cluster("start-node", "node1")
    file = run.home / "exclusions.json"
    assert "Lost contact with node1" in keepstep("nodes", "list", "--file", file)
    keepstep("nodes", "exclude", "of-another-cluster", "--file", file)
    later = new_job().submit(f"launcher.exclusions={file}", "launcher.sbatch.hold=true")
    assert cluster.job(later)["ExcNodeList"] == "node1"


@pytest.mark.parametrize("dead", [["node1", "node2", "node3"], ["node1", "node2"]], ids=["all", "most"])
@pytest.mark.slow
def test_when_nodes_die_together_the_run_comes_back_and_blames_none(cluster, new_job, undisturbed, dead):
    run = new_job("checkpoint.shared.every=8")
    run.submit(until=8)
    run.saved("shared", 8)
    run.advance(10)
    for node in dead:
        cluster("cut", node)
    for node in dead:
        cluster("kill-node", node)
    wait_for(lambda: cluster.slurm("sinfo", "-h", "-N", "-pmain", "-o%t").count("down") == len(dead), pause=0.5)
    for node in dead:
        cluster("start-node", node)
    run.finish().assert_same_bits(undisturbed())
    assert run.resumes() == [(8, "shared")] and run.status()["excluded_nodes"] == []


@pytest.mark.parametrize("layout", ["nodes=3", "nodes=1"], ids=["one of four", "one of two"])
@pytest.mark.slow
def test_a_leader_that_is_cut_off_cannot_take_the_run(cluster, new_job, undisturbed, layout):
    run = new_job(f"launcher.{layout}", f"launcher.procs_per_node={3 // int(layout[-1])}", "launcher.spares=1")
    run.plant(saboteurs.first_agent("node1"))
    at_step_10(run)
    assert run.leader() == "node1"
    cluster("cut", "node1")
    run.wait(run.resumes)
    cluster("heal", "node1")
    wait_for(lambda: " agent " not in cluster("exec", "node1", "ps", "-ww", "-Cpython,python3", "-oargs=", check=False))
    run.finish().assert_same_bits(undisturbed())
    assert run.restarts() == [("lost", "node1")] and run.status()["excluded_nodes"] == ["node1"]


@pytest.mark.slow
def test_the_run_outlasts_an_outage_of_the_whole_network(cluster, new_job, undisturbed):
    """The nodes lose each other, and SLURM's answers. Its daemons stay in touch, as within its usual timeout."""
    run = new_job("launcher.nodes=1", "launcher.procs_per_node=3", "launcher.spares=2", "recovery.node_timeout=3s")
    mute = f"""
        from keepstep.launch.schedulers.slurm import controller
        def call(*command, call=controller.call):
            if not os.path.exists("{run.home}/out"):
                return call(*command)
            with open("{run.home}/asked", "a") as asked:
                asked.write("?")
        controller.call = call
    """
    run.plant(saboteurs.at_start("agent", mute))
    at_step_10(run)
    (run.home / "out").touch()
    for node in ("node1", "node2", "node3"):
        cluster("exec", "head", "ip", "link", "set", node, "type", "bridge_slave", "isolated", "on")
    try:
        run.wait(lambda: (run.home / "asked").exists() and len((run.home / "asked").read_text()) > 6)
    finally:
        for node in ("node1", "node2", "node3"):
            cluster("exec", "head", "ip", "link", "set", node, "type", "bridge_slave", "isolated", "off")
    (run.home / "out").unlink()
    run.finish().assert_same_bits(undisturbed())
    assert len(run.events("new_job")) == 1 and run.status()["excluded_nodes"] == []


def test_when_every_agent_is_killed_the_script_submits_the_next_job(cluster, new_job, undisturbed):
    run = new_job("launcher.nodes=1", "launcher.procs_per_node=3")
    at_step_10(run)
    run.kill_agent(0)
    run.finish().assert_same_bits(undisturbed())
    assert len(run.events("new_job")) == 1


@pytest.mark.slow
def test_a_node_that_reboots_before_slurm_misses_it_does_not_end_the_run(cluster, new_job, undisturbed):
    """srun then kills the agents on all nodes."""
    run = new_job("launcher.nodes=1", "launcher.procs_per_node=3", "launcher.spares=1", "checkpoint.shared.every=8")
    run.submit(until=10)
    run.saved("shared", 8)
    cluster.reboot("node2")
    run.wait(run.resumes)
    run.finish().assert_same_bits(undisturbed())
    assert len(run.job_ids()) == 2


def test_a_job_that_slurm_ends_for_a_failed_node_is_not_taken_for_cancelled(cluster, new_job, undisturbed):
    run = new_job("launcher.nodes=1", "launcher.procs_per_node=3", "launcher.spares=1")
    job_id = run.submit("launcher.sbatch.no-kill=false", "launcher.sbatch.no-requeue=true", until=10)
    cluster.admin("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    try:
        run.wait(run.resumes)
    finally:
        cluster("exec", "head", "scontrol", "update", "NodeName=node2", "State=RESUME", check=False)  # it may be back
    run.finish().assert_same_bits(undisturbed())
    assert cluster.job(job_id)["JobState"] == "NODE_FAIL"
