"""Watches for nodes that work, but must leave: unhealthy, slow, or put on the list of exclusions."""

import queue
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from keepstep.launch.leader.state.exclusion_list import ExclusionList
from keepstep.launch.leader.state.record import Record
from keepstep.launch.records.exclusions import Entry
from keepstep.launch.recovery.policy import RecoveryState
from keepstep.protocol.messages import Unhealthy
from keepstep.utils import threads

_POLL_SECONDS = 0.3


class Departure(NamedTuple):
    cause: str
    is_listed: bool = False  # do not add the node to the exclusions: it is already there, or is not at fault
    is_slow: bool = False
    is_signalled: bool = False  # the scheduler is terminating the node's agent


class NodeWatch:
    """Decides which nodes must leave, on a thread that never touches storage.

    Most public methods only queue work for that thread.
    """

    def __init__(self, job_nodes: int, wake: Callable[[], None], closed: threading.Event) -> None:
        self._job_nodes, self._wake, self._closed = job_nodes, wake, closed
        self.leaving: dict[str, Departure] = {}  # replaced and never mutated, so that any thread may read it
        self._changing = threading.Lock()
        self._news = queue.SimpleQueue[Callable[[], object]]()
        self._tolerated: set[str] = set()
        self._unhealthy: dict[str, tuple[str, float]] = {}  # by node: why, and when to act
        self._warned_of_many = False

    def start(self, record: Record, exclusions: ExclusionList) -> None:
        self._record, self._exclusions = record, exclusions
        threads.restarting(self._watch, exclusions)

    def tolerate(self, nodes: Collection[str]) -> None:
        """Lets these nodes stay although they are excluded or unfit, because there are no replacements.

        Call it before excluding them.
        """
        self._news.put(partial(self._tolerated.update, nodes))

    def forget(self, node: str) -> None:
        """Forgets that the node was leaving or tolerated. Call it when a node joins, since it may be rejoining."""
        self._news.put(partial(self._tolerated.discard, node))
        with self._changing:
            self.leaving = {name: departure for name, departure in self.leaving.items() if name != node}

    def unhealthy(self, report: Unhealthy) -> None:
        self._news.put(partial(self._note_unhealthy, report, time.monotonic() + report.settle_seconds))

    def slow(self, node: str, cause: str, state: RecoveryState) -> None:
        self._news.put(partial(self._note_slow, node, cause, state))

    def _watch(self, exclusions: ExclusionList) -> None:
        last_problem = None
        while not self._closed.is_set():
            # Read these before draining the queue, so that a `tolerate` call that preceded an exclusion is always seen.
            entries = exclusions.entries()
            while not self._news.empty():
                self._news.get()()
            self._judge_unhealthy()
            for node, entry in entries.items():
                if entry.by_hand or node not in self._tolerated:
                    self.dismiss(node, Departure(f"{node} is excluded ({entry.evidence})", is_listed=True))
            if (problem := exclusions.problem) and not last_problem:
                text = f"The list of exclusions is unavailable ({problem}). The run uses the last version that it read."
                self._record.event("warning", text)
            last_problem = problem
            with suppress(queue.Empty):  # this is the pause between two polls
                self._news.get(timeout=_POLL_SECONDS)()

    def _note_unhealthy(self, report: Unhealthy, act_at: float) -> None:
        if report.node not in self._tolerated:
            self._unhealthy.setdefault(report.node, (f"{report.node} is unhealthy: {report.cause}", act_at))

    def _judge_unhealthy(self) -> None:
        """Dismisses the unhealthy nodes, once the others have had time to report too.

        If many are unhealthy at once, the cause is shared, such as the cooling, and all stay.
        """
        if not any(time.monotonic() > act_at for _, act_at in self._unhealthy.values()):
            return
        causes = {node: cause for node, (cause, _) in self._unhealthy.items()}
        self._unhealthy = {}
        if len(causes) <= max(1, self._job_nodes // 4):
            for node, cause in causes.items():
                self.dismiss(node, Departure(cause))
        elif not self._warned_of_many:
            self._warned_of_many = True
            self._record.event(
                "warning",
                f"{min(causes.values())}. {len(causes) - 1} more nodes have such a problem, so none is removed.",
            )

    def _note_slow(self, node: str, cause: str, state: RecoveryState) -> None:
        """Handles a straggler.

        A slow node is better than none, so it leaves only if a spare can replace it. If the spare is slow with the same
        ranks, those ranks have more work, and neither node is at fault.
        """
        if node in self.leaving or node in self._tolerated:
            return
        if earlier := dict(state.left_as_slow).get(state.active.index(node)):
            self._record.event("node_slow", f"{cause}, as {earlier} did with the same ranks. It stays.", node=node)
            self._tolerated.add(node)
            self._exclusions.change(partial(_release, earlier))
            self._record.event("node_released", f"Released {earlier}: its ranks have more work to do.", node=earlier)
        elif len(state.spares) > len(self.leaving.keys() & set(state.roster)):
            self._record.event("node_slow", f"{cause}.", node=node)
            self.dismiss(node, Departure(cause, is_slow=True))
        else:
            self._record.event("node_slow", f"{cause}. There is no spare for it.", node=node)
            self._tolerated.add(node)

    def signalled(self, nodes: Collection[str]) -> tuple[str, ...]:
        leaving = self.leaving
        return tuple(node for node in nodes if node in leaving and leaving[node].is_signalled)

    def dismiss(self, node: str, departure: Departure) -> None:
        """Marks the node as leaving. Any thread may call it, and the node is in `leaving` when it returns."""
        with self._changing:
            if node not in self.leaving:
                self.leaving = {**self.leaving, node: departure}
                self._wake()


def _release(node: str, entries: dict[str, Entry]) -> None:
    if node in entries and not entries[node].by_hand:
        del entries[node]
