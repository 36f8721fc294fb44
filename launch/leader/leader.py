"""The leader's loop: runs attempts until the run is finished, stopped, handed on to a new job, or has failed.

After any failure the leader first claims the next attempt, and only then writes or blames anything.
"""

import logging
import socket
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from keepstep.checkpoint import shared
from keepstep.errors import RunError, UserError
from keepstep.protocol import messages
from keepstep.run import files, journal, storage
from keepstep.run.files import JsonDict
from keepstep.utils import clock
from launch import schedulers
from launch.leader import actions, handover, node_test, preflight
from launch.leader.actions import JobEnd
from launch.leader.alarms import Alarms
from launch.leader.attempt import Attempt
from launch.leader.claiming import Claimer
from launch.leader.context import Context
from launch.leader.exclusion_list import ExclusionList
from launch.leader.nodes import Nodes, Urgent
from launch.leader.outages import Outages
from launch.leader.record import Record
from launch.leader.rendezvous import Assembly, Rendezvous
from launch.leader.roster import Roster
from launch.leader.script_attempt import ScriptAttempt
from launch.leader.services import Services
from launch.leader.spare_checks import SpareChecks
from launch.leader.term import Outvoted, Term
from launch.leader.watch.nodes import Departure
from launch.leader.watch.storage import StorageWatch
from launch.monitoring import goodput
from launch.records import agent_log, claims, exclusions, jobs, rewinds
from launch.recovery import policy
from launch.recovery.policy import Failure, Plan, RecoveryState
from trainer.config import Config
from trainer.config.dims import node_unit
from trainer.folder import RunFolder

log = logging.getLogger(__name__)

T = TypeVar("T")

_AGENT_STARTED = time.time()


