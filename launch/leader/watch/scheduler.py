"""Watches the job's time limit, and asks the scheduler why it is signalling."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from keepstep.errors import UserError
from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.state.exclusion_list import ExclusionList
from keepstep.launch.leader.state.record import Record
from keepstep.launch.records import jobs
from keepstep.launch.schedulers.base import Allocation, BatchJob, JobStatus, NextJob
from keepstep.launch.schedulers.deadline import lead_time
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.utils import threads, units

log = logging.getLogger(__name__)

_ASK_SECONDS = 300
_LAST_SECONDS = 4  # this close to the job's end, submitting the next job matters more than the save


class SchedulerWatch:
    """Tracks the job's status.

    All changes of state, and the submission of the next job, run on the single `_owner` thread, whether the leader or
    the timer asks for them.
    """

    def __init__(
        self,
        run: RunFolder,
        config: LaunchConfig,
        job: int,
        allocation: Allocation,
        wake: Callable[[], None],
        closed: threading.Event,
    ) -> None:
        self._run, self._config, self._job, self._allocation = run, config, job, allocation
        self._wake, self._closed = wake, closed
        self._owner = ThreadPoolExecutor(1)
        self._asked_at = -math.inf
        self._has_seen_signal = False
        self.status = JobStatus(allocation.deadline)
        self.cancelled = False  # these two stay set, whatever the scheduler says later
        self.requeued = False
        self.warning: str | None = None  # why the job is about to end

    def start(
        self, record: Record, exclusions: ExclusionList, is_warned: Callable[[], bool], is_stopping: Callable[[], bool]
    ) -> None:
        self._record, self._exclusions = record, exclusions
        self._is_warned, self._is_stopping = is_warned, is_stopping
        self._began = time.time()
        if isinstance(self._allocation, BatchJob):
            threads.restarting(self._keep_ticking)

    def refresh(self, tries: int = 1) -> None:
        """Asks the scheduler now. The retries run on the caller's thread, so that they do not block the timer."""
        self._owner.submit(self._note, self._allocation.status(tries)).result()

    def arrange_next_job(self, avoid: Sequence[str]) -> NextJob:
        return self._owner.submit(self._arrange_next_job, avoid).result()

    def _keep_ticking(self) -> None:
        while self._owner.submit(self._tick).result() and not self._closed.wait(0.2):
            pass

    def _tick(self) -> bool:
        """Returns whether there is more to watch for."""
        is_first_signal = self._is_warned() and not (self._has_seen_signal or self.warning)
        self._has_seen_signal |= is_first_signal
        if is_first_signal or time.monotonic() - self._asked_at > _ASK_SECONDS:
            self._note(self._allocation.status())
        end = self.status.end
        lead = min(lead_time(self._config.launcher, self._record.state), (end - self._began) * 0.75)
        if not (self.warning or self._has_seen_signal) and time.time() > end - lead:
            self._note(self._allocation.status())  # the limit may have been raised
            if self.status.end <= end:
                self.warning = f"the time limit is {units.show_seconds(self.status.end - time.time())} away"
                self._wake()
        has_time = time.time() < self.status.end - _LAST_SECONDS
        if has_time or self._is_stopping() or self.requeued or self._closed.is_set():
            return True
        self._arrange_next_job_at_deadline()
        return False

    def _note(self, status: JobStatus | None) -> None:
        self._asked_at = time.monotonic()
        if status != self.status:
            log.info("The scheduler says of this job: %s.", status or "nothing, since it does not answer")
        if not status:
            return
        self.status = status
        self.requeued |= status.requeued
        if status.preempted:
            self.warning = "the job is preempted"
        if status.suspended:
            self.warning = "the job is suspended"
        if status.cancelled and not self.cancelled:
            self.cancelled = True
            stop_file = jobs.file(self._run, self._job, "stop")
            threads.background(storage.Waiter().retry, "noting the stop", stop_file.touch)

    def _arrange_next_job(self, avoid: Sequence[str]) -> NextJob:
        excluded = self._exclusions.entries()  # from memory, since their file may be unavailable now
        avoid = [*sorted(excluded.keys() - avoid, key=lambda node: excluded[node].since), *avoid]
        next_job = self._allocation.arrange_next_job(self._run, self._config, self._job, avoid)
        self.requeued |= next_job.requeued
        return next_job

    def _arrange_next_job_at_deadline(self) -> None:
        """Arranges the next job just before the time limit.

        It does not wait for the workers' save, which may still finish in time.
        """
        try:
            next_job = self._arrange_next_job(())
        except (UserError, OSError) as error:
            self._record.event("warning", f"The job ends before its save is done, and has no successor: {error}")
            return
        self._record.event("new_job", f"The job ends before its save is done. {next_job.text}")
        if isinstance(self._allocation, BatchJob) and self.status.preempted and not self.requeued:
            self._allocation.cancel()  # the scheduler would otherwise requeue this job too
