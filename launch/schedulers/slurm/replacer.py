"""Replaces each node that the job lacks by submitting a job of one node, which joins as a spare.

The open requests are kept in state.json, so that any later leader can count or cancel them.
"""

import threading
from collections.abc import Collection
from functools import partial

from keepstep.errors import UserError
from keepstep.launch.config import LaunchConfig
from keepstep.launch.schedulers.base import POLL_SECONDS
from keepstep.launch.schedulers.replacer import Replacer, RunRecord, Vacancies
from keepstep.launch.schedulers.slurm import spare_job
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.utils import clock, units

_MOST_OPEN = 8  # the most requests that may be pending at once
_FIRST_PAUSE_SECONDS = 60  # the backoff after a request that brought no spare. It doubles each time.
_LONGEST_PAUSE_SECONDS = 3600
_STORAGE_SECONDS = 30


class SpareJobs(Replacer):
    def __init__(self, run: RunFolder, config: LaunchConfig, job: int, deadline: float, record: RunRecord) -> None:
        self._prepare = partial(spare_job.prepare, run, config, job, deadline)
        self._record = record
        self._may_submit = config.launcher.replenish and config.launcher.kind == "slurm"
        self._open: list[str] = list(record.state["spare_jobs"])  # the ids of the jobs whose nodes have not joined yet
        self._lock = threading.Lock()
        self._polled_at = self._failed_at = clock.now()
        self._pause = 0.0

    def fill(self, vacancies: Vacancies) -> None:
        with self._lock:
            if not self._may_submit:
                return
            self._set_open([request for request in self._open if request not in vacancies.joined])
            if vacancies.has_refused_a_guest:
                self._back_off()
            if self._open and clock.since(self._polled_at) > 2 * POLL_SECONDS:
                self._forget_ended()
            if len(self._open) < min(vacancies.missing, _MOST_OPEN) and clock.since(self._failed_at) > self._pause:
                self._request(vacancies.avoid)

    def close(self, vacancies: Vacancies, job_ends: bool) -> None:
        self._may_submit = False
        if job_ends:
            with self._lock:
                if self._open:
                    spare_job.cancel(self._open)
                    self._set_open([])

    def _forget_ended(self) -> None:
        self._polled_at, live = clock.now(), spare_job.live(self._open)
        if live is not None and (ended := [request for request in self._open if request not in live]):
            self._set_open([request for request in self._open if request in live])
            self._warn(f"The spare's job {ended[0]} ended before its node joined. See logs/job-{ended[0]}*.log.")

    def _request(self, avoid: Collection[str]) -> None:
        try:
            submission = storage.within(_STORAGE_SECONDS, partial(self._prepare, sorted(avoid)))
            request = spare_job.send(submission)
        except (UserError, OSError) as error:
            self._warn(f"No spare could be asked for: {storage.reason(error)}")
            return
        self._polled_at = clock.now()
        self._set_open([*self._open, request])
        self._record.event("spare_requested", f"Submitted job {request}, for a node to join as a spare.", id=request)

    def _warn(self, text: str) -> None:
        self._back_off()
        self._record.event("spare_unavailable", f"{text} The next try is in {units.show_seconds(self._pause)}.")

    def _back_off(self) -> None:
        self._failed_at = clock.now()
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    def _set_open(self, requests: list[str]) -> None:
        if requests != self._open:
            self._open = requests
            self._record.update(spare_jobs=requests)
