"""Each framework under keepstep, beside itself under torchrun. `python -m benchmarks.frameworks [PART ...]`

The variables FRAMEWORKS, ROUNDS, KILLS and SAVE_EVERY shorten it, as in `FRAMEWORKS=lightning SAVE_EVERY=2`.
"""

import os
import statistics
from collections.abc import Callable
from functools import partial, wraps

from benchmarks.recovery import time_lost
from benchmarks.runs import PRECISION, Entrant, in_turn, main, peer, report, running, spread
from benchmarks.speed import TOKENS, under_kills

SCRIPTS = {
    "transformers": ("peer.py",),
    "lightning": ("framework_peer.py", "lightning"),
    "deepspeed": ("framework_peer.py", "deepspeed"),
}
FRAMEWORKS = os.environ.get("FRAMEWORKS", " ".join(SCRIPTS)).split()
ROUNDS, KILLS = int(os.environ.get("ROUNDS", 6)), int(os.environ.get("KILLS", 10))
SAVE_EVERY = os.environ.get("SAVE_EVERY", "1 2 4 8").split()


def _ours(name: str, *flags: str) -> Entrant:
    script = *SCRIPTS[name], f"--precision={PRECISION}", *flags
    return partial(running, "launcher.procs_per_node=2", "train.device=cpu", script=script)


def _theirs(name: str, *flags: str) -> Entrant:
    return partial(peer, *SCRIPTS[name], f"--precision={PRECISION}", *flags)


def _for_each(part: Callable[[str], bool]) -> Callable[[], bool]:
    @wraps(part)
    def run() -> bool:
        results = [part(name) for name in FRAMEWORKS]
        return all(results)

    return run


def _speed(name: str, *flags: str, rounds: int = ROUNDS, steps: int = 12) -> bool:
    speeds = in_turn({"keepstep": _ours(name, *flags), "torchrun": _theirs(name, *flags)}, rounds, TOKENS, steps)
    ratios = [ours / theirs for ours, theirs in zip(speeds["keepstep"], speeds["torchrun"], strict=True)]
    what = f"{name}: share of its speed that it loses. It keeps {spread(ratios, '.3f')}"
    return report(what, 1 - statistics.median(ratios), 0.02)


@_for_each
def speed(name: str) -> bool:
    """We save by default, and the peer not at all."""
    return _speed(name)


@_for_each
def deep(name: str) -> bool:
    return _speed(name, "--deep")


def large() -> bool:
    """The Trainer of transformers, with ten times the parameters."""
    return _speed("transformers", "--large", rounds=max(1, ROUNDS // 3), steps=6)


@_for_each
def killed(name: str) -> bool:
    with _ours(name)() as run:
        first, ours = time_lost(run, kills=1), time_lost(run)
    with _theirs(name, "--save-every=1")() as run:
        theirs = time_lost(run)
    seconds = f"{ours:.1f} s, {theirs:.1f} s; the first kill costs {first:.1f} s"
    return report(f"{name}: time lost to a later kill, under keepstep / torchrun ({seconds})", ours / theirs, 0.25)


@_for_each
def often(name: str) -> bool:
    """A kill every 30 s."""
    with _ours(name)() as run:
        ours = under_kills(run, KILLS)
    theirs = {}
    for every in SAVE_EVERY:
        with _theirs(name, f"--save-every={every}")() as run:
            theirs[every] = round(under_kills(run, KILLS))
    what = f"{name}: its best speed under torchrun / under keepstep ({ours:.0f} tokens/s; by interval {theirs})"
    return report(what, max(theirs.values()) / ours, round(1 / 1.5, 3))


if __name__ == "__main__":
    main(speed, deep, large, killed, often)
