"""The life cycle of one leader: it runs the loop of attempts, and then ends in one of three ways.

It *finishes* when the job ends or its own node has to leave. It *resigns* to let the agents elect another leader, as
when its node loses the storage. It *stands down* when it is outvoted: it has lost most of the nodes, or another leader
or job has taken over the run.
"""

import logging
import socket
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial

from keepstep.checkpoint import shared
from keepstep.errors import RunError, UserError
from keepstep.launch import schedulers
from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.attempts.actions import JobEnd
from keepstep.launch.leader.background.services import Services
from keepstep.launch.leader.checkpoints import uploads
from keepstep.launch.leader.health import full_check
from keepstep.launch.leader.loop import Loop
from keepstep.launch.leader.rendezvous import Rendezvous
from keepstep.launch.leader.state.exclusion_list import ExclusionList
from keepstep.launch.leader.state.nodes import Nodes, Urgent
from keepstep.launch.leader.state.outages import Outages
from keepstep.launch.leader.state.record import Record
from keepstep.launch.leader.succession.term import Outvoted, Term
from keepstep.launch.leader.watch.alarms import Alarms
from keepstep.launch.leader.watch.departures import Departure
from keepstep.launch.leader.watch.storage import StorageWatch
from keepstep.launch.records import claims, exclusions, jobs, state
from keepstep.launch.schedulers.base import BatchJob
from keepstep.protocol import messages
from keepstep.run import storage
from keepstep.run.folder import RunFolder

log = logging.getLogger(__name__)


