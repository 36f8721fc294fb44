"""Workers die, and the run ends with the same bits."""

import os
import random
import re
import shutil
import signal
import time

import psutil
import pytest

from keepstep.run import journal
from tests import saboteurs
from tests.harness import STEPS, gone, keepstep, wait_for

THREE = "launcher.procs_per_node=3"


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_workers_killed_at_any_moment_change_no_bit(new_run, undisturbed, parallel):
    run = new_run(THREE, f"parallel={parallel}", "checkpoint.memory.every=1", "checkpoint.shared.every=4")
    run.start(until=5)
    chance = random.Random(0)
    for restart, limit in enumerate((9, 13, 17, 21, 25), 1):
        victim = run.worker(restart % 3)["pid"]
        run.gate(limit)
        time.sleep(chance.uniform(0, 0.1))  # in a step or a save, or, after a restart, in the start-up or the load
        os.kill(victim, signal.SIGKILL)
        run.wait(lambda restart=restart: run.state()["restarts"] == restart)
        if restart % 2:
            run.advance(limit)
    run.finish()
    run.assert_same_bits(undisturbed(parallel))
    assert run.status()["restarts"] == 5
    assert "memory" in {tier for _, tier in run.resumes()}
    assert "was killed by SIGKILL" in run.events("restart")[0]["cause"]


@pytest.mark.slow
def test_the_fork_server_and_the_copier_may_die_too(new_run, undisturbed):
    run = new_run(THREE, "checkpoint.memory.every=1", "checkpoint.shared.every=5").start(until=7)
    for role, step in (("_copier", 14), ("_forkserver", 21)):
        next(p for p in run.family() if role in p.cmdline()).kill()
        run.advance(step)
    run.finish().assert_same_bits(undisturbed())


def test_after_everything_is_killed_the_same_command_continues(new_run, undisturbed):
    run = new_run(THREE, "checkpoint.shared.every=5", "checkpoint.local.every=never").start(until=5)
    run.saved("shared", 5)
    run.advance(8)
    run.kill_everything()
    assert run.status()["state"] == "failed"
    with run.folder.metrics.open("a") as metrics:
        metrics.write('{"step": 9, "attem')
    run.complete().assert_same_bits(undisturbed())
    assert run.resumes() == [(5, "shared")]
    assert [row["attempt"] for row in run.rows() if row["step"] == 7] == [1, 2]
    assert "is finished" in keepstep("run", *run.args)
    assert run.rows()[-1]["attempt"] == 2


@pytest.mark.slow
def test_each_way_to_stop_saves_first_and_leaves_nothing(new_run, undisturbed):
    run = new_run(THREE, "checkpoint.shared.every=never")
    ways = {
        5: lambda: os.killpg(run.process.pid, signal.SIGINT),
        12: lambda: keepstep("stop", run.path),
        19: lambda: run.process.terminate(),
    }
    for step, stop in ways.items():
        run.start(until=step)
        assert "already running" in keepstep("run", *run.args, code=2)
        family = run.family()
        named = [m.path for p in family for m in p.memory_maps() if m.path.startswith(("/dev/shm", "/SYSV"))]
        stop()
        run.end()
        assert all(map(gone, family)) and not named
        assert not list(run.scratch.glob("*/*/*"))
        status = run.status()
        assert (status["state"], status["step"], max(run.checkpoints())) == ("stopped", step + 1, step + 1)
    run.gate()
    keepstep("resume", run.path)
    run.assert_same_bits(undisturbed())
    assert len(run.rows()) == STEPS  # no step was taken twice


def test_a_killed_launcher_takes_its_processes_with_it(new_run):
    run = new_run().start(until=2)
    family = run.family()
    assert len(family) == 5  # launcher, agent, copier, fork server, worker
    heavy = [p for p in family if any("libtorch" in m.path for m in p.memory_maps())]
    assert all("_forkserver" in p.cmdline() for p in heavy)
    run.process.kill()
    wait_for(lambda: all(map(gone, family)))


def test_an_exception_ends_the_run_with_its_first_traceback(new_run):
    run = new_run(THREE)
    when = "(step, rank) == (4, 2) and (RUN / 'code/keepstep/bug.py').exists()"
    run.plant(saboteurs.at_a_step(when, "raise ZeroDivisionError('planted')"))
    (run.folder.code / "keepstep/bug.py").touch()  # which --update-code removes
    status = run.complete(code=1).status()
    assert (status["state"], status["restarts"]) == ("failed", 1)
    assert "Rank 2" in status["cause"]
    assert "in planted_fault" in status["traceback"]
    assert "ZeroDivisionError: planted" in (run.home / "output").read_text()
    assert "ZeroDivisionError: planted" in keepstep("logs", run.path, "--rank", 2)
    decisions = re.findall(
        r"INFO node0 attempt (\d) \w+: Decided on (\w+)", keepstep("logs", run.path, "--node", "node0")
    )
    assert decisions == [("1", "restart"), ("2", "give_up")]

    assert "code_updated" not in run.folder.events.read_text()
    keepstep("resume", run.path, "--update-code")
    assert run.status()["state"] == "finished"
    assert run.events("code_updated")


