"""Classifies worker failures, and decides whether a node is at fault. Pure: the time is passed in."""

import math
import re
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from keepstep.launch.recovery.policy import Failure
from keepstep.protocol.messages import AnomalyFound, GpuHealth
from keepstep.run.storage import OUTAGE_ERRNOS

_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|can't allocate memory", re.IGNORECASE)
_COLLECTIVE = re.compile(r"\bDist\w*Error|NCCL|gloo|Connection (closed|reset|refused)", re.IGNORECASE)
_STORAGE = re.compile(rf"(\[Errno|\(os error) ({'|'.join(map(str, OUTAGE_ERRNOS))})\b")  # from Python, or from Rust
_FILE = re.compile(r"FileNotFoundError|NotADirectoryError|PermissionError|is missing or damaged")
# CUDA errors that point to a failing GPU or driver, and not to a wrong index or argument, as a device-side assert does.
# An illegal access or instruction may be either, so like a segfault it counts only if one node stands out.
_HARDWARE = re.compile(
    r"\bECC\b|uncorrectable|NVLink|unspecified launch failure|launch timed out|hardware stack error"
    r"|illegal (memory access|instruction)|busy or unavailable|no CUDA-capable device|No CUDA GPUs"
    r"|CUDA.*(unknown error|driver|initialization error|not yet initialized)",
    re.IGNORECASE,
)

# By phase, the hang timeout in seconds: its value before the phase has been timed, and its minimum afterwards.
_ALLOWANCES = {
    "start-up": (1200, 1200),
    "compile": (1800, 1800),
    "step": (1800, 30),
    "evaluation": (1800, 60),
    "saving": (1200, 1200),
    "callbacks": (1800, 1800),  # of a framework, between two steps. One may be slow only now and then.
    "unwatched": (math.inf, math.inf),  # a script that has not asked to be attached, after its training
}


def kind_of(cause: str, raised: bool) -> Literal["memory", "unknown", "storage", "crash", "bug"]:
    """Classifies a worker's error or exit. Only a crash (a fatal signal or a GPU error) counts against its node."""
    if _MEMORY.search(cause):
        return "memory"
    if _COLLECTIVE.search(cause):
        return "unknown"
    if _STORAGE.search(cause):
        return "storage"
    if raised:
        return "crash" if _HARDWARE.search(cause) and not _FILE.search(cause) else "bug"
    return "bug" if "exited with code" in cause else "crash"


def is_about_a_file(cause: str) -> bool:
    return bool(_FILE.search(cause) or _STORAGE.search(cause))


def first_cause(failures: Sequence[Failure]) -> Failure:
    """Picks the cause among collective errors and aborts that came together.

    torch aborts a worker when its GPU fails, but also when a collective does. So an abort is evidence against a node
    only if no other node has one.
    """
    aborts = [failure for failure in failures if failure.kind == "crash"]
    if len({failure.nodes for failure in aborts}) > 1:
        return replace(aborts[0], kind="unknown", nodes=())
    return (aborts or failures)[0]


def own_faults(healths: Mapping[str, GpuHealth]) -> dict[str, str]:
    """The GPU problems that count against each node. If most nodes have some, as from one switch, no node is blamed."""
    faults = {node: "; ".join(health.problems) for node, health in healths.items() if health.problems}
    return faults if len(faults) <= max(1, len(healths) // 2) else {}


def with_node_tests(
    failure: Failure, unfit: Mapping[str, str], healths: Mapping[str, GpuHealth], may_blame: bool
) -> Failure:
    """Adds the results of the GPU tests that follow a failure. `unfit` maps each node that failed them to the reason.

    A node that passes is not cleared, since a fault can be intermittent. An Xid (a GPU error that the driver logs)
    blames its node only if no node is blamed yet.
    """
    findings = [f"{node} then failed its test ({why})" for node, why in unfit.items()]
    at_fault = own_faults(healths)
    for node, health in healths.items():
        shared = [] if node in at_fault else health.problems
        findings += [f"On {node}, {finding}" for finding in (*shared, *health.hardware_events)]
    for node, health in healths.items():
        findings += [f"On {node}, {event}" for event in health.application_events]
    failure = replace(failure, cause=". ".join([failure.cause, *findings[:4]]))
    if unfit and may_blame:
        return replace(failure, kind="unfit", nodes=tuple(unfit), recurred=False)
    struck = tuple(node for node, health in healths.items() if health.hardware_events)
    if len(struck) == 1 and not failure.nodes and failure.kind in ("bug", "unknown", "crash", "hang"):
        return replace(failure, kind="hang" if failure.kind == "hang" else "crash", nodes=struck, where="")
    return failure


def links_down(healths: Mapping[str, GpuHealth]) -> dict[str, list[str]]:
    """Each node's links that are down, although they are up on most nodes with the same model of GPU."""
    nodes = Counter(health.model for health in healths.values())
    up = Counter((health.model, link) for health in healths.values() for link, is_up in health.links.items() if is_up)
    down: dict[str, list[str]] = {node: [] for node in healths}
    for node, health in healths.items():
        for link, is_up in health.links.items():
            if not is_up and up[health.model, link] > nodes[health.model] / 2:
                down[node].append(f"{link} is down, and up on most other nodes")
    return down


class Watchdog:
    """The hang timeout. Each phase gets ten times as long as it has recently taken, within `_ALLOWANCES`."""

    def __init__(self, step_timeout: float | None, now: float) -> None:
        self._given, self.phase, self.since = step_timeout, "start-up", now
        self._recent: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=50))

    def mark(self, phase: str, now: float) -> None:
        self._recent[self.phase].append(now - self.since)
        self.phase, self.since = phase, now

    def excuse(self, until: float) -> None:
        """Restarts the timeout at `until`, since the job was suspended or waiting for storage."""
        self.since = max(self.since, until)

    @property
    def allowance(self) -> float:
        if self.phase == "step" and self._given:
            return self._given
        first, least = _ALLOWANCES.get(self.phase, _ALLOWANCES["evaluation"])  # the default is for a script's sections
        recent = self._recent[self.phase] or (self._recent["compile"] if self.phase == "step" else ())
        return max(least, self._given or 0, 10 * max(recent) if recent else first)

    @property
    def allowance_when_stopped(self) -> float:
        """The timeout for a worker that a signal has stopped.

        It is neither loading nor compiling, so the phase is ignored.
        """
        return self._given or _ALLOWANCES["step"][1]

    @property
    def deadline(self) -> float:
        return self.since + self.allowance


