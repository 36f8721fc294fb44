"""Loads a run's events, metrics and node samples, and downsamples them for charts."""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepstep.launch.monitoring import format, goodput, status
from keepstep.launch.records import claims, configs, parents
from keepstep.launch.records.parents import Parent
from keepstep.run import journal
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder

POINTS = 1500
HEAT_STEPS, HEAT_RANKS = 300, 256
_SAMPLED_BYTES = 2**25  # the most bytes to read of the per-rank timings, and of the hardware samples
_KEYS = (
    *("step", "time", "clock", "loss", "val_loss", "tokens", "lr", "grad_norm", "global_batch", "stage"),
    *("tokens_per_s", "all_tokens_per_s", "mfu", "seconds", "memory_gib", *format.SPLIT),
)
_NAMED = ("loss/", "val_loss/")  # the metrics of one source or held-out set

Array = NDArray[Any]


@dataclass(frozen=True)
class Stint:
    """The time that a node spent in one attempt, training or as a spare."""

    node: str
    role: str
    start: float
    end: float


class History:
    def __init__(self, run: RunFolder, until: Parent | None = None) -> None:
        """Loads the run. With `until`, it keeps only the steps up to the checkpoint from which another run branched."""
        self.run, self.config, self.status = run, configs.read(run), status.describe(run)
        self.events, ledger = journal.Follower(run.events).rows(), goodput.GoodputLedger()
        self.parent = parents.read(run, self.config)
        self._named: defaultdict[str, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))
        flat: list[float] = []
        workload_info = self.config.workload_info
        for entry in goodput.entries(run, self.events, journal.Follower(run.metrics).stream()):
            ledger.take(entry)
            if goodput.sort_of(entry) == "step" and self._counts(entry, until):
                if "tokens" not in entry:
                    entry["tokens"] = workload_info.tokens_at(entry)
                self._add_named(entry, is_replay=bool(flat) and flat[-len(_KEYS)] >= entry["step"])
                entry["clock"] = sum(ledger.seconds.values()) - ledger.seconds["queue"] - ledger.seconds["stopped"]
                del flat[_offset_of_step(flat, entry["step"]) :]  # a replay replaces this and later steps
                flat += (np.nan if (value := entry.get(key)) is None else value for key in _KEYS)
        self.incidents = ledger.incidents
        self.steps = dict(zip(_KEYS, np.reshape(flat, (-1, len(_KEYS))).T, strict=True))
        self.starts = [event for event in self.events if event["kind"] in ("start", "resume")]
        self.starts = self.starts or [event for event in self.events if event["kind"] == "script_started"]
        self.samples: defaultdict[str, list[JsonDict]] = defaultdict(list)
        samples, self._sampled_share = journal.sample(run.nodes, _SAMPLED_BYTES)
        for sample in samples:
            self.samples[sample["node"]].append(sample)

    def series(self, x: str, y: str) -> tuple[Array, Array]:
        """Two metrics against each other. Beyond `POINTS` values, they are averaged in equal bins."""
        present = ~np.isnan(self.steps[y])
        return _thinned(self.steps[x][present], self.steps[y][present])

    def named(self) -> dict[str, tuple[Array, Array]]:
        """Like `series` against the step, for the loss of each source and held-out set."""
        return {key: _thinned(np.array(steps), np.array(values)) for key, (steps, values) in self._named.items()}

    def last_named(self, key: str) -> float | None:
        return self._named[key][1][-1] if key in self._named and self._named[key][1] else None

    def kept(self, entries: Iterable[JsonDict]) -> list[JsonDict]:
        """Filters events or scores by their step, dropping those that a later `resume --step` has abandoned."""
        rewinds = [event for event in self.events if event["kind"] == "rewound"]
        return [e for e in entries if not any(e["time"] < r["time"] and e["step"] > r["step"] for r in rewinds)]

    def ancestors(self) -> list["History"]:
        """The histories of the runs that this one branched from, oldest first, each up to its branch point.

        The list omits a run that no longer exists, and all runs before it.
        """
        found: list[History] = []
        parent = self.parent
        while parent and parent.run and parent.step is not None:
            run = RunFolder(parent.run)
            if not run.exists() or parent.id not in (None, run.id) or any(run.path == h.run.path for h in found):
                break
            found.insert(0, History(run, until=parent))
            parent = found[0].parent
        return found

    def _counts(self, row: JsonDict, until: Parent | None) -> bool:
        if until:
            return bool(row["step"] <= until.step and row["attempt"] <= (until.attempt or row["attempt"]))
        return not self.config.abandons(row.get("attempt", 0), row["step"])

    def _add_named(self, row: JsonDict, is_replay: bool) -> None:
        for steps, values in self._named.values() if is_replay else ():
            first = bisect.bisect_left(steps, row["step"])
            del steps[first:], values[first:]
        for key, value in row.items():
            if key.startswith(_NAMED) and value is not None:
                self._named[key][0].append(row["step"])
                self._named[key][1].append(value)

    def values(self, key: str) -> Array:
        """A metric's values, without the steps that lack it."""
        return self.steps[key].compress(~np.isnan(self.steps[key]))

    def median(self, key: str) -> float | None:
        values = self.values(key)
        return float(np.median(values)) if len(values) else None

    def joules(self) -> float | None:
        values = [s["joules"] for samples in self.samples.values() for s in samples if s["joules"] is not None]
        return sum(values) / self._sampled_share if values else None

    def heat(self) -> tuple[Array, Array, Array]:
        """The heat map's steps, ranks and seconds. A cell that covers several ranks shows the slowest.

        Communication is left out, since waiting for each other would make all ranks look alike.
        """
        by_step: dict[int, Array] = {}
        width = max(1, -(-max((start["ranks"] for start in self.starts), default=1) // HEAT_RANKS))
        for row in journal.sample(self.run.ranks, _SAMPLED_BYTES)[0]:
            own: Any = np.sum([row[key] for key in format.SPLIT if key != "communication_s"], 0, np.float32)
            by_step[row["step"]] = np.maximum.reduceat(own, range(0, len(own), width))
        steps = np.array(sorted(by_step))
        cells = np.full((len(steps), max(map(len, by_step.values()), default=0)), np.nan, np.float32)
        for cell, step in zip(cells, steps, strict=True):
            cell[: len(by_step[step])] = by_step[step]
        if len(steps) > HEAT_STEPS:
            steps, cells = _means(steps, HEAT_STEPS), _means(cells, HEAT_STEPS)
        return steps, np.arange(cells.shape[1]) * width, cells.T

    def stints(self, first: Sequence[str] = (), most: int | None = None) -> list[Stint]:
        """Each node's role in each attempt. An attempt lasts from its claim to the next, or to the end of its job.

        At most `most` nodes are included: the nodes in `first`, and then those of the latest attempts.
        """
        shown = list(dict.fromkeys(first))[:most]
        ends = [e["time"] for e in self.events if e["kind"] in ("finished", "stopped", "failed", "new_job")]
        last = max([e["time"] for e in self.events] + self.steps["time"][-1:].tolist(), default=0)
        found: list[Stint] = []
        for claim in claims.newest_first(self.run):
            end, last = min([last, *(time for time in ends if time > claim.time)]), claim.time
            roles = (
                {"training": claim.recovery.active, "spare": claim.recovery.spares} if claim.action == "restart" else {}
            )
            shown = list(dict.fromkeys([*shown, *sorted(claim.recovery.roster)]))[:most]
            for role, nodes in roles.items():
                found += (Stint(node, role, claim.time, end) for node in sorted(set(shown).intersection(nodes)))
        return found


def _offset_of_step(flat: list[float], step: int) -> int:
    at = len(flat)
    while at and flat[at - len(_KEYS)] >= step:
        at -= len(_KEYS)
    return at


def _thinned(xs: Array, ys: Array) -> tuple[Array, Array]:
    return (xs, ys) if len(xs) <= POINTS else (_means(xs, POINTS), _means(ys, POINTS))


def _means(values: Array, count: int) -> Array:
    return np.array([part.mean(0) for part in np.array_split(values, count)])