def test_a_lost_node_comes_back_from_its_replica_without_shared_storage(new_run, undisturbed):
    run = new_run("launcher.nodes=3", "checkpoint.local.every=6", "checkpoint.shared.every=never").start(until=6)
    run.saved("local", 6)
    run.advance(9)
    run.kill_everything()
    shutil.rmtree(next(run.scratch.glob("*/node1")))
    assert not run.checkpoints()
    run.start(until=12)
    (resume,) = run.events("resume")
    assert (resume["step"], resume["tier"], resume["replica_ranks"]) == (6, "local", [1])

    run.saved("local", 12)
    psutil.Process(run.worker(2)["pid"]).parent().parent().kill()  # its agent
    run.wait(lambda: len(run.resumes()) == 2)
    run.finish().assert_same_bits(undisturbed())
    assert run.resumes()[1] == (12, "local")


@pytest.mark.slow
def test_a_stall_of_storage_in_the_election_and_a_slow_moment_cost_no_node(new_run):
    run = new_run("launcher.spares=2", "recovery.node_timeout=5s", "train.steps=2")
    stall = """
        def create(path, *args, create=files.create):
            if (won := create(path, *args)) and path.suffix == ".leader" and first_time("stall"):
                time.sleep(7)
            return won
        files.create = create
    """
    run.plant(saboteurs.at_start("agent", stall))
    run.plant('faults.at("check")(lambda result: first_time("slow") and result.update(flops=1))\n')
    run.complete()
    assert run.events("job_started")[0]["text"] == "Job 1 has started on node0, node1, node2."
    assert (run.home / "struck-slow").exists() and (run.home / "struck-stall").exists()
    assert not run.restarts() and not run.events("warning")
    assert {row["node"] for row in journal.tail(run.folder.nodes)} == {"node0", "node1", "node2"}


@pytest.mark.slow
def test_an_agent_that_is_outvoted_before_it_has_joined_its_own_leader_exits(new_run):
    run = new_run("launcher.spares=2", "recovery.node_timeout=5s")
    late = f"""
        import threading
        from keepstep.protocol.channel import Channel
        def connect(*args, connect=Channel.connect):
            is_joining = threading.current_thread() is threading.main_thread()  # and not mending a connection
            while is_joining and os.path.exists("{run.home}/late-" + sys.argv[-3]):
                time.sleep(0.05)
            return connect(*args)
        Channel.connect = connect
    """
    run.plant(saboteurs.at_start("agent", late))
    run.start(until=2)
    leader, agents = run.leader(), {p.cmdline()[-3]: p for p in psutil.Process(run.process.pid).children()}
    slow, other = sorted(agents.keys() - {leader})
    (run.home / f"late-{slow}").touch()
    for node in (other, leader):
        agents[node].suspend()
    for node in (other, leader):
        agents[node].kill()
    run.wait(lambda: (seat := next(run.folder.jobs.glob("*.2.leader"), None)) and seat.read_text() == "{}")
    (run.home / f"late-{slow}").unlink()
    run.wait(lambda: gone(agents[slow]), 60)
    assert run.finish().status()["state"] == "finished"


@pytest.mark.slow
def test_a_warning_to_one_rank_in_any_phase_moves_the_run_once(new_run, undisturbed):
    """It takes six sets of agents, on a budget of one restart: progress renews it."""
    run = new_run(THREE, "recovery.max_restarts=1", "checkpoint.memory.every=1", "checkpoint.shared.every=never")
    warn = f"os.kill(os.getpid(), {signal.SIGUSR2:d}), os.kill(os.getpid(), {signal.SIGUSR2:d})"
    run.plant(saboteurs.at_a_step("rank == 1 and step in (1, 5, 25)", warn))
    run.plant(saboteurs.at_a_step("rank == 1 and step == 15", warn, "step_end"))
    in_evaluation = f"""
        from keepstep.trainer.parallel.native import NativeEngine
        def evaluate(engine, batch, evaluate=NativeEngine.evaluate):
            if engine._world.rank == 1 and engine._optimizer.updates == 10:
                {warn}
            return evaluate(engine, batch)
        NativeEngine.evaluate = evaluate
    """
    run.plant(saboteurs.at_start("_forkserver", in_evaluation))
    run.complete().assert_same_bits(undisturbed())
    assert [event["step"] for event in run.events("checkpoint")] == [1, 5, 11, 16, 25, STEPS]
    assert len(run.rows()) == STEPS and len(run.events("new_job")) == 5
