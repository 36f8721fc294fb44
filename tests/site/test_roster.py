"""Changes of the roster, and faults of the network, that restart no worker."""

import subprocess
import sys

import pytest

from tests import saboteurs
from tests.harness import STEPS, keepstep

pytestmark = pytest.mark.site

# Each agent resets its connection to the leader when that file appears.
RESETTING = """
@faults.at("process_start")
def reset_when_asked(role):
    import ctypes, gc, threading

    def watch():
        while not Path({file!r}).exists():
            time.sleep(0.05)
        (agent,) = (each for each in gc.get_objects() if type(each).__name__ == "Agent")
        fd = agent._leader._connection.channel.socket.fileno()
        assert ctypes.CDLL(None).connect(fd, bytes(16), 16) == 0

    if role == "agent":
        threading.Thread(target=watch, daemon=True).start()
"""

# A node fails its matrix product once there is a file with its name.
WRONG_PRODUCT = """
@faults.at("check")
def spoil(result):
    agent = Path(f"/proc/{os.getppid()}/stat").read_text().split()[3]
    arguments = Path(f"/proc/{agent}/cmdline").read_text().split(chr(0))
    if (RUN.parent / f"wrong-{arguments[arguments.index('--name') + 1]}").exists():
        result["right"] = False
"""


def test_resets_and_spares_that_leave_restart_nobody(new_run, undisturbed):
    run = new_run(
        "launcher.procs_per_node=3", "launcher.spares=3", "checkpoint.local.every=2", "recovery.node_timeout=5s"
    )
    run.plant(RESETTING.format(file=str(run.home / "reset")))
    run.plant(saboteurs.AWAIT_COPIES)  # or a copy that is under way would make the local tier skip step 20
    run.start(until=5)
    (run.home / "reset").touch()
    run.wait(lambda: run.output.count("A connection was made again") == 8)
    run.advance(10)

    idle = [name for name in sorted(run.agents()) if name not in (run.leader(), run.worker(0)["node"])]
    run.agents()[idle[0]].kill()
    run.wait(lambda: run.events("spare_lost"))
    run.advance(15)
    keepstep("nodes", "exclude", idle[1], "--run", run.path)
    run.wait(lambda: len(run.events("spare_lost")) == 2)
    run.advance(20)
    run.saved("local", 20)
    assert not run.restarts() and {row["attempt"] for row in run.rows()} == {1}
    assert [event["nodes"] for event in run.events("spare_lost")] == [idle[:1], idle[1:2]]

    run.signal(1, 9)
    run.finish().assert_same_bits(undisturbed())
    assert run.rows()[-1]["attempt"] == 4 and run.status()["restarts"] == 1
    assert run.status()["excluded_nodes"] == idle[:2]


@pytest.fixture
def join():
    """Starts an agent that joins a local run."""
    guests = []

    def start(run, name):
        command = sys.executable, "-P", "-m", "keepstep", "agent", run.path, "--join", "--name", name
        guests.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return guests[-1]

    yield start
    for guest in guests:
        guest.kill()
        guest.communicate()


def test_leaders_that_hold_no_ranks_are_lost_or_retired_and_no_worker_or_row_with_them(new_run, undisturbed):
    run = new_run("launcher.procs_per_node=3", "launcher.spares=3", "recovery.node_timeout=4s")
    run.plant(saboteurs.leading_in_turn("node1", "node2", "node3"))
    run.start("checkpoint.shared.every=4", "checkpoint.local.every=4", until=5)
    pids = [run.worker(rank)["pid"] for rank in range(3)]
    run.saved("shared", 4)
    run.saved("local", 4)
    run.advance(7)
    frozen = run.agents()["node1"]
    frozen.suspend()
    run.advance(10)  # with a save that is due while there is no leader
    run.saved("shared", 8)
    run.saved("local", 8)
    keepstep("checkpoints", run.path, "--verify")
    keepstep("nodes", "exclude", "node2", "--run", run.path)
    run.wait(lambda: run.leader() == "node3")
    for step in (12, 16):
        run.advance(step)
        run.saved("shared", step)
    assert [run.worker(rank)["pid"] for rank in range(3)] == pids
    frozen.kill()
    run.finish().assert_same_bits(undisturbed())
    assert [(row["attempt"], row["step"]) for row in run.rows()] == [(1, step + 1) for step in range(STEPS)]
    assert not run.restarts() and [event["nodes"] for event in run.events("spare_lost")] == [["node1"], ["node2"]]


def test_a_run_that_has_shrunk_grows_back_with_nodes_that_join_and_pass_their_checks(new_run, undisturbed, join):
    run = new_run("launcher.nodes=3", "launcher.min_nodes=2", "checkpoint.memory.every=1", "checkpoint.peer.every=1")
    run.plant(saboteurs.constant("keepstep.launch.leader.health.spare_checks", "_REPEAT_SECONDS", 2))
    run.plant(WRONG_PRODUCT)
    run.plant(saboteurs.AWAIT_COPIES)
    run.start("checkpoint.local.every=never", "checkpoint.shared.every=never", until=5)
    run.agents()[max({"node0", "node1", "node2"} - {run.leader()})].kill()
    run.advance(10)
    assert "has a node called" in keepstep("agent", run.path, "--join", "--name", run.leader(), code=2)

    (run.home / "wrong-faulty").touch()
    faulty, good = join(run, "faulty"), join(run, "good")
    run.wait(lambda: run.events("grown"))
    assert "cannot join: matrix product: a wrong answer" in faulty.communicate(timeout=120)[0]
    assert faulty.returncode == 1 and "faulty" in run.status()["excluded_nodes"]
    run.advance(15)

    ageing = join(run, "ageing")
    run.wait(lambda: len(run.events("spare_joined")) == 2)
    (run.home / "wrong-ageing").touch()
    run.wait(lambda: run.events("spare_lost"))
    assert ageing.wait(60) == 0 and "a wrong answer" in run.events("spare_lost")[0]["cause"]

    good.terminate()  # only that node leaves
    run.wait(lambda: len(run.resumes()) == 3)
    run.finish().assert_close(undisturbed())
    assert [event["ranks"] for event in run.events("resume")] == [2, 3, 2] and run.resumes()[0][1] == "peer"
    assert [event["steps_lost"] for event in run.events("resume")[1:]] == [0, 0]
    assert good.wait(60) == 0 and "good" not in run.status()["excluded_nodes"]
    assert "no job to join" in keepstep("agent", run.path, "--join", "--name", "late", code=2)
