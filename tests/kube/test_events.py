"""Each event of docs/guides/kubernetes.md, on a real control plane."""

import json
import signal

import pytest

from keepstep.launch.monitoring import format
from keepstep.launch.schedulers.kubernetes.own_job import OwnJob
from tests import saboteurs
from tests.harness import keepstep
from tests.servers import BIN

pytestmark = pytest.mark.kubernetes


def evict(run, node):
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": (pod := run.pod_on(node))}}
    path = f"/api/v1/namespaces/{run.namespace}/pods/{pod}/eviction"
    run.cluster.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(body))


def test_a_spare_takes_over_from_a_dead_or_evicted_pod_and_the_replacement_joins(new_job, cluster, undisturbed):
    cordon = f"{BIN}/kubectl cordon $KEEPSTEP_NODE"
    hook = new_job().home / "cordon.sh"
    hook.write_text(f'[ "$KEEPSTEP_EVENT" != node_excluded ] || KUBECONFIG={cluster.env["KUBECONFIG"]} {cordon}')
    run = new_job("launcher.spares=1", "checkpoint.memory.every=1", f"recovery.on_event=[sh,{hook}]").submit(until=4)
    run.signal(1, signal.SIGKILL)
    run.await_event("resume")
    run.advance(8)

    cluster.black_out(dead := run.leader())
    joined = run.await_event("spare_joined")["node"]
    run.advance(12)
    assert dead not in [joined, *run.nodes()]
    run.wait(lambda: cluster.kubectl("get", "node", dead, "-ojsonpath={.spec.unschedulable}") == "true")

    resumes = len(run.resumes())
    evict(run, evicted := run.nodes()[0])
    assert run.await_event("resume", resumes + 1)["steps_lost"] == 0
    assert run.restarts()[-1] == ("unfit", evicted)
    run.wait(lambda: joined in run.nodes())

    run.finish().assert_same_bits(undisturbed())
    assert run.status()["excluded_nodes"] == [dead]
    assert not run.events("warning")
    assert f"{dead}  for" in keepstep("nodes", "list", "--run", run.path)
    assert "Finished at step 30" in keepstep("logs", run.path)

    again = keepstep("resume", run.path, "train.steps=40", "launcher.dry_run=true")
    assert f"values:\n                - {dead}" in again


@pytest.mark.slow
def test_without_a_spare_the_run_waits_for_a_pod_that_is_not_on_a_blamed_node(new_job, cluster, undisturbed):
    run = new_job().submit(until=6)
    free = sorted({f"node{number}" for number in range(1, 6)} - set(run.nodes()))
    cluster.kubectl("cordon", free[1])
    keepstep("nodes", "exclude", free[0], "--run", run.path)  # after the launch, so that the affinity lacks it

    cluster.power_off(dead := run.nodes()[2])
    run.await_event("new_job")
    run.wait(lambda: f"{free[0]} is out of this run" in cluster.logs())
    about = run.wait(lambda: "nodes are available" in ((about := run.status())["cause"] or "") and about)
    assert about["waiting_since"] >= run.rows()[0]["time"] and "waiting     since" in format.summary(about)
    assert about["state"] == "queued"
    cluster.kubectl("uncordon", free[1])
    run.advance(12)
    run.wait(lambda: free[1] in run.nodes())
    assert not {dead, free[0]} & set(run.nodes())
    assert not (run.path / f"logs/agent-{free[0]}.log").exists()

    run.suspend(True)
    run.await_event("new_job", 2)
    run.saved("shared", saved := run.rows()[-1]["step"])
    assert "suspended" in run.status()["cause"]
    resumes = len(run.resumes())  # the power loss may have come before any snapshot
    run.suspend(False)
    run.advance(20)
    assert run.await_event("resume", resumes + 1)["step"] == saved

    run.kubectl("delete", "job", run.name)
    run.wait(lambda: run.state()["state"] == "stopped")
    about = run.status()
    assert (about["state"], about["checkpoints"]["shared"]) == ("stopped", about["step"])
    keepstep("resume", run.path)
    run.finish().assert_same_bits(undisturbed())
    assert run.status()["excluded_nodes"] == sorted([dead, free[0]])


