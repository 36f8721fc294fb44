"""Changes the roster while the workers keep training: spares leave, and new nodes join as spares.

Each change is recorded in a new claim. That uses up an attempt number, under which no worker ever runs.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from keepstep.launch.leader.attempts import actions
from keepstep.launch.leader.health.spare_checks import SpareChecks
from keepstep.launch.leader.state.context import Context
from keepstep.launch.leader.succession.claiming import Claimer
from keepstep.launch.leader.watch.alarms import Alarms
from keepstep.launch.recovery import policy
from keepstep.launch.recovery.policy import Failure, RecoveryState
from keepstep.protocol import messages
from keepstep.utils import clock, units

# How long to wait before dropping a lost spare, in node timeouts. If it is really the leader that is cut off, the other
# nodes also fall silent within this time.
_SETTLE = 0.3


class Roster:
    def __init__(
        self,
        context: Context,
        alarms: Alarms,
        claimer: Claimer,
        checks: SpareChecks,
        limits: Callable[[], policy.Limits],
        on_change: Callable[[RecoveryState], None],
    ) -> None:
        self.state = context.recovery
        self._context, self._nodes, self._alarms, self._claimer = context, context.nodes, alarms, claimer
        self._checks, self._limits, self._on_change = checks, limits, on_change
        self.needed = set(self.state.active)  # the attempt ends if one of these leaves
        # If only guests are training, the job's own spares are needed too: a job ends when it loses its last own node.
        if self._nodes.are_guests(self.state.active):
            self.needed |= {node for node in self.state.spares if not self._nodes.are_guests([node])}
        self.can_grow = False  # the run has fewer nodes than it asks for, and now has enough spares to grow
        self._lost: list[str] = []
        self._last_lost_at = -math.inf

    def note_lost(self, node: str) -> None:
        if node in self.state.spares:
            self._lost.append(node)
            self._last_lost_at = clock.now()

    def update(self, step: int, needs_gpus: bool) -> None:
        """Makes the changes that are due. Call it often."""
        if self._lost:
            if clock.since(self._last_lost_at) >= _SETTLE * self._context.config.node_timeout:
                lost, self._lost = tuple(self._lost), []
                cause = f"Lost contact with the spare {units.show_names(lost)}"
                self._drop(Failure("lost", step, cause, lost, listed=self._alarms.nodes.signalled(lost)))
            return
        for node, departure in self._alarms.nodes.leaving.items():
            if node in self.state.spares and node not in self.needed:
                listed = (node,) if departure.is_listed else ()
                self._drop(Failure("unfit", step, departure.cause, (node,), listed=listed))
        self._checks.start_those_due(self.state.spares, needs_gpus)
        if checked := self._checks.of_newcomers():
            self._admit(checked, step)

    def close(self) -> None:
        self._checks.leave_spares_alone()

    def assign_holders(self) -> None:
        members, holders = self._nodes.members, self._nodes.holders(self.state)
        for node in self.state.active:
            holder = members.get(holders.get(node, ""))
            self._nodes.tell(node, messages.ReplicateTo(holder.replicas if holder else None))

    def _drop(self, failure: Failure) -> None:
        after, plan = policy.drop_spares(self.state, failure, self._limits(), time.time())
        self._claim(after)
        self._alarms.nodes.tolerate(plan.exclude)
        actions.record_lost_spares(replace(self._context, recovery=after), failure, plan)
        self._announce()

    def _admit(self, checked: dict[str, str | None], step: int) -> None:
        """Admits the healthy newcomers as spares. `checked` maps each to why it failed its checks, or to None."""
        record, excluded, leaving = self._context.record, self._context.exclusions.entries(), self._alarms.nodes.leaving
        fit = []
        for node, fault in checked.items():
            if node not in self._nodes.members:
                record.event("warning", f"{node} was lost before it could join the job.", node=node)
            elif node in excluded or node in leaving:
                why = f"it is excluded ({excluded[node].evidence})" if node in excluded else leaving[node].cause
                record.event("warning", f"{node} cannot join: {why}.", node=node)
                self._nodes.dismiss(node, why)
            elif fault:
                failure = Failure("unfit", step, f"{node} cannot join: {fault}", (node,))
                record.event("warning", f"{failure.cause}.", node=node)
                actions.exclude(self._context, policy.Plan("restart", "", exclude=(node,)), failure)
                self._nodes.dismiss(node, fault)
            else:
                fit.append(node)
        if not fit:
            return
        self._claim(replace(self.state, spares=(*self.state.spares, *fit)))
        for node in fit:
            record.event("spare_joined", f"{node} has joined as a spare. Spares: {len(self.state.spares)}.", node=node)
        config = self._context.config
        if config.checkpoint.replicates and config.launcher.all_nodes == 1:
            record.event(
                "warning", "The job began with one node, so it has no peer tier. launcher.spares=1 gives it one."
            )
        self._announce()

    def _claim(self, state: RecoveryState) -> None:
        self._claimer.claim(state, "restart", voters=self.state.roster, keeps_staging=True)
        self.state = state
        self.can_grow = policy.grow(state, self._limits()) != state

    def _announce(self) -> None:
        if len(self.state.active) == 1:  # a single active node keeps its replicas on a spare
            self.assign_holders()
        self._on_change(self.state)