class Leader:
    def __init__(self, run: RunFolder, config: Config, term: Term, listener: socket.socket) -> None:
        self._run, self._config, self._term = run, config, term
        self._allocation = schedulers.allocation(config.launcher)
        self._nodes, self._waiter = Nodes(config.node_timeout), storage.Waiter()
        self._claimer = Claimer(run, term, self._nodes, self._allocation, self._waiter, self._expect_attempt)
        self._alarms = Alarms(run, config, term.job, self._allocation, self._nodes.wake)
        self._outages = Outages(term.node, config.node_timeout, self._waiter)
        self._storage_watch = StorageWatch(run, config, term.node, self._nodes, self._outages)
        has_other_nodes = config.launcher.nodes + config.launcher.spares > 1
        self._may_blame = has_other_nodes or schedulers.get(config.launcher.kind).has_queue
        self._context: Context | None = None
        self._services = Services()
        self._spare_checks = SpareChecks(config, self._nodes, self._alarms.nodes)
        self._unwritten: list[JsonDict] = []  # the last leader's rows and events
        self._exit_lock = threading.Lock()  # a leader either resigns or ends the job
        self._is_ending = False
        self._has_steps = True  # false for a script that has reported none
        self.resigned = False  # its thread may hang on storage from then on
        self.resigned_on_error = False
        self.has_left = False  # it takes no more connections
        self._nodes.serve(listener, run.secret(), self._hear)

    def withdraw(self) -> None:
        """Closes the listener without leading, because another node has won the election."""
        self._nodes.close()

    def lead(self) -> None:
        self._exclusions = ExclusionList(exclusions.file_of(self._run, self._config))
        self._storage_watch.start(self._resign)
        try:
            try:
                self._finish(self._run_job())
            except Outvoted as reason:
                log.info("This leader stands down, since %s.", reason)
                self._stand_down()
        except storage.Cancelled:  # it has resigned
            pass
        except Exception:  # no end could be recorded, and the agents must not wait for one
            log.exception("The leader has failed, and could not record that.")
            self._alarms.close()
            self._nodes.end_job("failed")
        finally:
            self._storage_watch.close()
            self._exclusions.close()
            self._services.stop_acting()

    def _run_job(self) -> JobEnd | None:
        """Returns None if this node has to leave, and another goes on leading."""
        run, config = self._run, self._config
        rendezvous = Rendezvous(run, config, self._term, self._nodes, self._waiter, self._exclusions)
        try:
            if config.resolved.check_only:
                present, absent = rendezvous.gather()
                preflight.full(run, config, self._nodes, present, list(absent))
                return JobEnd("finished", "Checked.")
            assembly = rendezvous.take_over() if self._term.last_leader else None
            return self._run_attempts(assembly or rendezvous.new_round(self._may_blame, self._outages.affected))
        except (Outvoted, storage.Cancelled):
            raise
        except (RunError, UserError) as error:
            return JobEnd("failed", str(error))
        except Exception as error:
            if isinstance(error, OSError) and self._term.may_resign and not config.resolved.check_only:
                log.info("The leader resigns after this error.", exc_info=True)
                self.resigned_on_error, self._is_ending = True, False
                self._resign(f"The leader on {self._term.node} met an error ({error})")
                raise storage.Cancelled from error
            return JobEnd("failed", f"The leader raised {error!r}", traceback.format_exc())

    def _run_attempts(self, assembly: Assembly) -> JobEnd | None:
        state, failure = assembly.state, assembly.failure
        self._claimer.last_attempt = assembly.last_attempt
        self._alarms.nodes.tolerate(assembly.tolerated)
        self._unwritten = handover.unwritten(self._nodes)
        step, had_gpus, running = self._last_step(), False, assembly.running
        while True:
            if lost := self._lost_nodes(state.roster, step):
                failure = replace(lost, tainted=failure.tainted if failure else None)
            if failure and set(failure.nodes) & set(state.active):
                running = None
            context, plan = self._recover(state, failure, running, assembly)
            if plan.action != "restart":
                self._begin_ending()
                self._services.stop_replenishing(job_ends=True)
                return actions.leave(context, plan, self._alarms)
            self._nodes.set_roster(context.recovery.roster, before=state.roster)
            if self._term.node not in context.recovery.roster:
                return None

            script = self._config.script_name
            roster = Roster(context, self._alarms, self._claimer, self._spare_checks, self._limits, self._change_roster)
            attempt = (
                ScriptAttempt(context, self._alarms, roster)
                if script
                else Attempt(context, self._alarms, roster, had_gpus)
            )
            failure, step = attempt.run(running), attempt.step
            state, running = roster.state, None
            context = replace(context, recovery=state)
            had_gpus |= attempt.device == "cuda"
            if failure:
                failure = node_test.after_failure(context, failure, had_gpus, self._may_blame)
            self._has_steps |= context.record.last_step > 0
            is_complete = attempt.is_complete and self._await_commit_hook()  # else another job makes the last calls
            if is_complete and attempt.target_met is not None:
                return actions.target_met(context, step, attempt.target_met)
            if is_complete:
                return JobEnd("finished", f"Finished at step {step}." if self._has_steps else f"{script} has finished.")
            only_grows = roster.can_grow and not self._alarms.cause(state.roster)
            if attempt.done and not failure and not only_grows:
                failure = self._alarms.after_save(step, state.roster)
                if not failure:
                    where = f"at step {step}" if self._has_steps else script
                    return JobEnd("stopped", f"Stopped {where}: {self._alarms.stop}.")

    def _recover(
        self, known: RecoveryState, failure: Failure | None, running: messages.Running | None, assembly: Assembly
    ) -> tuple[Context, Plan]:
        """Decides on the next attempt, claims it, and records why. If the workers are `running`, only spares leave."""
        state, plan = known, Plan("restart", "")
        if failure:
            decide = policy.drop_spares if running else policy.decide
            state, plan = decide(known, failure, self._limits(), time.time())
            _log_decision(failure, state, plan)
        before_growth = state.active
        if plan.action == "restart" and not running:
            state = policy.grow(state, self._limits())
            if self._allocation.kind != "manual" and self._nodes.are_guests(state.roster):
                plan = replace(
                    plan, action="new_job", text="The job has none of its own nodes left. Moving to a new one."
                )
        is_first = self._context is None
        context = self._claim(state, plan, known.roster, running)
        if is_first and assembly.last_attempt is None:
            self._announce_job(context.record, known.roster)
        if failure:
            self._alarms.nodes.tolerate(plan.exclude)
            (actions.record_lost_spares if running else actions.carry_out)(context, failure, plan)
        if added := state.active[len(before_growth) :]:
            actions.record_growth(context, added)
        if is_first:
            self._start_watching(context, assembly)
        return context, plan

    def _change_roster(self, state: RecoveryState) -> None:
        """Follows a claim that has changed only the spares."""
        assert self._context
        self._context = replace(self._context, recovery=state)
        if self._term.node not in state.roster:
            self._exclusions.flush()
            self._resign(f"{self._term.node} leaves the job", leaves=True)
            raise storage.Cancelled
        self._nodes.set_roster(state.roster)

    def _hear(self, report: Urgent) -> None:
        """Runs on the thread that reads that node's channel, since the leader's own may hang on storage."""
        match report:
            case messages.StorageWait():
                self._outages.hear(report.node, report.problem)
            case messages.SignalReceived() if self._nodes.are_guests([report.node]):
                self._alarms.nodes.dismiss(report.node, Departure(f"{report.node} got {report.name}", is_listed=True))
            case messages.SignalReceived():
                self._alarms.hear_signal(report)
            case messages.Unhealthy():
                self._alarms.nodes.unhealthy(report)

    def _retry(self, what: str, operation: Callable[[], T]) -> T:
        """Repeats an operation on the run folder until its storage works."""
        return self._waiter.retry(what, partial(self._run.while_mounted, operation), final=())

    def _last_step(self) -> int:
        rows = self._retry("reading the metrics", partial(journal.tail, self._run.metrics))
        rows += [entry for entry in self._unwritten if goodput.sort_of(entry) == "step"]
        self._has_steps = bool(rows) or not self._config.script_name
        if not self._has_steps:  # then it counts periods of running time
            return int(self._retry("reading state.json", partial(files.read_json, self._run.state)).get("best_step", 0))
        return rewinds.last_step(rows, self._config)

    def _lost_nodes(self, roster: tuple[str, ...], step: int) -> Failure | None:
        lost = tuple(node for node in roster if node not in self._nodes.members)
        if not lost:
            return None
        cause = f"Lost contact with {', '.join(lost[:8])}"
        return Failure("lost", step, cause, lost, unnoticed=self._config.node_timeout)

    def _limits(self) -> policy.Limits:
        launcher, rules = self._config.launcher, self._config.recovery
        if self._context:
            state = self._context.record.state
        else:
            state = self._retry("reading state.json", partial(files.read_json, self._run.state))
        return policy.Limits(
            nodes=launcher.nodes,
            fewest=min(launcher.nodes, max(launcher.min_nodes or launcher.nodes, state.get("fewest_nodes", 1))),
            max_restarts=rules.max_restarts,
            max_skipped=rules.max_skipped_batches,
            skip_spikes=rules.skip_spikes,
            blames=self._may_blame,
            unit=node_unit(self._config),
            has_steps=self._has_steps,
            is_script=bool(self._config.script_name),
        )

    def _claim(
        self, state: RecoveryState, plan: Plan, voters: tuple[str, ...], running: messages.Running | None
    ) -> Context:
        run, number = self._run, self._claimer.claim(state, plan.action, voters)
        attempt = running.attempt if running else number
        agent_log.set_attempt(attempt)
        self._retry(f"preparing {run.checkpoints}", partial(shared.fence, run.checkpoints, number))
        if self._context:
            self._context = replace(self._context, attempt=attempt, claim=number, recovery=state)
        else:
            record, storage_parts = self._open_record(number), (self._waiter, self._outages, self._exclusions)
            self._context = Context(run, self._config, self._nodes, record, attempt, number, state, *storage_parts)
        return self._context

    def _expect_attempt(self, number: int) -> None:
        """Keeps the record from taking this leader's own claim for another's."""
        if self._context:
            self._context.record.attempt = number

    def _open_record(self, attempt: int) -> Record:
        on_event, rewind = self._config.recovery.on_event, self._config.resolved.rewind
        opening = partial(Record, self._run, self._term.job, attempt, on_event, self._waiter, rewind)
        record = self._retry(f"reading the record in {self._run.path}", opening)
        record.share = partial(handover.share, self._nodes, self._term.node)
        self._storage_watch.attach(record, self._unwritten)
        return record

    def _announce_job(self, record: Record, nodes: tuple[str, ...]) -> None:
        names = ", ".join(nodes[:8]) + (", ..." if len(nodes) > 8 else "")
        text = f"Job {self._allocation.id or self._term.job} has started on {names}."
        record.event("job_started", text, job=self._term.job, since=_AGENT_STARTED)

    def _start_watching(self, context: Context, assembly: Assembly) -> None:
        self._alarms.start(context.record, self._exclusions)
        self._services.start(context, self._term.job, self._allocation)
        for node in context.recovery.active:
            if objection := assembly.tolerated.get(node):
                context.record.event("warning", f"Using {node} for want of others, though {objection}.")

    def _await_commit_hook(self) -> bool:
        """Returns False if the job has to end before `checkpoint.on_commit` has had each checkpoint."""
        return self._services.await_commit_hook(lambda: bool(self._alarms.warning))

    # The three ways out: resigning, finishing, and standing down.

    def _begin_ending(self) -> None:
        """From here on the leader does not resign. Raises Cancelled if it already has."""
        with self._exit_lock:
            if self.resigned:
                raise storage.Cancelled
            self._is_ending = True

    def _resign(self, cause: str, leaves: bool = False) -> None:
        """Has the agents elect another leader. Any thread may call it, since the leader's own may hang on storage."""
        with self._exit_lock:
            if self._is_ending or self.resigned:
                return
            self.resigned = self.has_left = True
        self._nodes.tell_all(messages.GivingWay())  # first, so that nothing that follows kills the workers
        self._alarms.close()
        self._waiter.cancel()
        self._services.stop_acting()
        self._storage_watch.close()
        if self._context:
            self._context.record.event("handover", f"{cause}. Choosing a new leader.", node=self._term.node)
            self._context.record.close()
        else:
            log.warning("%s. Choosing a new leader.", cause)
        if leaves:
            self._nodes.tell(self._term.node, messages.EndJob("dismissed"))
        self._nodes.close()
        self._services.close_exporters(wait=False)

    def _finish(self, end: JobEnd | None) -> None:
        """Records the end of the job, and ends the agents. With no `end`, only this node leaves."""
        if end and end.state in ("stopped", "failed"):
            self._await_commit_hook()
        self._begin_ending()
        self._services.stop_replenishing(job_ends=end is not None)
        self._services.stop_acting()
        self._alarms.close()
        number = self._claimer.last_attempt or self._retry(
            "listing the attempts", partial(claims.latest_number, self._run)
        )
        record = self._context.record if self._context else self._open_record(number)
        if end:
            record.finish()
        if not self._exclusions.flush():
            record.event("warning", f"The new exclusions could not be written: {self._exclusions.problem}")
        if end:
            self._record_end(record, end, number)
            has_lost_nodes = self._has_lost_nodes()
            self._nodes.end_job(end.state)
        else:
            with suppress(OSError):  # other nodes keep the rest for the next leader
                storage.within(self._config.node_timeout, record.flush)
            record.close()
            self.has_left = True
            self._nodes.close()
        self._services.close_exporters(wait=bool(end and end.state in jobs.ENDED))
        record.hook.close()
        scheduler = self._alarms.scheduler
        if (
            end
            and self._allocation.managed
            and (has_lost_nodes or scheduler.status.preempted)
            and not scheduler.requeued
        ):
            self._nodes.wait_until_gone(5)
            self._allocation.cancel()

    def _record_end(self, record: Record, end: JobEnd, attempt: int) -> None:
        with suppress(OSError):  # it is only litter, which the next attempt clears
            shared.clear(self._run.checkpoints, attempt + 1)
        self._storage_watch.await_end_of_outage()
        self._storage_watch.close()
        record.event("new_job" if end.state == "queued" else end.state, end.cause, traceback=end.traceback)
        record.update(state=end.state, cause=end.cause, traceback=end.traceback or None, workers=[], waiting_for=None)
        record.finish()
        record.close()

    def _has_lost_nodes(self) -> bool:
        """A scheduler may then keep the job until it is cancelled."""
        context = self._context
        has_seen_losses = context and (context.lost or set(context.recovery.roster) - self._nodes.members.keys())
        return bool(has_seen_losses or self._term.last_leader)

    def _stand_down(self) -> None:
        self._begin_ending()
        self._alarms.close()
        self._storage_watch.close()
        if self._context:
            self._context.record.close()
        self._services.stop_replenishing(job_ends=False)
        self._services.close_exporters(wait=False)
        self._nodes.end_job("outvoted")
        if self._allocation.managed and not self._others_go_on():
            avoid = (self._context.departed if self._context else []) + self._claimer.missing_voters
            self._allocation.rescue(self._run, self._term.job, "Most of the job's nodes are gone", avoid)

    def _others_go_on(self) -> bool:
        """A minority cannot tell whether it is cut off or the others are dead. If they live, state.json changes."""
        read_state = partial(self._retry, "reading state.json", partial(files.read_json, self._run.state))
        timeout, before, writable_since = self._config.node_timeout, read_state(), clock.now()
        while read_state() == before:
            try:
                storage.within(timeout, partial(storage.try_writing, self._run.jobs))
            except OSError:  # then the others could not change it either
                writable_since = clock.now()
            if clock.since(writable_since) > 4 * timeout:
                return False
            time.sleep(0.5)
        return True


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
