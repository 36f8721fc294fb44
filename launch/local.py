"""`launcher=local`: the same agents as on a cluster, as children of this process."""

import signal
import subprocess
import time
from contextlib import suppress

from launch import jobs, journal, processes, status
from launch.display import Display
from trainer import files
from trainer.config import Config
from trainer.folder import RunFolder
from trainer.wire import background

_LINGER_SECONDS = 3  # for the others to end by themselves, once one agent has been killed
interrupted = 0


def run(folder: RunFolder, config: Config, job: jobs.Job) -> int:
    agents: list[subprocess.Popen[bytes]] = []

    def interrupt(number: int, _: object) -> None:
        global interrupted
        interrupted += number == signal.SIGINT or not interrupted
        for agent in agents:
            agent.send_signal(number if interrupted < 2 else signal.SIGKILL)

    for number in processes.STOP_SIGNALS:
        signal.signal(number, interrupt)
    with Display(folder, config) as display:
        best_step, fruitless = -1, 0
        while fruitless <= config.recovery.max_restarts and not interrupted:
            agents[:] = [_spawn(folder, job, f"{best_step + 1}-{fruitless}", i) for i in range(config.launcher.nodes)]
            lost = _wait(agents, display)
            if not lost or interrupted:
                break
            # A killed agent is a lost node. All start again, and find their way back from the local tier.
            state = files.read_json(folder.state)
            step = state.get("best_step", 0)
            best_step, fruitless = max(step, best_step), 0 if step > best_step else fruitless + 1
            text = f"{lost}. Restarting the agents."
            with suppress(OSError):
                journal.append(folder.events, journal.event("restart", text, cause=lost))
                status.amend(folder, state="recovering", restarts=state.get("restarts", 0) + 1)
            display.say(text)
        if interrupted and status.describe(folder)["state"] not in jobs.ENDED:
            status.amend(folder, job=job.number, state="stopped", cause="Interrupted before it could save.")
    return display.summarize()


def _spawn(folder: RunFolder, job: jobs.Job, round_: str, index: int) -> "subprocess.Popen[bytes]":
    args = ("--job", str(job.number), "--job-id", round_, "--name", f"node{index}", "--index", str(index))
    return processes.spawn(
        folder, "agent", str(folder.path), *args, env={}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def _wait(agents: "list[subprocess.Popen[bytes]]", display: Display) -> str | None:
    """Returns which agent was killed, if one was."""
    relays = [background(display.relay, agent.stdout) for agent in agents]
    lost, deadline = None, None
    while any(agent.poll() is None for agent in agents):
        time.sleep(0.05)
        display.refresh()
        if deadline is None and any(agent.poll() for agent in agents):
            deadline = time.monotonic() + _LINGER_SECONDS
        if deadline and time.monotonic() > deadline:
            break
    for index, agent in enumerate(agents):
        if (agent.poll() or 0) < 0:
            lost = lost or f"The agent of node{index} {processes.describe_exit(agent.returncode)}"
        agent.kill()
        agent.wait()
    for relay in relays:
        relay.join(5)  # a pipe closes when the last process under that agent is gone
    return lost
