"""`launcher=local`: runs the same agents as on a cluster, as children of this process, and restarts them."""

import itertools
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import psutil

from keepstep.launch import processes
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import exclusions, jobs, state
from keepstep.launch.schedulers.base import Allocation, Console, NextJob, Scheduler
from keepstep.run import files, journal, storage
from keepstep.run.folder import RunFolder
from keepstep.utils import clock
from keepstep.utils.threads import background

T = TypeVar("T")
# How long agents must stay stopped before they are killed. Suspending or resuming a job signals its processes one by
# one, so a short stop is normal.
_FROZEN_SECONDS = 2
_USER_ERROR_EXIT_CODE = 2  # new agents would only repeat the error

interrupted = 0  # 1 after a stop signal: agents save and stop. 2 or more after a further Ctrl-C: they are killed.


class LocalScheduler(Scheduler):
    foreground = True

    def submit(self, run: RunFolder, config: LaunchConfig, job: jobs.Job, console: Console) -> None:
        """Runs sets of agents until the run ends, is interrupted, or makes no progress in too many sets in a row."""
        agents: dict[str, subprocess.Popen[bytes]] = {}

        def interrupt(number: int, _: object) -> None:
            global interrupted
            if number not in processes.WARNING_SIGNALS and (number == signal.SIGINT or not interrupted):
                interrupted += 1
            for agent in list(agents.values()):
                agent.send_signal(number if interrupted < 2 else signal.SIGKILL)

        for number in processes.STOP_SIGNALS:
            signal.signal(number, interrupt)
        best_step, without_progress = -1, 0
        for round_ in itertools.count():
            excluded = exclusions.of_run(run, config)
            names = (name for name in map("node{}".format, itertools.count()) if name not in excluded)
            agents.clear()
            for index, name in enumerate(itertools.islice(names, config.launcher.all_nodes)):
                agents[name] = _spawn(run, job, round_, name, index)
            death = _wait(agents, console)
            last = _retry_storage(run, console, "reading state.json", partial(files.read_json, run.state))
            recorded = last["state"] if last.get("job") == job.number else None
            if recorded in jobs.ENDED or interrupted or not (death or recorded == "queued"):
                break
            step = last.get("best_step", 0)
            without_progress = 0 if step > best_step else without_progress + 1
            best_step = max(step, best_step)
            if without_progress > config.recovery.max_restarts:
                break
            if recorded != "queued":
                console.say(text := f"{death}. Starting a new set of agents.")
                event = journal.event("new_job", text, cause=death)
                _retry_storage(run, console, "writing an event", partial(journal.append, run.events, event))
            _amend(run, console, job=job.number, state="recovering", workers=[])
        if interrupted and recorded not in jobs.ENDED:
            _amend(run, console, job=job.number, state="stopped", cause="Interrupted before it could save.")


class LocalAllocation(Allocation):
    kind = "local"

    def arrange_next_job(self, run: RunFolder, config: LaunchConfig, job: int, avoid: Sequence[str]) -> NextJob:
        return NextJob("Starting a new set of agents.")  # `submit` starts them when it sees that the run is queued


def _amend(run: RunFolder, console: Console, **fields: object) -> None:
    _retry_storage(run, console, "writing state.json", partial(state.amend, run, **fields))


def _retry_storage(run: RunFolder, console: Console, what: str, operation: Callable[[], T]) -> T:
    """Retries `operation` until the storage works, or until a second Ctrl-C."""
    told = False
    while True:
        try:
            return storage.retry_briefly(partial(run.while_mounted, operation))
        except OSError as error:
            if interrupted > 1:
                raise
            if not told:
                console.say(f"Waiting for storage: {what}: {storage.reason(error)}.")
            told = True
        time.sleep(0.5)


def _spawn(run: RunFolder, job: jobs.Job, round_: int, name: str, index: int) -> "subprocess.Popen[bytes]":
    args = ("--job", str(job.number), "--job-id", str(round_), "--name", name, "--index", str(index))
    return processes.spawn(run, "agent", str(run.path), *args, env={}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def _wait(agents: "dict[str, subprocess.Popen[bytes]]", console: Console) -> str | None:
    """Waits until all agents have exited. If some have exited and the rest stay stopped (SIGSTOP), it kills those.

    Returns how one of the agents died, if new agents could recover from that.
    """
    relays = [background(console.relay, agent.stdout) for agent in agents.values()]
    last_running = clock.now()
    while live := [agent for agent in agents.values() if agent.poll() is None]:
        if len(live) == len(agents) or any(psutil.Process(a.pid).status() != psutil.STATUS_STOPPED for a in live):
            last_running = clock.now()
        elif clock.since(last_running) > _FROZEN_SECONDS:
            break
        time.sleep(0.05)
    for agent in agents.values():
        agent.kill()
        agent.wait()
    for relay in relays:
        relay.join(5)  # a pipe closes when the last process under that agent is gone
    codes = {name: agent.returncode for name, agent in agents.items()}
    failed = [name for name in sorted(codes, key=codes.__getitem__) if codes[name] not in (0, _USER_ERROR_EXIT_CODE)]
    return f"The agent of {failed[0]} {processes.describe_exit(codes[failed[0]])}" if failed else None
