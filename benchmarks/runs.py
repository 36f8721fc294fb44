"""Real runs of the benchmark shape, and the report of a figure against its target."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

PRECISION = os.environ.get("PRECISION", "bf16")  # fp32 for a CPU without BF16 instructions
WARM_UP = 10  # steps, in which a run still touches new memory, as for its heap and its first snapshots
SHAPE = (
    *("model.dim=384", "model.n_layers=6", "model.n_heads=6", "model.ffn_dim=1024"),
    *("data.seq_len=256", "train.global_batch=16", "launcher.procs_per_node=2", "train.device=cpu"),
    *("train.steps=1e6", "optim.warmup_steps=100", "eval.every=0"),
)


class Run:
    def __init__(self, path: Path, process: "subprocess.Popen[bytes]") -> None:
        self.path, self.process = path, process

    def read(self, name: str) -> list[dict[str, Any]]:
        lines = (self.path / name).read_text().splitlines(keepends=True) if (self.path / name).exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def rows(self, at_least: int) -> list[dict[str, Any]]:
        while len(rows := self.read("metrics.jsonl")) < at_least:
            self.pause(0.1)
        return rows

    def pace(self, steps: int = 10, warm_up: int = 3) -> float:
        """The mean seconds from one step's end to the next, with all that lies between."""
        rows = self.rows(warm_up + steps)
        return (rows[-1]["time"] - rows[warm_up - 1]["time"]) / (len(rows) - warm_up)

    def victim(self) -> int:
        """The pid of the last rank."""
        return self.rows(1)[-1].get("pid") or self.state()["workers"][-1]["pid"]

    def pause(self, seconds: float = 0.5) -> None:
        assert self.process.poll() is None, "the run has ended"
        time.sleep(seconds)

    def state(self) -> dict[str, Any]:
        return json.loads((self.path / "state.json").read_text())


def in_workers(source: str) -> str:
    """Hooks that run `source` in the fork server, so that all workers inherit what it changes."""
    body = textwrap.indent(source, " " * 8)
    return f'@faults.at("process_start")\ndef start(role):\n    if role == "_forkserver":\n{body}'


@contextmanager
def running(*overrides: str, planted: str = "", script: Sequence[str] = ()) -> Iterator[Run]:
    """`planted` has hooks for the run's fault points.

    `script` is one of this folder's scripts and its flags, as for `peer`.
    """
    with tempfile.TemporaryDirectory() as home:
        path = Path(home, "run")
        places = f"run.dir={path}", f"checkpoint.local.dir={home}"
        command = [sys.executable, "-m", "keepstep", "run", *overrides, *places]
        own = ["--", str(Path(__file__).with_name(script[0])), home, *script[1:]] if script else []
        subprocess.run([*command, "launcher=manual", *own], stdout=subprocess.DEVNULL, check=True)
        if planted:
            (path / "code/planted_faults.py").write_text(f"import time\nfrom keepstep import faults\n{planted}")
        command += own
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                yield Run(path, process)
            finally:
                for _ in range(2):  # the second does not wait for a save
                    process.send_signal(signal.SIGINT)
                    time.sleep(0.2)


@contextmanager
def peer(script: str, *args: object, ranks: int = 2) -> Iterator[Run]:
    """One of this folder's scripts under torchrun. It takes a folder, and writes rows there as a run does."""
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        "--max-restarts=20",
    )
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
    }
    with tempfile.TemporaryDirectory() as out, open(f"{out}/log", "w") as log:
        command = sys.executable, *torchrun, str(Path(__file__).with_name(script)), out, *map(str, args)
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as process:
            try:
                yield Run(Path(out), process)
            except AssertionError:
                print(Path(out, "log").read_text()[-3000:], file=sys.stderr)
                raise
            finally:
                process.terminate()


Entrant = Callable[[], AbstractContextManager[Run]]


def in_turn(
    entrants: Mapping[str, Entrant], rounds: int, tokens: int, steps: int, warm_up: int = 3
) -> dict[str, list[float]]:
    """Each one's tokens a second in each round. The order flips, so that a machine's drift favours none."""
    speeds: dict[str, list[float]] = {name: [] for name in entrants}
    for number in range(rounds):
        for name in list(entrants)[:: (-1) ** number]:
            with entrants[name]() as run:
                speeds[name].append(tokens / run.pace(steps, warm_up))
            print(f"{name}: {spread(speeds[name], ',.0f')} tokens/s", flush=True)
    return speeds


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(what: str, figure: float, most: float) -> bool:
    print(f"{'ok  ' if figure <= most else 'MISS'}  {figure:7.3f} (at most {most:g})  {what}", flush=True)
    return figure <= most


def main(*parts: Callable[[], bool]) -> None:
    """Runs those that the command line names, or all, and exits 1 on a miss."""
    named = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - named.keys():
        sys.exit(f"There is no {unknown.pop()}. The parts: {', '.join(named)}.")
    results = [named[name]() for name in sys.argv[1:] or named]
    sys.exit(not all(results))
