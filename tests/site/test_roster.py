"""Changes of the roster, and faults of the network, that restart no worker."""

import pytest

from tests.harness import keepstep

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


def test_resets_and_spares_that_leave_restart_nobody(new_run, undisturbed):
    run = new_run(
        "launcher.procs_per_node=3", "launcher.spares=3", "checkpoint.local.every=2", "recovery.node_timeout=5s"
    )
    run.plant(RESETTING.format(file=str(run.home / "reset")))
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
