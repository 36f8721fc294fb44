"""One attempt: starts the workers, follows them to their end, and describes any failure for `recovery.policy`."""

import logging
import math
import queue
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from keepstep.launch.leader.attempts.mismatch_handler import MismatchHandler
from keepstep.launch.leader.attempts.ranks import Ranks
from keepstep.launch.leader.attempts.reports import Reports, Routine
from keepstep.launch.leader.attempts.roster import Roster
from keepstep.launch.leader.checkpoints import proof
from keepstep.launch.leader.checkpoints.resume import ResumePoint
from keepstep.launch.leader.checkpoints.saves import Saves
from keepstep.launch.leader.state.context import Context
from keepstep.launch.leader.state.nodes import NodeLost
from keepstep.launch.leader.state.outages import ALONE_SECONDS, ALONE_WITH_SPARE_SECONDS
from keepstep.launch.leader.watch.alarms import Alarms
from keepstep.launch.leader.watch.departures import Departure
from keepstep.launch.recovery import diagnosis, policy
from keepstep.launch.recovery.policy import Failure
from keepstep.protocol import messages
from keepstep.utils import clock, units

log = logging.getLogger(__name__)

_GRACE_SECONDS = 0.5  # a collective's error may only follow from another worker's death, whose report is on its way
_LOOK_SECONDS = 1  # the longest time between two checks of the watchdog and the storage
_MOST_PAUSE_SECONDS = 60  # the longest backoff before a restart after storage errors