class SilenceWatchdog(Watchdog):
    """The hang timeout for a script that reports no phases.

    Any output is progress, and only the user sets a timeout.
    """

    @property
    def allowance(self) -> float:
        return self._given or math.inf


def stuck_ranks(positions: Mapping[int, Sequence[int]], ranks: int) -> list[int]:
    """The ranks that do not answer, or else those that are furthest behind. Empty if all are at the same position."""
    if silent := [rank for rank in range(ranks) if rank not in positions]:
        return silent
    last = min(map(tuple, positions.values()))
    behind = [rank for rank in range(ranks) if tuple(positions[rank]) == last]
    return behind if len(behind) < ranks else []


def node_with_bad_values(trials: Sequence[Sequence[int]], nodes: Sequence[str], per_node: int) -> tuple[str, ...]:
    """The single node that produced bad values whichever samples it had, or () if there is none. See `AnomalyFound`."""
    width = per_node if len(nodes) > 1 else 1
    first, *moved = ({rank // width for rank in ranks} for ranks in trials)
    if len(first) != 1 or len(nodes) * per_node == 1 or (moved and not moved[0] <= first):
        return ()
    return (nodes[trials[0][0] // per_node],)


def anomaly(report: AnomalyFound, step: int, nodes: Sequence[str], per_node: int) -> Failure:
    """Describes a step that was not finite or spiked. `step` is the last good one."""
    suspects, recurred = node_with_bad_values(report.trials, nodes, per_node), len(report.trials) > 1
    cause = f"Step {report.step} {'spiked' if report.spike else 'was not finite'}"
    if recurred:
        cause += f" again, on {suspects[0]} alone, whichever samples it had" if suspects else " again, on any node"
    elif suspects:
        cause += f", starting on {suspects[0]}"
    return Failure("anomaly", step, cause, suspects, "", report.sample, report.spike, recurred, batch=report.batch)


class Stragglers:
    """Finds nodes whose compute takes over `factor` times the median, continuously for `patience` seconds."""

    def __init__(self, factor: float, patience: float, ranks: int) -> None:
        self._factor, self._patience, self._ranks = factor, patience, ranks
        self._reports: defaultdict[int, list[tuple[str, float]]] = defaultdict(list)
        self._since: dict[str, tuple[float, int]] = {}  # when a node was first slow, and how often in a row

    def report(self, step: int, node: str, seconds: float, now: float) -> dict[str, float]:
        """Takes one rank's compute time. Returns the nodes that have been slow for long, each with its ratio."""
        self._reports[step].append((node, seconds))
        if len(self._reports[step]) < self._ranks:
            return {}
        slowest = dict(sorted(self._reports.pop(step), key=lambda report: report[1]))
        usual = statistics.median_low(slowest.values())
        slow = {name: taken / usual for name, taken in slowest.items() if taken > self._factor * usual}
        if len(slow) > max(1, len(slowest) // 4):
            slow = {}
        self._since = {n: (first, count + 1) for n in slow for first, count in [self._since.get(n, (now, 0))]}
        return {n: slow[n] for n, (first, count) in self._since.items() if count >= 3 and now - first >= self._patience}
