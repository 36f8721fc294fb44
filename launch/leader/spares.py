"""Lets spares leave during an attempt, without a restart: those that are lost, unhealthy or excluded."""

import math
from collections.abc import Callable

from keepstep.utils import clock
from launch.leader.alarms import Alarms
from launch.recovery.policy import Failure, RecoveryState

# In node timeouts. If it is the leader that is cut off, the other nodes fall silent within a heartbeat of the first.
_SETTLE = 0.3


class Spares:
    def __init__(
        self,
        state: RecoveryState,
        leader: str,
        node_timeout: float,
        alarms: Alarms,
        drop: Callable[[RecoveryState, Failure], RecoveryState],
    ) -> None:
        """`drop` claims a roster without a failure's nodes, and returns it."""
        self.state = state
        self.needed = {*state.active, leader}  # the attempt ends if one of these leaves
        self._node_timeout, self._alarms, self._drop = node_timeout, alarms, drop
        self._lost: list[str] = []
        self._last_lost_at = -math.inf

    def note_lost(self, node: str) -> None:
        if node in self.state.spares:
            self._lost.append(node)
            self._last_lost_at = clock.now()

    def drop_those_due(self, step: int) -> None:
        if self._lost:
            if clock.since(self._last_lost_at) >= _SETTLE * self._node_timeout:
                lost, self._lost = tuple(self._lost), []
                cause = f"Lost contact with the spare {', '.join(lost[:8])}"
                self.state = self._drop(self.state, Failure("lost", step, cause, lost))
            return
        for node, departure in self._alarms.nodes.leaving.items():
            if node in self.state.spares and node not in self.needed:
                listed = (node,) if departure.is_listed else ()
                self.state = self._drop(self.state, Failure("unfit", step, departure.cause, (node,), listed=listed))