class Attempt:
    def __init__(self, context: Context, alarms: Alarms, roster: Roster, needs_gpus: bool = False) -> None:
        self._roster, self._needs_gpus = roster, needs_gpus
        self._context, self._alarms, self._nodes, self._record = context, alarms, context.nodes, context.record
        self._active = context.recovery.active
        self._per_node = context.config.resolved.procs_per_node
        self._saves, self._reports = Saves(context, lambda: roster.state), Reports(context)
        self._mismatches = MismatchHandler(context, roster)
        # Stays None for workers adopted from the previous leader, which have already loaded their state.
        self._resume: ResumePoint | None = None
        rules = context.config.recovery
        self._stragglers = diagnosis.Stragglers(rules.slow_factor, units.seconds(rules.slow_after), context.ranks)
        self.device = ""  # the device type, such as "cuda", once the workers have reported it
        self._is_stopping = False
        self._ranks, self._traits = Ranks(context), context.config.workload.traits
        self._hang_timeout = None if rules.hang_timeout == "auto" else units.seconds(rules.hang_timeout)
        self._step = max(0, context.recovery.best_step)
        self.target_met: float | None = None  # the held-out loss, if it has met `eval.target_loss`

    @property
    def step(self) -> int:
        """The last finished step.

        For a script that reports no steps, this is the number of `script.progress_after` periods for which it has run.
        """
        return self._step if self._ranks.has_steps or self._ranks.are_attached else self._ranks.periods

    @property
    def done(self) -> bool:
        """The workers have ended, and have saved their last step."""
        return self._ranks.are_done

    @property
    def is_complete(self) -> bool:
        return self._ranks.have_finished(self._is_stopping)

    def run(self, running: messages.Running | None = None) -> Failure | None:
        """Runs the attempt to its end, and returns the failure that ended it, if any.

        If it returns None and `done` is False, then a node was lost, the checkpoint is corrupt, or another leader has
        taken over. `running` describes the workers to adopt, if the previous leader has left them training.
        """
        if not running and (unfit := self._halt() or self._await_storage()):  # an earlier leader may have left workers
            return unfit
        try:
            self._roster.assign_holders()
            if running:
                self._adopt(running)
            else:
                self._start()
            failure = self._follow() or (self._mismatches.after_save if self.done else None)
        except NodeLost:  # the leader's loop finds out which node
            failure = None
        finally:
            self._saves.abandon()
            self._roster.close()
            unkillable = self._halt()
            for _ in range(self._nodes.inbox.qsize()):  # record the workers' last metrics and events
                message = self._nodes.inbox.get()
                if isinstance(message, messages.StepDone | messages.StepAhead | messages.Event):
                    self._note(message)
        if self.is_complete:
            self._ranks.warn_of_unused_tiers()
        return policy.superseding(unkillable, failure) if unkillable else failure

    def _adopt(self, running: messages.Running) -> None:
        log.info("Going on with the workers of attempt %d.", running.attempt)
        self._step, self.device = self._record.last_step, running.device
        if not self._ranks.has_steps:
            self._ranks.begin_period()
        for node in self._active:
            self._nodes.tell(node, messages.Adopt(self._context.claim))

    def _start(self) -> None:
        context, recovery, state = self._context, self._context.recovery, self._record.state
        self._resume = resume = ResumePoint(context)
        self._step, replicated = resume.step, resume.replicated
        self._ranks.has_steps |= resume.manifest is not None
        log.info("Starting %d ranks on %s, after step %d.", context.ranks, ", ".join(self._active), self.step)
        dispute = recovery.dispute
        start = messages.StartTraining(
            attempt=context.attempt,
            ranks=context.ranks,
            first_rank=0,
            run_id=context.run.id,
            nodes=len(self._active),
            resuming=resume.manifest is not None,
            newest_slot=resume.slot,
            last_saves=resume.last_saves(),
            copy_seconds=state["copy_seconds"],
            seconds_run=self._record.trained_seconds,
            restarts=state["restarts"],
            losses=self._record.losses(resume.step),
            suspect=recovery.suspect_batch,
            skipped=list(recovery.skipped),
            accepted=list(recovery.accepted),
            expected=asdict(resume.expected),
            needs_gpus=self._needs_gpus,
            replicated=replicated,
            replicated_slot=replicated and resume.catalog.slot(replicated),
            trusted_step=resume.trusted_step,
            disputed_step=dispute.step if dispute and dispute.ranks == context.ranks else None,
            script_began=state["script_began"],
            attaches=state["attaches"],
        )
        for position, node in enumerate(self._active):
            self._nodes.tell(node, replace(start, first_rank=position * self._per_node))

    def _follow(self) -> Failure | None:
        self._watchdog = self._new_watchdog()
        doubtful: list[Failure] = []  # failures that may be mere symptoms of another failure
        grace_ends = math.inf
        self._nodes.wake()  # an alarm may be older than this attempt
        while not self.done:
            # Update the roster before reading a message. A change needs a claim, which can be slow, and the watchdog
            # must see the messages that arrive meanwhile.
            if not (self._is_stopping or doubtful or self._alarms.is_deposed):
                self._roster.update(self.step, self._needs_gpus or self.device == "cuda")
                if self._roster.can_grow:
                    self._stop_if_alarmed()
            message = self._next_message(min(grace_ends, self._watchdog.deadline))
            self._watchdog.excuse(max(clock.last_pause().end, self._context.outages.excused_until()))
            self._keep_time()
            if unfit := self._node_without_storage():
                return unfit
            match message:
                case None:
                    if time.monotonic() >= min(grace_ends, self._watchdog.deadline):
                        return diagnosis.first_cause(doubtful) if doubtful else self._hang(self._watchdog.since)
                case messages.Disconnected() if message.node in self._roster.needed:
                    return None
                case messages.Disconnected():
                    self._roster.note_lost(message.node)
                case messages.Wake():
                    if self._alarms.is_deposed:
                        return None
                    self._stop_if_alarmed()
                case messages.NodeSample():
                    self._record.sample(message.node, message.values)
                case _ if message.attempt != self._context.attempt:  # from an earlier attempt or a dismissed node
                    pass
                case messages.CheckpointCorrupt() if self._resume:
                    # A lost spare may have had a good copy.
                    if self._nodes.members.keys() >= set(self._roster.state.roster):
                        self._resume.mark_corrupt(message.cause)
                    return None
                case messages.WorkerStopped():
                    if message.seconds > self._watchdog.allowance_when_stopped:
                        return self._hang(time.monotonic() - message.seconds)
                case messages.AnomalyFound():
                    return diagnosis.anomaly(message, self.step, self._active, self._per_node)
                case messages.ResumeChecked():
                    has_loaded = not self._resume or self._resume.manifest is not None
                    if failure := proof.note_verdict(self._context, message, self.step, has_loaded):
                        return failure
                case messages.Mismatch():
                    if message.rank == 0 and (failure := self._mismatches.hear(message)):
                        return failure
                case messages.SaveRaised():
                    return Failure("bug", self.step, f"A save raised {message.cause}", (), message.traceback)
                case messages.WorkerDied() | messages.WorkerError():
                    self._stop_if_alarmed()  # the scheduler's own SIGTERM may have ended this worker
                    if self._ranks.note_exit(message, self._is_stopping):
                        continue
                    failure = self._worker_failure(message)
                    log.info("Classified as %s: %s.", failure.kind, failure.cause)
                    if failure.kind != "unknown" and "SIGABRT" not in failure.cause:
                        return failure
                    doubtful.append(failure)
                    grace_ends = min(grace_ends, time.monotonic() + _GRACE_SECONDS)
                case _:
                    self._note(message)
        return None

    def _new_watchdog(self) -> diagnosis.Watchdog:
        if self._ranks.are_attached:
            return diagnosis.Watchdog(self._hang_timeout, time.monotonic())
        # Before it attaches, a script may take as long as it needs to load, however short its steps are.
        return diagnosis.SilenceWatchdog(None if self._ranks.has_steps else self._hang_timeout, time.monotonic())

    def _keep_time(self) -> None:
        self._ranks.keep_time()
        if self._is_stopping and not self._ranks.are_saving:
            self._watchdog.excuse(time.monotonic())  # a script may save in silence
            self._ranks.await_exits()

    def _next_message(self, deadline: float) -> messages.Report | None:
        try:
            return self._nodes.inbox.get(timeout=max(0, min(deadline - time.monotonic(), _LOOK_SECONDS)))
        except queue.Empty:
            return None

    def _note(self, message: messages.Report) -> None:
        """Handles a message that does not end the attempt."""
        match message:
            case messages.PhaseBegun():
                self._watchdog.mark(message.phase, time.monotonic())
            case messages.ComputePace():
                slow = self._stragglers.report(message.step, message.node, message.seconds, time.monotonic())
                for node, ratio in slow.items():
                    cause = f"{node} computes {ratio:.1f} times as long as the others"
                    self._alarms.nodes.slow(node, cause, self._roster.state)
            case messages.SnapshotReady():
                self._saves.snapshot_ready(message)
            case messages.Attached():
                self.device = message.device
                self._ranks.note_attached(message.rank)
                if self._ranks.are_attached:
                    self._watchdog = self._new_watchdog()
            case messages.OutputSeen():
                if not self._ranks.are_attached:
                    self._watchdog.excuse(time.monotonic())
            case messages.StoreOpened():
                if not self._ranks.has_steps:
                    self._ranks.note_started()
                self.device = message.device
                self._nodes.tell_all(messages.StoreAddress(message.address))
            case messages.NodeNeedsCheckpoint() if self._resume:
                self._resume.answer(message)
            case messages.StateLoaded():
                if self._resume:
                    self._resume.loaded(message, self.device)
            case messages.TrainingDone():
                self._step, self.target_met = message.step, message.target_met
                self._ranks.note_saved(message.rank, message.final)
            case _ if isinstance(message, Routine):
                if isinstance(message, messages.StepDone):
                    self._step = message.step
                self._reports.take(message)
            case _:
                log.warning("An attempt does not expect %s.", message)

    def _stop_if_alarmed(self) -> None:
        growth = "more nodes can train" if self._roster.can_grow else None
        if not self._is_stopping and (cause := self._alarms.cause(self._roster.needed) or growth):
            self._is_stopping = True
            how = "Saving at the end of this step" if self._ranks.are_attached else "Sending the script SIGTERM"
            self._record.event("stopping", f"{how}: {cause}.")
            self._nodes.tell_all(messages.SaveAndStop(self._alarms.sigterm_is_coming))

    def _halt(self) -> Failure | None:
        """Kills all workers. Waits for any that hang on storage."""
        while True:
            replies = self._nodes.poll(self._roster.state.roster, messages.Halt())
            if stuck := tuple(node for node, reply in replies.items() if reply.unkillable):
                return Failure("unfit", self.step, f"A worker on {', '.join(stuck)} outlived SIGKILL", stuck)
            if not any(reply.waiting for reply in replies.values()):
                return None
            if unfit := self._node_without_storage():
                return unfit

    def _await_storage(self) -> Failure | None:
        """If the last failure was a storage error, backs off exponentially, and waits for that node's storage."""
        failures = self._context.recovery.failures
        if not failures or failures[-1].kind != "storage":
            return None
        errors = sum(failure.kind == "storage" for failure in failures)
        time.sleep(min(2 ** (errors - 1), _MOST_PAUSE_SECONDS))
        while failures[-1].where in self._context.outages.waiting():
            if unfit := self._node_without_storage():
                return unfit
            time.sleep(0.2)
        return None

    def _node_without_storage(self) -> Failure | None:
        """Returns a failure if a needed node has long been without storage while the others have it.

        The node must also fail a probe, since it may only be waiting for one damaged file. A spare in this state is
        dismissed, and the attempt continues.
        """
        outages, state = self._context.outages, self._roster.state
        seconds = min(ALONE_SECONDS, ALONE_WITH_SPARE_SECONDS) if state.spares else ALONE_SECONDS
        for node, problem in outages.alone_for_too_long(self._nodes.roster, seconds).items():
            probe = self._probe(node)
            if probe.reading or probe.writing:
                cause = f"{node} alone has had no storage for {units.show_seconds(seconds)} ({problem})"
                if node in self._roster.needed:
                    return Failure("unfit", self.step, cause, (node,))
                self._alarms.nodes.dismiss(node, Departure(cause))
            outages.start_again(node)
        return None

    def _probe(self, node: str) -> messages.ProbeResult:
        return self._nodes.poll([node], messages.ProbeStorage()).get(node, messages.ProbeResult(None, None))

    def _worker_failure(self, message: messages.WorkerDied | messages.WorkerError) -> Failure:
        node, step, traceback = message.node, self.step, ""
        cause = f"Rank {message.rank} on {node} {message.cause}"
        if isinstance(message, messages.WorkerError):
            cause = f"Rank {message.rank} on {node} raised {message.cause}"
            step, traceback = message.step or step, message.traceback
        kind = diagnosis.kind_of(message.cause, raised=isinstance(message, messages.WorkerError))
        # A storage outage can also appear as a missing module or file, or as SIGBUS on a memory-mapped file.
        if (kind == "bug" or "SIGBUS" in cause) and (problem := self._probe(node).reading):
            kind, cause = "storage", f"{cause}, while its storage was out ({problem})"
        if "SIGTERM" in message.cause:  # the signal came from outside, so it is no evidence against the node
            kind = "unknown"
        suspects = (node,) if kind in ("crash", "memory") else ()
        may_be_local = (
            kind == "storage" or diagnosis.is_about_a_file(cause) or (kind == "bug" and self.device == "cuda")
        )
        where = node if may_be_local else ""
        return Failure(kind, step, cause, suspects, traceback, where=where)

    def _hang(self, since: float) -> Failure:
        """Finds the ranks that are stuck, as opposed to those that wait for them."""
        how = self._describe_hang(time.monotonic() - since)
        self._reports.is_late = True
        replies = self._nodes.ask(dict.fromkeys(self._active, messages.Diagnose()))
        positions = {rank: position for reply in replies.values() for rank, position in reply.positions}
        log.info("There has been %s. The positions of the ranks that answer: %s.", how, positions)
        stuck = self._stuck_ranks(positions)
        nodes = tuple(dict.fromkeys(self._active[rank // self._per_node] for rank in stuck))
        who = (
            f"Rank {', '.join(map(str, stuck[:8]))} on {units.show_names(nodes)} is stuck"
            if stuck
            else "All ranks wait"
        )
        cause = f"{who}: {how} (each rank's stack is in its log)"
        return Failure("hang", self.step, cause, nodes, unnoticed=time.monotonic() - since)

    def _stuck_ranks(self, positions: Mapping[int, Sequence[int]]) -> list[int]:
        if self._traits.run_in_lockstep:
            return diagnosis.stuck_ranks(positions, self._context.ranks)
        # A rank that is behind may be doing its own work, such as a save. So a rank is stuck only if it does not
        # answer.
        return [rank for rank in range(self._context.ranks) if rank not in positions and rank not in self._ranks.exited]

    def _describe_hang(self, seconds: float) -> str:
        if not self._ranks.are_attached:
            return f"no output for {seconds:.0f} s"
        text = f"no progress for {seconds:.0f} s in the {self._watchdog.phase} phase"
        if self._watchdog.phase == "step" and not self._traits.run_in_lockstep:
            text += "; work that may take so long belongs in `session.section`"
        return text