@pytest.mark.slow
def test_with_min_nodes_the_run_goes_on_and_grows_back_and_a_stop_completes_the_job(new_job, cluster):
    run = new_job("launcher.nodes=2", "launcher.min_nodes=1").submit(until=4)
    free = sorted({f"node{number}" for number in range(1, 6)} - set(run.nodes()))
    cluster.kubectl("cordon", *free)
    cluster.power_off(run.nodes()[1])
    run.await_event("restart")
    run.advance(8)
    run.wait(lambda: len(run.nodes()) == 1)
    cluster.kubectl("uncordon", *free)
    run.await_event("grown")
    run.advance(12)
    run.wait(lambda: len(run.nodes()) == 2)

    evict(run, run.nodes()[1])
    run.wait(lambda: run.job()["status"].get("failed") == 1)
    OwnJob(run.namespace, run.name).forgive_failures()
    assert run.job()["spec"]["backoffLimit"] == 1 + 3 * 2
    assert "`keepstep stop` was called" in keepstep("stop", run.path)
    run.finish("stopped")


def test_a_bug_fails_the_job(new_job):
    run = new_job("launcher.nodes=1")
    run.plant(saboteurs.at_a_step("step == 3", "raise ValueError('a bug')"))
    run.submit().finish("failed", "Failed")
    assert "ValueError: a bug" in run.status()["cause"]
    assert len(run.events("job_started")) == 1


@pytest.mark.slow
def test_without_the_role_the_run_recovers_and_says_what_it_cannot_do(new_job, undisturbed):
    run = new_job(namespace="bare").submit(until=6)
    assert "has no service account `keepstep`" in run.printed
    assert "The pods cannot use their Role" in run.await_event("warning")["text"]
    evict(run, run.leader())
    assert run.await_event("resume")["steps_lost"] == 0
    run.finish().assert_same_bits(undisturbed())
    assert run.status()["excluded_nodes"] == []


@pytest.mark.slow
def test_the_run_goes_on_after_all_its_nodes_have_lost_power_and_stops_while_it_waits(new_job, cluster):
    run = new_job("launcher.nodes=2", "checkpoint.shared.every=4").submit(until=4)
    run.saved("shared", 4)
    nodes = run.nodes()
    for action in ("freeze-node", "kill-node", "start-node"):
        for node in nodes:
            cluster(action, node)
    assert run.await_event("resume")["step"] == 4
    run.advance(8)
    assert run.status()["excluded_nodes"] == []

    cluster.kubectl("cordon", *(f"node{number}" for number in range(1, 6)))
    evict(run, run.nodes()[0])
    run.await_event("new_job")
    run.wait(lambda: list(run.folder.jobs.glob("*.3.1.leader")))  # the other pod waits at the next rendezvous
    assert "Stopped" in keepstep("stop", run.path)
    assert (run.status()["state"], run.status()["checkpoints"]["shared"]) == ("stopped", 9)
    run.wait(lambda: "Running" not in run.kubectl("get", "pods"))


@pytest.mark.slow
def test_without_the_role_a_spare_takes_over_and_a_bug_still_fails_the_job(new_job, cluster):
    run = new_job("launcher.nodes=1", "launcher.spares=1", namespace="bare")
    run.plant(saboteurs.at_a_step("step == 9", "raise ValueError('a bug')"))
    run.submit(until=4)
    cluster.power_off(dead := run.nodes()[0])
    run.advance(6)
    assert run.nodes() != [dead]
    cluster("start-node", dead)
    run.finish("failed", "Failed")
    assert len(run.events("job_started")) == 1


def test_a_pod_that_is_pinned_to_an_excluded_node_idles_or_fails_the_job(new_job):
    """The pods are gated, and then each is given a node, as Kueue's topology-aware scheduling does it."""
    run = new_job("launcher.nodes=2", "launcher.spares=1", "launcher.pod.schedulingGates=[{name: example.com/gate}]")
    run.submit(until=0)

    def pods():
        return json.loads(run.kubectl("get", "pods", "-l", f"keepstep/job={run.name}", "-ojson"))["items"]

    keepstep("nodes", "exclude", "node3", "--run", run.path)
    for number, pod in enumerate(run.wait(lambda: len(gated := pods()) == 3 and gated), 1):
        placed = {"spec": {"schedulingGates": None, "nodeSelector": {"kubernetes.io/hostname": f"node{number}"}}}
        run.kubectl("patch", "pod", pod["metadata"]["name"], "--type=merge", "-p", json.dumps(placed))
    run.advance(6)
    assert [pod["status"]["phase"] for pod in pods()] == ["Running"] * 3

    keepstep("nodes", "exclude", "node2", "--run", run.path)
    run.gate(20)
    run.await_job("Failed")
    assert "pinned to their nodes" in run.status()["cause"]