class Leader:
    def __init__(self, run: RunFolder, config: LaunchConfig, term: Term, listener: socket.socket) -> None:
        self._run, self._config, self._term = run, config, term
        self.allocation = schedulers.allocation(config.launcher)
        self.nodes, self.waiter = Nodes(config.node_timeout), storage.Waiter()
        self.alarms = Alarms(run, config, term.job, self.allocation, self.nodes.wake)
        self.outages = Outages(term.node, config.node_timeout, self.waiter)
        self.storage_watch = StorageWatch(run, config, term.node, self.nodes, self.outages)
        self.services = Services()
        self._loop = Loop(run, config, term, self)
        self._exit_lock = threading.Lock()  # a leader either resigns or ends the job
        self._is_ending = False
        self.resigned = False  # once this is True, do not wait for the leader's thread, which may hang on storage
        self.resigned_on_error = False
        self.has_left = False  # True once this leader accepts no more connections
        self.nodes.serve(listener, run.secret(), self._hear, self.alarms.nodes.forget)

    def withdraw(self) -> None:
        """Closes the listener without leading, because another node has won the election."""
        self.nodes.close()

    def lead(self) -> None:
        self.exclusions = ExclusionList(exclusions.file_of(self._run, self._config))
        self.storage_watch.start(self.resign)
        try:
            try:
                self._finish(self._run_job())
            except Outvoted as reason:
                log.info("This leader stands down, since %s.", reason)
                self._stand_down()
        except storage.Cancelled:  # this leader has resigned
            pass
        except Exception:  # no end could be recorded, and the agents must not wait for one
            log.exception("The leader has failed, and could not record that.")
            self.alarms.close()
            self.nodes.end_job("failed")
        finally:
            self.storage_watch.close()
            self.exclusions.close()
            self.services.stop_acting()

    def _run_job(self) -> JobEnd | None:
        """Runs the rendezvous and the attempts. Returns None if this node has to leave, and another will lead."""
        run, config = self._run, self._config
        rendezvous = Rendezvous(run, config, self._term, self.nodes, self.waiter, self.exclusions)
        try:
            if config.resolved.check_only:
                present, absent = rendezvous.gather()
                full_check.run(run, config, self.nodes, present, list(absent))
                return JobEnd("finished", "Checked.")
            assembly = rendezvous.take_over() if self._term.last_leader else None
            return self._loop.run(assembly or rendezvous.new_round(self._loop.may_blame, self.outages.affected))
        except (Outvoted, storage.Cancelled):
            raise
        except (RunError, UserError) as error:
            return JobEnd("failed", str(error))
        except Exception as error:
            if isinstance(error, OSError) and self._term.may_resign and not config.resolved.check_only:
                log.info("The leader resigns after this error.", exc_info=True)
                self.resigned_on_error, self._is_ending = True, False
                self.resign(f"The leader on {self._term.node} met an error ({error})")
                raise storage.Cancelled from error
            return JobEnd("failed", f"The leader raised {error!r}", traceback.format_exc())

    def _hear(self, report: Urgent) -> None:
        """Handles an urgent report.

        It runs on the thread that reads the sender's channel, since the leader's thread may hang on storage.
        """
        match report:
            case messages.StorageWait():
                self.outages.hear(report.node, report.problem)
            case messages.SignalReceived() if self._concerns_one_node(report):
                cause = f"{report.node} got {report.name}"
                self.alarms.nodes.dismiss(report.node, Departure(cause, is_listed=True, is_signalled=True))
            case messages.SignalReceived():
                self.alarms.hear_signal(report)
            case messages.Unhealthy():
                self.alarms.nodes.unhealthy(report)

    def _concerns_one_node(self, signal: messages.SignalReceived) -> bool:
        return self.nodes.are_guests([signal.node]) or (self.allocation.replaces_nodes and signal.name == "SIGTERM")

    # The three ways out: resigning, finishing, and standing down.

    def begin_ending(self) -> None:
        """From here on the leader does not resign. Raises Cancelled if it already has."""
        with self._exit_lock:
            if self.resigned:
                raise storage.Cancelled
            self._is_ending = True

    def resign(self, cause: str, leaves: bool = False) -> None:
        """Has the agents elect another leader. Any thread may call it, since the leader's own may hang on storage."""
        with self._exit_lock:
            if self._is_ending or self.resigned:
                return
            self.resigned = self.has_left = True
        self.nodes.tell_all(messages.GivingWay())  # first, so that nothing that follows kills the workers
        self.alarms.close()
        self.waiter.cancel()
        self.services.stop_acting()
        self.storage_watch.close()
        if self._loop.context:
            self._loop.context.record.event("handover", f"{cause}. Choosing a new leader.", node=self._term.node)
            self._loop.context.record.close()
        else:
            log.warning("%s. Choosing a new leader.", cause)
        if leaves:
            self.nodes.tell(self._term.node, messages.EndJob("dismissed"))
        self.nodes.close()
        self.services.close_exporters(wait=False)

    def _finish(self, end: JobEnd | None) -> None:
        """Records the end of the job, and ends the agents. With no `end`, only this node leaves."""
        if end and end.state in ("stopped", "failed"):
            self._loop.await_commit_hook()
        if end and not self._await_uploads(end):
            end = replace(end, cause=f"{end.cause} The upload has failed: `keepstep resume` repeats it.")
        self.begin_ending()
        self.services.stop_replacing(job_ends=end is not None)
        self.services.stop_acting()
        self.alarms.close()
        number = self._loop.claimer.last_attempt or self._loop.retry(
            "listing the attempts", partial(claims.latest_number, self._run)
        )
        record = self._loop.context.record if self._loop.context else self._loop.open_record(number)
        if end:
            record.finish()
        if not self.exclusions.flush():
            record.event("warning", f"The new exclusions could not be written: {self.exclusions.problem}")
        if end:
            self._record_end(record, end, number)
            self.services.upload_records()
            has_lost_nodes = self._has_lost_nodes()
            self.nodes.end_job(end.state)
        else:
            with suppress(OSError):  # other nodes keep the unwritten entries for the next leader
                storage.within(self._config.node_timeout, record.flush)
            record.close()
            self.has_left = True
            self.nodes.close()
        self.services.close_exporters(wait=bool(end and end.state in jobs.ENDED))
        record.hook.close()
        scheduler = self.alarms.scheduler
        may_stay_allocated = end and (has_lost_nodes or scheduler.status.preempted)
        if isinstance(self.allocation, BatchJob) and may_stay_allocated and not scheduler.requeued:
            self.nodes.wait_until_gone(5)
            self.allocation.cancel()

    def _await_uploads(self, end: JobEnd) -> bool:
        """Waits for the last uploads if the run has ended. Returns False if they failed.

        If the run is to continue, the uploads are left to the next job or round. But if all pods of a Kubernetes Job
        are being terminated, this waits for one try, since they may never come back.
        """
        if end.state in jobs.ENDED:
            return self.services.await_uploads(uploads.PATIENCE_SECONDS, self._has_sigterm)
        members = self.nodes.members
        if self.allocation.replaces_nodes and len(self.alarms.nodes.signalled(members)) == len(members):
            self.services.await_uploads(0, self._has_sigterm)
        return True

    def _has_sigterm(self) -> bool:
        return self.alarms.has_sigterm or bool(self.alarms.nodes.signalled(self.nodes.members))

    def _record_end(self, record: Record, end: JobEnd, attempt: int) -> None:
        with suppress(OSError):  # these are only leftover staging files, which the next attempt clears
            shared.clear(self._run.checkpoints, attempt + 1)
        self.storage_watch.await_end_of_outage()
        self.storage_watch.close()
        record.event("new_job" if end.state == "queued" else end.state, end.cause, traceback=end.traceback)
        record.update(state=end.state, cause=end.cause, traceback=end.traceback or None, workers=[], waiting_for=None)
        record.finish()
        record.close()

    def _has_lost_nodes(self) -> bool:
        """Whether the job may have lost a node. A scheduler may keep such a job allocated until it is cancelled."""
        context = self._loop.context
        has_seen_losses = context and (context.lost or set(context.recovery.roster) - self.nodes.members.keys())
        return bool(has_seen_losses or self._term.last_leader)

    def _stand_down(self) -> None:
        self.begin_ending()
        self.alarms.close()
        self.storage_watch.close()
        if self._loop.context:
            self._loop.context.record.close()
        self.services.stop_replacing(job_ends=False)
        self.services.close_exporters(wait=False)
        self.nodes.end_job("outvoted")
        if isinstance(self.allocation, BatchJob) and not self._others_go_on():
            avoid = (self._loop.context.departed if self._loop.context else []) + self._loop.claimer.missing_voters
            self.allocation.rescue(self._run, self._term.job, "Most of the job's nodes are gone", avoid)

    def _others_go_on(self) -> bool:
        """Whether another leader is still updating state.json.

        A leader with a minority of the nodes has no other way to tell whether it is cut off or the others are dead.
        """
        retry = partial(self._loop.retry, "reading state.json")
        return state.is_kept_up(self._run, self._config.node_timeout, retry)
