"""Records storage outages, and has the leader resign if only its own node is cut off from storage."""

import logging
import threading
from collections.abc import Callable

from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.state.nodes import Nodes
from keepstep.launch.leader.state.outages import Outages
from keepstep.launch.leader.state.record import Record
from keepstep.launch.leader.succession import handover
from keepstep.launch.monitoring.event_hook import Hook
from keepstep.run import journal
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.utils import clock, threads

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_CONFIRMATIONS = 2  # a single probe could mislead, if it ran just as an outage of all nodes was ending


class StorageWatch:
    def __init__(self, run: RunFolder, config: LaunchConfig, node: str, nodes: Nodes, outages: Outages) -> None:
        self._run, self._config, self._node = run, config, node
        self._nodes, self._outages = nodes, outages
        self._lock = threading.Lock()
        self._record: Record | None = None
        self._early_events: list[JsonDict] = []  # events from before the record was opened, which needs working storage
        self._hook: Hook | None = None
        self._closed = threading.Event()

    def start(self, resign: Callable[[str], None]) -> None:
        """Starts the threads. `resign` is called with the reason. If it declines, it is called again later."""
        threads.restarting(self._keep_reporting)
        threads.restarting(self._keep_comparing, resign)

    def attach(self, record: Record, unwritten: list[JsonDict]) -> None:
        """Sends events to `record` from now on.

        It first gets the previous leader's `unwritten` entries, and the events from before it was opened.
        """
        with self._lock:
            record.catch_up(sorted([*unwritten, *self._early_events], key=lambda entry: entry["time"]))
            self._record = record

    def await_end_of_outage(self) -> None:
        """Waits briefly for the end of an outage to be recorded, so that it precedes the end of the run in the events.

        An outage is seen to end only when the agents' last reports expire.
        """
        clock.poll(lambda: not self._outages.is_announced, self._outages.lease + 2 * _LOOK_SECONDS)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        if self._hook:
            threads.background(self._hook.close)

    def _keep_reporting(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            with self._lock:
                if self._closed.is_set():
                    return
                waiting_for = self._outages.update(self._announce)
                if self._record and self._record.state["waiting_for"] != waiting_for:
                    self._record.update(waiting_for=waiting_for)

    def _announce(self, kind: str, text: str, details: JsonDict) -> None:
        if self._record:
            self._record.event(kind, text, **details)
            return
        event = journal.event(kind, text, **details)
        self._early_events.append(event)
        self._hook = self._hook or Hook(self._config.recovery.on_event, self._run.path)
        self._hook.call(event)
        log.warning("%s", text)

    def _keep_comparing(self, resign: Callable[[str], None]) -> None:
        timeout, confirmations = self._config.node_timeout, 0
        while not self._closed.wait(timeout / 5):
            stalled = self._record is not None and self._record.stalled_seconds > timeout
            troubled = stalled or self._outages.own_seconds() > timeout
            if troubled and handover.others_have_better_storage(self._nodes, self._node, stalled):
                confirmations += 1
            else:
                confirmations = 0
            if confirmations >= _CONFIRMATIONS:
                resign(f"{self._node} cannot use the run folder, and other nodes can")
