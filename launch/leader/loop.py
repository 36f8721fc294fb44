"""The leader's loop: runs attempts until the run has finished, stopped or failed, or needs a new job.

After any failure the leader first claims the next attempt, and only then writes or blames anything.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from keepstep.checkpoint import shared
from keepstep.launch import schedulers
from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.attempts import actions
from keepstep.launch.leader.attempts.actions import JobEnd
from keepstep.launch.leader.attempts.attempt import Attempt
from keepstep.launch.leader.attempts.roster import Roster
from keepstep.launch.leader.background.services import Services
from keepstep.launch.leader.health import after_failure
from keepstep.launch.leader.health.spare_checks import SpareChecks
from keepstep.launch.leader.rendezvous import Assembly
from keepstep.launch.leader.state.context import Context
from keepstep.launch.leader.state.exclusion_list import ExclusionList
from keepstep.launch.leader.state.nodes import Nodes
from keepstep.launch.leader.state.outages import Outages
from keepstep.launch.leader.state.record import Record
from keepstep.launch.leader.succession import handover
from keepstep.launch.leader.succession.claiming import Claimer
from keepstep.launch.leader.succession.term import Term
from keepstep.launch.leader.watch.alarms import Alarms
from keepstep.launch.leader.watch.storage import StorageWatch
from keepstep.launch.monitoring import goodput
from keepstep.launch.records import agent_log, rewinds
from keepstep.launch.recovery import policy
from keepstep.launch.recovery.policy import Failure, Plan, RecoveryState
from keepstep.launch.schedulers.base import Allocation
from keepstep.protocol import messages
from keepstep.run import files, journal, storage
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.utils import units

log = logging.getLogger(__name__)

T = TypeVar("T")

_AGENT_STARTED = time.time()


class LeaderServices(Protocol):
    """What the loop needs of the `Leader`."""

    allocation: Allocation
    nodes: Nodes
    waiter: storage.Waiter
    alarms: Alarms
    outages: Outages
    storage_watch: StorageWatch
    exclusions: ExclusionList
    services: Services

    def begin_ending(self) -> None: ...

    def resign(self, cause: str, leaves: bool = False) -> None: ...


class Loop:
    def __init__(self, run: RunFolder, config: LaunchConfig, term: Term, leader: LeaderServices) -> None:
        self._run, self._config, self._term, self._leader = run, config, term, leader
        self._allocation, self._nodes = leader.allocation, leader.nodes
        self._workload, self._workload_info = config.workload, config.workload_info
        self._waiter, self._alarms = leader.waiter, leader.alarms
        self.claimer = Claimer(run, term, self._nodes, self._allocation, self._waiter, self._expect_attempt)
        self.context: Context | None = None  # from the first claim on
        has_other_nodes = config.launcher.all_nodes > 1
        self.may_blame = has_other_nodes or schedulers.get(config.launcher.kind).has_queue
        self._spare_checks = SpareChecks(config, self._nodes, self._alarms.nodes)
        self._unwritten: list[JsonDict] = []  # metrics and events that the previous leader may not have written
        self._has_steps = True  # false for a script that has reported none

    def run(self, assembly: Assembly) -> JobEnd | None:
        """Runs attempts until the job ends. Returns None if this node has to leave, and another will lead."""
        state, failure = assembly.state, assembly.failure
        self.claimer.last_attempt = assembly.last_attempt
        self._alarms.nodes.tolerate(assembly.tolerated)
        self._unwritten = handover.unwritten(self._nodes)
        step, had_gpus, running = self._last_step(), False, assembly.running
        while True:
            if lost := self._lost_nodes(state.roster, step):
                failure = policy.superseding(lost, failure)
            if failure:  # never blame a node that its scheduler was terminating, however it then failed
                failure = replace(failure, listed=(*failure.listed, *self._alarms.nodes.signalled(failure.nodes)))
            if failure and set(failure.nodes) & set(state.active):
                running = None
            context, plan = self._recover(state, failure, running, assembly)
            if plan.action != "restart":
                self._leader.begin_ending()
                self._leader.services.stop_replacing(job_ends=True)
                return actions.leave(context, plan, self._alarms)
            self._nodes.set_roster(context.recovery.roster, before=state.roster)
            if self._term.node not in context.recovery.roster:
                return None

            roster = Roster(context, self._alarms, self.claimer, self._spare_checks, self._limits, self._change_roster)
            attempt = Attempt(context, self._alarms, roster, had_gpus)
            failure, step = attempt.run(running), attempt.step
            state, running = roster.state, None
            context = replace(context, recovery=state)
            had_gpus |= attempt.device == "cuda"
            if failure:
                failure = after_failure.with_findings(context, failure, had_gpus, self.may_blame)
            self._has_steps |= context.record.last_step > 0
            # If the wait is cut short, the next job makes the remaining on_commit calls.
            is_complete = attempt.is_complete and self.await_commit_hook()
            if is_complete and attempt.target_met is not None:
                return actions.target_met(context, step, attempt.target_met)
            if is_complete:
                text = f"Finished at step {step}." if self._has_steps else f"{self._workload_info.name()} has finished."
                return JobEnd("finished", text)
            only_grows = roster.can_grow and not self._alarms.cause(state.roster)
            if attempt.done and not failure and not only_grows:
                failure = self._alarms.after_save(step, state.roster)
                if not failure:
                    where = f"at step {step}" if self._has_steps else self._workload_info.name()
                    return JobEnd("stopped", f"Stopped {where}: {self._alarms.stop}.")

    def _recover(
        self, before: RecoveryState, failure: Failure | None, running: messages.Running | None, assembly: Assembly
    ) -> tuple[Context, Plan]:
        """Decides on the next attempt, claims it, and records why.

        If workers are still `running`, the failure concerns only spares, which are dropped without a restart.
        """
        state, plan = before, Plan("restart", "")
        if failure:
            decide = policy.drop_spares if running else policy.decide
            state, plan = decide(before, failure, self._limits(), time.time())
            _log_decision(failure, state, plan)
        if plan.action == "new_job" and self._allocation.replaces_nodes:
            plan = replace(plan, text="")  # the job stays, and its next event says what the run waits for
        before_growth = state.active
        if plan.action == "restart" and not running:
            state = policy.grow(state, self._limits())
            if self._allocation.kind != "manual" and self._nodes.are_guests(state.roster):
                plan = replace(
                    plan, action="new_job", text="The job has none of its own nodes left. Moving to a new one."
                )
        is_first = self.context is None
        context = self._claim(state, plan, before.roster, running)
        if is_first and assembly.last_attempt is None:
            self._announce_job(context.record, before.roster)
        if failure:
            self._alarms.nodes.tolerate(plan.exclude)
            (actions.record_lost_spares if running else actions.carry_out)(context, failure, plan)
        if added := state.active[len(before_growth) :]:
            actions.record_growth(context, added)
        if is_first:
            self._start_watching(context, assembly)
        return context, plan

    def _change_roster(self, state: RecoveryState) -> None:
        """Applies a change of the spares that has just been claimed. Resigns if this leader's own node was dropped."""
        assert self.context
        self.context = replace(self.context, recovery=state)
        if self._term.node not in state.roster:
            self._leader.exclusions.flush()
            self._leader.resign(f"{self._term.node} leaves the job", leaves=True)
            raise storage.Cancelled
        self._nodes.set_roster(state.roster)

    def retry(self, what: str, operation: Callable[[], T]) -> T:
        return self._run.retry(self._waiter, what, operation)

    def _last_step(self) -> int:
        rows = self.retry("reading the metrics", partial(journal.tail, self._run.metrics))
        rows += [entry for entry in self._unwritten if goodput.sort_of(entry) == "step"]
        self._has_steps = bool(rows) or self._workload.traits.always_attaches
        if not self._has_steps:  # progress is then counted in periods of running time
            return int(self.retry("reading state.json", partial(files.read_json, self._run.state)).get("best_step", 0))
        return rewinds.last_step(rows, self._config)

    def _lost_nodes(self, roster: tuple[str, ...], step: int) -> Failure | None:
        lost = tuple(node for node in roster if node not in self._nodes.members)
        if not lost:
            return None
        cause = f"Lost contact with {units.show_names(lost)}"
        return Failure("lost", step, cause, lost, unnoticed=self._config.node_timeout)

    def _limits(self) -> policy.Limits:
        launcher, rules = self._config.launcher, self._config.recovery
        if self.context:
            state = self.context.record.state
        else:
            state = self.retry("reading state.json", partial(files.read_json, self._run.state))
        return policy.Limits(
            nodes=launcher.nodes,
            fewest=min(launcher.nodes, max(launcher.fewest_nodes, state.get("fewest_nodes", 1))),
            max_restarts=rules.max_restarts,
            max_skipped=rules.max_skipped_batches,
            skip_spikes=rules.skip_spikes,
            blames=self.may_blame,
            unit=self._workload.node_unit(),
            has_steps=self._has_steps,
            in_lockstep=self._workload.traits.run_in_lockstep,
            can_move_batches=self._workload.traits.can_move_batches,
            memory_advice=self._workload_info.memory_advice,
        )

    def _claim(
        self, state: RecoveryState, plan: Plan, voters: tuple[str, ...], running: messages.Running | None
    ) -> Context:
        run, number = self._run, self.claimer.claim(state, plan.action, voters)
        attempt = running.attempt if running else number
        agent_log.set_attempt(attempt)
        self.retry(f"preparing {run.checkpoints}", partial(shared.fence, run.checkpoints, number))
        if self.context:
            self.context = replace(self.context, attempt=attempt, claim=number, recovery=state)
        else:
            record = self.open_record(number)
            storage_parts = self._waiter, self._leader.outages, self._leader.exclusions
            self.context = Context(run, self._config, self._nodes, record, attempt, number, state, *storage_parts)
        return self.context

    def _expect_attempt(self, number: int) -> None:
        """Gives the record the number about to be claimed, so that it does not take the claim for a rival's."""
        if self.context:
            self.context.record.attempt = number

    def open_record(self, attempt: int) -> Record:
        on_event, rewind = self._config.recovery.on_event, self._config.resolved.rewind
        opening = partial(Record, self._run, self._term.job, attempt, on_event, self._waiter, rewind)
        record = self.retry(f"reading the record in {self._run.path}", opening)
        record.share = partial(handover.share, self._nodes, self._term.node)
        self._leader.storage_watch.attach(record, self._unwritten)
        return record

    def _announce_job(self, record: Record, nodes: tuple[str, ...]) -> None:
        text = f"Job {self._allocation.id or self._term.job} has started on {units.show_names(nodes)}."
        record.event("job_started", text, job=self._term.job, since=_AGENT_STARTED)

    def _start_watching(self, context: Context, assembly: Assembly) -> None:
        self._alarms.start(context.record, self._leader.exclusions)
        self._leader.services.start(context, self._term.job, self._allocation)
        for node in context.recovery.active:
            if objection := assembly.tolerated.get(node):
                context.record.event("warning", f"Using {node}, since there is no other node, though {objection}.")

    def await_commit_hook(self) -> bool:
        """Waits for the pending calls of `checkpoint.on_commit`. Returns False if the job has to end first."""
        return self._leader.services.await_commit_hook(lambda: bool(self._alarms.warning))


def _log_decision(failure: Failure, state: RecoveryState, plan: Plan) -> None:
    log.info(
        "Failure of kind %s after step %d, with evidence against %s.", failure.kind, failure.step, list(failure.nodes)
    )
    strikes = dict(Counter(node for node, _ in state.strikes))
    log.info(
        "Failures since the last new step: %d. Strikes: %s. Spares left: %s.",
        len(state.failures),
        strikes,
        list(state.spares),
    )
    log.info("Decided on %s, excluding %s and releasing %s.", plan.action, list(plan.exclude), list(plan.release))
