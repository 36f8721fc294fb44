"""Useful tokens a second, against the peers. `python -m benchmarks.speed [calm] [killed] [saving]`"""

import os
import signal
import statistics
import tempfile
import time
from functools import partial

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.runs import PRECISION, SHAPE, Run, in_turn, main, peer, report, running, spread
from keepstep.checkpoint.boxes import Box
from keepstep.checkpoint.shards import TensorShard
from keepstep.checkpoint.snapshot import Snapshots

TOKENS, ROUNDS = 16 * 256, 15  # one round's ratio is off by as much as a fifth
KILL_EVERY, KILLS = 30, 10
ours, theirs = partial(running, *SHAPE, f"precision={PRECISION}"), partial(peer, "peer.py", f"--precision={PRECISION}")


def calm() -> bool:
    """We save by default, and the peer not at all. Each round runs all in turn."""
    entrants = {
        "keepstep, ddp": partial(ours, "parallel=ddp"),
        "Trainer": theirs,
        "keepstep, fsdp": partial(ours, "parallel=fsdp"),
        "Trainer, compiled": partial(theirs, "--compile"),
        "keepstep, ddp, compiled": partial(ours, "train.compile=true"),
    }
    speeds = in_turn(entrants, ROUNDS, TOKENS, 12)
    sides = ([values for name, values in speeds.items() if name.startswith(side)] for side in ("Trainer", "keepstep"))
    ratios = [a / b for a, b in zip(*(max(side, key=statistics.median) for side in sides), strict=True)]
    error = statistics.stdev(ratios) / ROUNDS**0.5
    what = f"the Trainer's best speed / our best: {spread(ratios)}, with a standard error of {error:.3f}"
    return report(what, statistics.median(ratios), 1)


def under_kills(run: Run, kills: int = KILLS) -> float:
    """Tokens a second that moved the run on. The clock starts at the end of a step, and stops at the end of the next
    new one after the time is up."""
    first = run.rows(3)[-1]
    for kill in range(kills):
        run.pause(max(0, first["time"] + (kill + 0.5) * KILL_EVERY - time.time()))
        os.kill(run.victim(), signal.SIGKILL)
    run.pause(max(0, first["time"] + kills * KILL_EVERY - time.time()))
    best = max(row["step"] for row in run.rows(0))
    while (last := run.rows(0)[-1])["step"] <= best:
        run.pause(0.1)
    return TOKENS * (last["step"] - first["step"]) / (last["time"] - first["time"])


def killed() -> bool:
    """The peer is eager, since it would compile again after each kill."""
    with ours() as run:
        before = TOKENS / run.pace(15)
    with ours() as run:
        mine = under_kills(run)
    with ours() as run:
        undisturbed = (before + TOKENS / run.pace(15)) / 2
    peers = {}
    for every in (1, 2, 4, 8):
        with theirs(f"--save-every={every}") as run:
            peers[every] = under_kills(run)
    print(
        f"Tokens/s: {undisturbed:,.0f} undisturbed, {mine:,.0f} under kills. The Trainer, by its steps between saves:",
        end=" ",
    )
    print({every: round(speed) for every, speed in peers.items()})
    return report("share of our speed that the kills take", 1 - mine / undisturbed, 0.1) & report(
        "the Trainer's best speed under kills / ours", max(peers.values()) / mine, 1 / 1.4
    )


def saving() -> bool:
    """How long each call blocks, on one rank with 1.3 GB of state."""
    torch.set_num_threads(1)
    state = {f"weight{number}": torch.randn(1024, 1024) for number in range(310)}
    pieces = [TensorShard(name, tuple(t.shape), Box.whole(t.shape), t) for name, t in state.items()]
    snapshots, rounds = Snapshots(pieces, 0, torch.device("cpu")), []
    snapshots.attach([f"/proc/self/fd/{os.memfd_create('slot')}"], on_disk=False)
    for _ in range(6):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            saved = dcp.async_save(state, checkpoint_id=folder, no_dist=True)
            blocked = time.perf_counter() - began
            saved.result()
        snapshots.take(0, pieces)
        rounds.append((snapshots.cost(), blocked))
    ratios, (mine, others) = [a / b for a, b in rounds[1:]], map(statistics.median, zip(*rounds[1:], strict=True))
    what = f"a snapshot's stall / that of DCP's async_save ({mine:.2f} s, {others:.2f} s): {spread(ratios)}"
    return report(what, statistics.median(ratios), 1)


if __name__ == "__main__":
    main(calm, killed, saving)
