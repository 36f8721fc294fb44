"""Follows each rank of an attempt as it attaches, saves its last step, and exits.

A rank that has *attached* reports steps and saves through the session. The built-in trainer's ranks always count as
attached. A script that never attaches writes its own checkpoints, and is stopped by SIGTERM. It reports no steps, so
recovery measures its progress in *periods* of running time, each `script.progress_after` long.
"""

import math
import time

from keepstep.errors import RunError
from keepstep.launch import processes
from keepstep.launch.config import Checkpoint
from keepstep.launch.leader.state.context import Context
from keepstep.protocol import messages
from keepstep.utils import clock, units

_ATTACH_SECONDS = 300  # once one rank has attached, warn if the others take longer than this


class Ranks:
    def __init__(self, context: Context) -> None:
        self._context, self._record, self._count = context, context.record, context.ranks
        self._traits, self._rules = context.config.workload.traits, context.config.script
        # Whether this run is known to report steps.
        self.has_steps = self._traits.always_attaches or self._record.last_step > 0
        self.periods: int = self._record.state["best_step"]
        self.exited: set[int] = set()
        self._attached = set(range(self._count)) if self._traits.always_attaches else set()
        self._saved: dict[int, bool] = {}  # the ranks whose last step is in shared storage, and whether it is final
        self._timed_out = False
        self._first_attached_at = self._period_began = self._stop_began = math.inf

    @property
    def are_attached(self) -> bool:
        return len(self._attached) == self._count

    @property
    def are_saving(self) -> bool:
        """Whether attached ranks have yet to save their last step. Meaningful only while the attempt is stopping."""
        return self.are_attached and len(self._saved) < self._count

    @property
    def are_done(self) -> bool:
        return self._timed_out or len(self.exited) == self._count

    def have_finished(self, is_stopping: bool) -> bool:
        """Whether the run is complete.

        A script that has not attached, and exits because the leader asked it to stop, has not finished.
        """
        is_final = all(self._saved.values()) if self.are_attached else not is_stopping
        return self.are_done and is_final and not self._timed_out

    def begin_period(self) -> None:
        self._period_began = clock.now()

    def note_started(self) -> None:
        """Records the start of a script that may never report a step."""
        ranks = f"{self._count} {'ranks' if self._count > 1 else 'rank'}"
        text = f"Started {self._context.config.workload_info.name()} on {ranks}."
        self._record.event("script_started", text, attempt=self._context.attempt, ranks=self._count)
        self._record.update(state="running", script_began=self._record.state["script_began"] or time.time())
        self.begin_period()

    def note_attached(self, rank: int) -> None:
        self._attached.add(rank)
        self._first_attached_at = min(self._first_attached_at, clock.now())
        if self.are_attached:
            self._period_began = self._first_attached_at = math.inf
            self._record.update(script_began=None)
            if not self.has_steps:
                self._record.update(best_step=0)

    def note_saved(self, rank: int, is_final: bool) -> None:
        self._saved[rank] = is_final
        if not self._traits.exit_when_done:
            self.exited.add(rank)

    def note_exit(self, message: messages.WorkerDied | messages.WorkerError, is_stopping: bool) -> bool:
        """Returns whether the exit was expected, and so is no failure. Raises RunError if the run must fail at once."""
        if isinstance(message, messages.WorkerError) and message.is_fatal:
            raise RunError(message.cause)
        if isinstance(message, messages.WorkerError) and message.ends_attaching:
            self._record.update(attaches=False)
        has_succeeded = message.cause == processes.describe_exit(0)
        if self.are_attached:
            is_expected = message.rank in self._saved and (has_succeeded or not self._saved[message.rank])
        else:
            is_expected = (has_succeeded and not self._attached) or is_stopping
        if is_expected:
            if isinstance(message, messages.WorkerError) and not message.cause.startswith("SystemExit"):
                self._record.event("warning", f"While it was stopping, rank {message.rank} raised {message.cause}.")
            self.exited.add(message.rank)
        return is_expected

    def keep_time(self) -> None:
        """Counts the periods of running time, and warns if only some ranks attach. Call it at least once a second."""
        if clock.since(self._period_began) > units.seconds(self._rules.progress_after):
            self.begin_period()
            self.periods += 1
            self._record.update(best_step=self.periods)
            if self.periods == 1:
                self.warn_of_unused_tiers()
        if clock.since(self._first_attached_at) > _ATTACH_SECONDS:
            self._first_attached_at = math.inf
            count = f"{len(self._attached)} of {self._count} ranks"
            self._record.event("warning", f"Only {count} have called attach. They wait until all have.")

    def await_exits(self) -> None:
        """Enforces `script.stop_timeout`, after which the ranks count as done.

        Call it at least once a second while waiting for them to exit.
        """
        self._stop_began = min(self._stop_began, clock.now())
        if clock.since(self._stop_began) > units.seconds(self._rules.stop_timeout):
            text = f"Killing the script, which has not exited within script.stop_timeout={self._rules.stop_timeout}."
            self._record.event("warning", f"{text} What it was writing may be incomplete.")
            self._timed_out = True

    def warn_of_unused_tiers(self) -> None:
        if not self.are_attached and self._context.config.checkpoint != Checkpoint():
            self._record.event("warning", "The checkpoint keys have had no effect: the script is not attached.")
