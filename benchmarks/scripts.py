"""What a user's own script gets. `python -m benchmarks.scripts [overhead] [torchft]`"""

import itertools
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.runs import PRECISION, Run, in_workers, main, report, running

RANKS = "launcher.procs_per_node=2", "train.device=cpu"
TORCHFT = f"{sys.prefix}/torchft"  # from `make .venv/torchft`
LOOP_STEPS, KILL_STEP = 20, 8
LOOP_FLAGS = f"--precision={PRECISION}", f"--steps={LOOP_STEPS}"


def attached(*flags: str, planted: str = "") -> AbstractContextManager[Run]:
    return running(*RANKS, planted=planted, script=("peer.py", f"--precision={PRECISION}", *flags))


_TIME_END_STEP = """
from keepstep.attached.session import AttachedSession
end_step = AttachedSession.end_step
def timed(self, **metrics):
    began = time.perf_counter()
    end_step(self, **metrics)
    with open(self._link.session.worker.run.path / "end_step.jsonl", "a") as file:
        print(f'{{"step": {self.step}, "seconds": {time.perf_counter() - began}}}', file=file)
AttachedSession.end_step = timed
"""


def overhead() -> bool:
    """Counts what keepstep takes in one run, which the machine's drift cannot blur. Both cores are busy training."""

    def background_seconds() -> float:
        workers = {worker["pid"] for worker in run.state()["workers"]}
        launcher = psutil.Process(run.process.pid)
        others = [process for process in (launcher, *launcher.children(recursive=True)) if process.pid not in workers]
        return sum(sum(process.cpu_times()[:2]) for process in others)

    with attached(planted=in_workers(_TIME_END_STEP)) as run:
        first, before = run.rows(10)[-1], background_seconds()
        last, after = run.rows(60)[-1], background_seconds()
        calls = [row["seconds"] for row in run.read("end_step.jsonl") if first["step"] <= row["step"] < last["step"]]
    core_seconds = 2 * (last["time"] - first["time"])
    blocked, background = sum(calls) / core_seconds, (after - before) / core_seconds
    what = f"share of the time in end_step ({blocked:.1%}) and in keepstep's other processes ({background:.1%})"
    return report(what, blocked + background, 0.02)


@contextmanager
def _loop_with_keepstep() -> Iterator[Run]:
    with running(*RANKS, script=("loop.py", "keepstep", *LOOP_FLAGS)) as run:
        yield Run(run.path.parent, run.process)


@contextmanager
def _loop_with_torchft(least_replicas: int) -> Iterator[Run]:
    """A lighthouse, and two replicas that each have a torchrun of their own, as in torchft's README."""
    with ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(open(f"{out}/log", "w"))

        def start(*command: object, **variables: str) -> "subprocess.Popen[bytes]":
            env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": TORCHFT} | variables
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), env=env, stdout=log, stderr=log))
            stack.callback(process.terminate)
            return process

        address = f"127.0.0.1:{_free_port()}"
        lighthouse = sys.executable, f"{TORCHFT}/bin/torchft_lighthouse"
        start(*lighthouse, "--bind", address, "--min_replicas", least_replicas, "--join_timeout_ms", 10_000)
        for replica in range(2):
            torchrun = sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--max-restarts=5"
            loop = Path(__file__).with_name("loop.py"), out, "torchft", *LOOP_FLAGS
            variables = {"REPLICA": str(replica), "TORCHFT_LIGHTHOUSE": f"http://{address}"}
            process = start(*torchrun, f"--master-port={_free_port()}", *loop, **variables)
        try:
            yield Run(Path(out), process)
        except AssertionError:
            print(Path(out, "log").read_text()[-3000:], file=sys.stderr)
            raise


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _follow(run: Run, kills: bool) -> list[dict]:
    """Replica 0's last row of each step. Replica 1 is killed in the middle of the step after `KILL_STEP`."""

    def rows_up_to(step: int, replica: int) -> list[dict]:
        while True:
            rows = {row["step"]: row for row in run.read("steps.jsonl") if row["replica"] == replica}
            if step in rows:
                return [rows[number] for number in sorted(rows)]
            run.pause(0.05)

    if kills:
        *_, before, last = rows_up_to(KILL_STEP, replica=1)
        time.sleep((last["time"] - before["time"]) / 2)
        os.kill(last["pid"], signal.SIGKILL)
    return rows_up_to(LOOP_STEPS, replica=0)


def torchft() -> bool:
    """Prints both side by side. The one target is that keepstep's result stays the same."""
    source, is_same = Path(__file__).with_name("loop.py").read_text().splitlines(), {}
    entrants = {"keepstep": _loop_with_keepstep}
    entrants |= {f"torchft --min_replicas {count}": partial(_loop_with_torchft, count) for count in (1, 2)}
    for tool, start in entrants.items():
        lines = sum(line.endswith(f"# {tool.split()[0]}") for line in source)
        with start() as run:
            undisturbed = _follow(run, kills=False)
        with start() as run:
            rows = _follow(run, kills=True)
        pace = statistics.median(b["time"] - a["time"] for a, b in itertools.pairwise(rows[2:]))
        after = rows[KILL_STEP - 1 :]
        lost = after[-1]["time"] - after[0]["time"] - pace * (len(after) - 1)
        dropped = sum(2 - row["replicas"] for row in after)
        is_same[tool] = rows[-1]["weights"] == undisturbed[-1]["weights"]
        print(
            f"{tool}: {lines} lines changed, {pace:.2f} s a step, "
            f"{lost:.1f} s lost, {dropped} batches dropped, {'the same' if is_same[tool] else 'other'} weights, "
            f"{sum(2 - row['replicas'] for row in undisturbed)} batches dropped with no fault"
        )
    return report("results that a kill has changed under keepstep", not is_same["keepstep"], 0)


if __name__ == "__main__":
    main(overhead, torchft)
