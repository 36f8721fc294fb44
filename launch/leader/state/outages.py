"""Tracks which nodes are waiting for storage, and decides when that is an outage to report.

An agent repeats its report for as long as it waits, so a wait ends when the reports do. The leader's own waits come
from keepstep.utils import units
from its `waiter`.
"""

import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from keepstep.run import storage
from keepstep.run.files import JsonDict
from keepstep.utils import clock, units

# If only one node cannot use the storage for this long, the fault is that node's, such as a lost mount.
ALONE_SECONDS = 1800
ALONE_WITH_SPARE_SECONDS = 300  # shorter if there is a spare: the node may be stalling training, and a swap is cheap
_LEADER = ""  # stands for the leader's own waits

Announce = Callable[[str, str, JsonDict], None]  # an event's kind, text and details


@dataclass
class _Wait:
    problem: str
    since: float
    heard: float


class Outages:
    def __init__(self, node: str, node_timeout: float, waiter: storage.Waiter) -> None:
        self._node, self._waiter = node, waiter
        # Seconds until a report expires. A waiting agent reports five times per node timeout.
        self.lease = max(2.0, node_timeout / 2)
        self._patience = node_timeout / 3  # shorter waits are not announced
        self._lock = threading.Lock()
        self._waits: dict[str, _Wait] = {}
        self._announced_since: float | None = None
        self._last_report = -math.inf
        self.affected: set[str] = set()  # the nodes that have ever reported a wait

    def hear(self, node: str, problem: str) -> None:
        now = clock.now()
        with self._lock:
            since = self._waits[node].since if node in self._waits else now
            self._waits[node] = _Wait(problem, since, now)
            if node != _LEADER:
                self._last_report = now
                self.affected.add(node)

    @property
    def is_announced(self) -> bool:
        """Whether the start of an outage has been recorded, and its end has not."""
        return self._announced_since is not None

    def waiting(self) -> set[str]:
        return self._current().keys() - {_LEADER}

    def excused_until(self) -> float:
        """The monotonic time up to which a storage outage may explain a lack of progress."""
        return time.monotonic() if self.waiting() else self._last_report

    def own_seconds(self) -> float:
        """How long the leader, or its node, has been waiting for storage."""
        own = [wait for node, wait in self._current().items() if node in (_LEADER, self._node)]
        return max((wait.heard - wait.since for wait in own), default=0)

    def alone_for_too_long(self, roster: Collection[str], seconds: float | None = None) -> dict[str, str]:
        """The few nodes that have waited too long for storage that works for the others, each with its problem."""
        waits = self._current()
        if _LEADER in waits or len(roster) < 2 or len(waits) > max(1, len(roster) // 4):
            return {}
        limit = seconds or ALONE_SECONDS
        return {n: wait.problem for n, wait in waits.items() if n in roster and wait.heard - wait.since > limit}

    def start_again(self, node: str) -> None:
        """Restarts the timer of this node's wait."""
        with self._lock:
            if wait := self._waits.get(node):
                wait.since = wait.heard

    def update(self, announce: Announce) -> str | None:
        """Announces the start and the end of an outage, and returns what the run is waiting for, if anything.

        Call it often, from one thread.
        """
        if problem := self._waiter.problem:
            self.hear(_LEADER, problem)
        waits = self._current()
        if not waits and self._announced_since is not None:
            seconds, self._announced_since = time.monotonic() - self._announced_since, None
            announce(
                "storage_available", f"Storage is back, after {units.show_seconds(seconds)}.", {"seconds": seconds}
            )
        if not waits:
            return None
        longest = max(waits.values(), key=lambda wait: wait.heard - wait.since)
        nodes = sorted({node or self._node for node in waits})
        text = f"{longest.problem} (on {units.show_names(nodes)})"
        if self._announced_since is None and longest.heard - longest.since >= self._patience:
            self._announced_since = longest.since
            said = f"Waiting for storage: {text}. Training goes on as far as it can."
            announce("storage_unavailable", said, {"cause": longest.problem, "nodes": nodes})
        return None if self._announced_since is None else text

    def _current(self) -> dict[str, _Wait]:
        with self._lock:
            self._waits = {node: wait for node, wait in self._waits.items() if clock.since(wait.heard) < self.lease}
            return self._waits.copy()
