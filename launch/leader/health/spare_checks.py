"""Tests idle nodes while the others train: each newcomer before it becomes a spare, and the spares periodically."""

import logging
import queue
import threading
from collections.abc import Sequence

from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.health.node_test import NodeTest
from keepstep.launch.leader.state.nodes import Nodes
from keepstep.launch.leader.watch.departures import NodeWatch
from keepstep.protocol import messages
from keepstep.utils import clock, threads

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 600


class SpareChecks:
    """The leader's thread calls the methods, and other threads run the tests."""

    def __init__(self, config: LaunchConfig, nodes: Nodes, watch: NodeWatch) -> None:
        self._config, self._nodes, self._watch = config, nodes, watch
        self._results = queue.SimpleQueue[dict[str, str | None]]()
        self._repeated_at = clock.now()
        self._workers_on_spares = threading.Lock()  # held while a test has workers on the spares
        self._cancelled = threading.Event()

    def start_those_due(self, spares: Sequence[str], needs_gpus: bool) -> None:
        if newcomers := self._nodes.take_newcomers():
            threads.essential(self._test_newcomers, newcomers, needs_gpus)
        if clock.since(self._repeated_at) > _REPEAT_SECONDS:
            self._repeated_at = clock.now()
            threads.background(self._test_spares, spares, needs_gpus, self._cancelled)

    def of_newcomers(self) -> dict[str, str | None]:
        """The results for the newcomers whose tests have ended: why each failed, or None if it passed."""
        return {} if self._results.empty() else self._results.get()

    def leave_spares_alone(self) -> None:
        """Cancels any test of the spares, and waits until its workers are gone. The spares may then be given ranks."""
        self._cancelled.set()
        with self._workers_on_spares:
            self._cancelled = threading.Event()

    def _test_newcomers(self, names: Sequence[str], needs_gpus: bool) -> None:
        self._nodes.poll(names, messages.Halt())  # a node that rejoins after being cut off may still have workers
        faults = NodeTest(self._config, self._nodes, "joining", needs_gpus).run(names)
        self._results.put({node: faults.get(node) for node in names})

    def _test_spares(self, names: Sequence[str], needs_gpus: bool, cancelled: threading.Event) -> None:
        test = NodeTest(self._config, self._nodes, "retest", needs_gpus)
        test.check_drivers(names)
        with self._workers_on_spares:
            if cancelled.is_set():
                return
            test.check_product(names, cancelled.is_set)
        if cancelled.is_set():
            return
        faults = test.faults
        log.info("Tested the spares %s. Those that failed: %s.", list(names), faults)
        for node in faults.keys() & self._nodes.members.keys():
            self._watch.unhealthy(messages.Unhealthy(faults[node], settle_seconds=0, node=node))
