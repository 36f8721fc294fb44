"""An attempt of a user's script. It ends when the script's processes exit.

Once the script has called `keepstep.attach`, it reports steps and saves as the built-in trainer does. Without that it
keeps its own checkpoints, and is stopped by SIGTERM. `step` then counts the periods of `script.progress_after` for
which it has run, and recovery takes each for progress.
"""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from keepstep.protocol import messages
from keepstep.utils import clock, units
from launch import processes
from launch.leader.alarms import Alarms
from launch.leader.attempt import Attempt
from launch.leader.context import Context
from launch.leader.roster import Roster
from launch.recovery import diagnosis
from launch.recovery.policy import Failure
from trainer.config import Checkpoint

log = logging.getLogger(__name__)

_ATTACH_SECONDS = 300


class ScriptAttempt(Attempt):
    def __init__(self, context: Context, alarms: Alarms, roster: Roster) -> None:
        super().__init__(context, alarms, roster)
        self._rules = context.config.script
        self._has_steps = context.record.last_step > 0  # so the script attaches, though it may not have yet
        if not self._has_steps:
            self.step = context.record.state["best_step"]
        self._attached: set[int] = set()  # ranks
        self._first_attached_at = math.inf
        self._saved: dict[int, bool] = {}  # the ranks whose last step is in shared storage, and whether it is final
        self._exited: set[int] = set()
        self._timed_out = False
        self._period_began = math.inf
        self._stop_began = math.inf

    @property
    def _is_attached(self) -> bool:
        return len(self._attached) == self._context.ranks

    @property
    def done(self) -> bool:
        return self._timed_out or len(self._exited) == self._context.ranks

    @property
    def is_complete(self) -> bool:
        """An exit with code 0 that the leader has asked for says only that the script has saved."""
        has_finished = all(self._saved.values()) if self._is_attached else not self._is_stopping
        return self.done and has_finished and not self._timed_out

    def run(self, running: messages.Running | None = None) -> Failure | None:
        failure = super().run(running)
        if self.is_complete:
            self._warn_of_unused_tiers()
        return failure

    def _adopt(self, running: messages.Running) -> None:
        periods = self.step
        super()._adopt(running)
        if not self._has_steps:
            self.step, self._period_began = periods, clock.now()

    def _start(self) -> None:
        periods = self.step
        super()._start()
        self._has_steps |= bool(self._resume and self._resume.listing)
        if not self._has_steps:
            self.step = periods

    def _new_watchdog(self, timeout: float | None) -> diagnosis.Watchdog:
        self._hang_timeout = timeout
        # Before it attaches, a script may take as long as it needs to load, however short its steps are.
        return diagnosis.SilenceWatchdog(None if self._has_steps else timeout, time.monotonic())

    def _note(self, message: messages.Report) -> None:
        match message:
            case messages.Attached():
                self._note_attached(message)
            case messages.TrainingDone():
                self._saved[message.rank] = message.final
            case messages.ModuleImported():
                self._context.imports.setdefault(message.module, message)
                self._nodes.tell_all(message)
            case messages.PreloadingEnded():
                log.info("A restart repeats the script's imports from here on: %s.", message.cause)
            case messages.OutputSeen():
                if not self._is_attached:
                    self._watchdog.excuse(time.monotonic())
            case _:
                if isinstance(message, messages.StoreOpened) and not self._has_steps:
                    self._note_started()
                super()._note(message)

    def _note_started(self) -> None:
        ranks = self._context.ranks
        text = f"Started {self._context.config.script_name} on {ranks} {'ranks' if ranks > 1 else 'rank'}."
        self._record.event("script_started", text, attempt=self._context.attempt, ranks=ranks)
        self._record.update(state="running")
        self._period_began = clock.now()

    def _note_attached(self, message: messages.Attached) -> None:
        self._attached.add(message.rank)
        self.device, self._first_attached_at = message.device, min(self._first_attached_at, clock.now())
        if self._is_attached:
            self._period_began = self._first_attached_at = math.inf
            self._watchdog = diagnosis.Watchdog(self._hang_timeout, time.monotonic())
            if not self._has_steps:
                self.step = 0
                self._record.update(best_step=0)

    def _keep_time(self) -> None:
        if clock.since(self._period_began) > units.seconds(self._rules.progress_after):
            self._period_began = clock.now()
            self.step += 1
            self._record.update(best_step=self.step)
            if self.step == 1:
                self._warn_of_unused_tiers()
        if clock.since(self._first_attached_at) > _ATTACH_SECONDS:
            self._first_attached_at = math.inf
            count = f"{len(self._attached)} of {self._context.ranks} ranks"
            self._record.event("warning", f"Only {count} have called attach. They wait until all have.")
        is_saving = self._is_attached and len(self._saved) < self._context.ranks
        if not self._is_stopping or is_saving:
            return
        self._watchdog.excuse(time.monotonic())  # a script may save in silence
        self._stop_began = min(self._stop_began, clock.now())
        if clock.since(self._stop_began) > units.seconds(self._rules.stop_timeout):
            text = f"Killing the script, which has not exited within script.stop_timeout={self._rules.stop_timeout}."
            self._record.event("warning", f"{text} What it was writing may be incomplete.")
            self._timed_out = True

    def _warn_of_unused_tiers(self) -> None:
        if not self._is_attached and self._context.config.checkpoint != Checkpoint():
            self._record.event("warning", "The checkpoint keys have had no effect: the script has not called attach.")

    def _announce_stop(self, cause: str) -> None:
        if self._is_attached:
            super()._announce_stop(cause)
        else:
            self._record.event("stopping", f"Sending the script SIGTERM: {cause}.")

    def _worker_failure(self, message: messages.WorkerDied | messages.WorkerError) -> Failure | None:
        self._stop_if_alarmed()  # the scheduler's own SIGTERM may have ended this worker
        has_succeeded = message.cause == processes.describe_exit(0)
        if self._is_attached:
            is_expected = message.rank in self._saved and (has_succeeded or not self._saved[message.rank])
        else:
            is_expected = (has_succeeded and not self._attached) or self._is_stopping
        if is_expected:
            if isinstance(message, messages.WorkerError) and not message.cause.startswith("SystemExit"):
                self._record.event("warning", f"While it was stopping, rank {message.rank} raised {message.cause}.")
            self._exited.add(message.rank)
            return None
        failure = super()._worker_failure(message)
        if failure and "SIGTERM" in message.cause:  # someone has sent that, which says nothing against the node
            return replace(failure, kind="unknown", nodes=())
        return failure

    def _stuck_ranks(self, positions: Mapping[int, Sequence[int]]) -> list[int]:
        """Only those that live and do not answer. One that is behind may be doing work of its own, such as a save."""
        return [rank for rank in range(self._context.ranks) if rank not in positions and rank not in self._exited]

    def _describe_hang(self, seconds: float) -> str:
        if not self._is_attached:
            return f"no output for {seconds:.0f} s"
        text = super()._describe_hang(seconds)
        if self._watchdog.phase == "step":
            text += "; work that may take so long belongs in `session.section`"
        return text
