"""What a failure costs. `python -m benchmarks.recovery [killed] [spare] [quiet]`"""

import itertools
import os
import signal
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.runs import PRECISION, SHAPE, Run, main, peer, report, running

KILLS = 4
TWO_NODES = "launcher.nodes=2", "launcher.procs_per_node=1"

_SLOW_STORAGE = 'faults.at("copy")(lambda tier, part: time.sleep(40))'


def time_lost(run: Run, kills: int = KILLS) -> float:
    """The mean over kills that are spread evenly over a step: when the next step ends, less when it would have."""
    rows, losses = run.rows(6), []
    pace = statistics.median(b["time"] - a["time"] for a, b in itertools.pairwise(rows[1:]))
    for kill in range(kills):
        last = run.rows(len(rows) + 2)[-1]
        time.sleep(max(0, last["time"] + pace * (kill + 0.5) / kills - time.time()))
        os.kill(run.victim(), signal.SIGKILL)
        while (rows := run.rows(0))[-1]["attempt"] == last["attempt"] or rows[-1]["step"] <= last["step"]:
            run.pause(0.05)
        losses.append(rows[-1]["time"] - last["time"] - pace * (rows[-1]["step"] - last["step"]))
    return statistics.mean(losses)


def killed() -> bool:
    with running(*SHAPE, f"precision={PRECISION}") as run:
        ours = time_lost(run)
    with peer("peer.py", f"--precision={PRECISION}", "--save-every=1") as run:
        theirs = time_lost(run)
    return report(
        f"time lost to a killed worker / Hugging Face Trainer's ({ours:.1f} s, {theirs:.1f} s)",
        ours / theirs,
        round(1 / 6, 3),
    )


def spare() -> bool:
    """A training node falls silent: the leader's if that is one, since it is the dearer case."""
    with running(*SHAPE, f"precision={PRECISION}", *TWO_NODES, "launcher.spares=1", "checkpoint.local.every=2") as run:
        pace = statistics.median(row["seconds"] for row in run.rows(7)[1:])
        agents = [psutil.Process(worker["pid"]).parent().parent() for worker in run.state()["workers"]]
        agent = max(agents, key=psutil.Process.num_threads)
        for process in (agent, *agent.children(recursive=True)):
            process.suspend()
        began = time.time()
        while (back := run.rows(0)[-1])["attempt"] == 1:
            run.pause(0.05)
    seconds, timeout = back["time"] - began, 10.02
    what = f"steps' time past the node timeout until a spare's first step ends ({seconds:.1f} s, {pace:.1f} s a step)"
    return report(what, (seconds - timeout) / pace, 5)


def quiet() -> bool:
    busy = "train.compile=true", "eval.every=20", "eval.max_samples=64", "checkpoint.shared.every=5"
    with (
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog,
        running(*SHAPE, f"precision={PRECISION}", *TWO_NODES, *busy, planted=_SLOW_STORAGE) as run,
    ):
        try:
            run.pause(600)
        finally:
            hog.kill()
        alarms = [event for event in run.read("events.jsonl") if event["kind"] in ("restart", "node_slow", "stopping")]
        what = f"false alarms in 10 minutes ({len(run.rows(21))} steps) {[event['text'] for event in alarms] or ''}"
    return report(what, len(alarms), 0)


if __name__ == "__main__":
    main(killed, spare, quiet)
