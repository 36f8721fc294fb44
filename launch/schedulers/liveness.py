"""Whether a run's job is alive, and the claim that lets only one job at a time use a run folder."""

import socket
import time
from typing import NamedTuple

import psutil

from keepstep.launch import schedulers
from keepstep.launch.records import jobs
from keepstep.launch.records.jobs import Job
from keepstep.launch.schedulers.base import POLL_SECONDS, JobState, next_pause
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder

_SILENT_SECONDS = 60  # a live leader rewrites state.json far more often
_LEAVING_SECONDS = 20  # the wait for a job that has recorded its end to leave the queue
_FIRST_PAUSE_SECONDS = 1.0


def live(run: RunFolder) -> bool:
    job = jobs.latest(run)
    return job is not None and (is_live(run, job) or jobs.latest(run) != job)  # it may just have submitted the next


def is_live(run: RunFolder, job: Job) -> bool:
    """Asks the scheduler, or else looks for the launching process, or else for a recent heartbeat in state.json."""
    is_copied_folder = job.folder != str(run.path) and job.inode != storage.retry_briefly(run.path.stat).st_ino
    if is_copied_folder:
        return False
    if job_state := schedulers.get(job.kind).state(job):
        return job_state not in ("cancelled", "ended")
    if job.id is None and job.host == socket.gethostname():
        return _launcher_is_alive(job)
    state = files.read_json(run.state)
    if state.get("job") == job.number:
        return state["state"] not in jobs.ENDED and time.time() - state["time"] < _SILENT_SECONDS
    return time.time() - job.time < _SILENT_SECONDS


def _launcher_is_alive(job: Job) -> bool:
    try:
        process = psutil.Process(job.pid)
        is_same_process = abs(jobs.seconds_after_boot(process) - job.started) < 2  # process ids are reused
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, psutil.AccessDenied):
        return False


def refuse_if_live(run: RunFolder) -> Job | None:
    """Raises UserError if a job is using the run folder. Otherwise returns the latest job, if there is one."""
    deadline = time.monotonic() + _LEAVING_SECONDS
    pause = 0.2
    while (job := jobs.latest(run)) and is_live(run, job):
        is_leaving = jobs.recorded_state(run, job.number) in jobs.ENDED
        if not is_leaving or time.monotonic() > deadline:
            raise jobs.already_live(run, job)
        time.sleep(pause)
        if schedulers.get(job.kind).has_queue:  # each check queries the scheduler
            pause = next_pause(pause)
    return job


def claim(run: RunFolder, **fields: str | None) -> Job:
    """Records the next job, or raises UserError if one is live. `fields` sets more fields of `Job`."""
    last = refuse_if_live(run)
    return jobs.create(run, last.number + 1 if last else 1, **fields)


class Sighting(NamedTuple):
    live: bool
    state: JobState | None = None


class JobWatch:
    """Follows a run's job, without asking the scheduler more often than sites allow.

    It asks when the run folder shows a new job or the end of one, and otherwise every `POLL_SECONDS`. While the job is
    expected to leave the queue, the pauses start at a second, and double.
    """

    def __init__(self, run: RunFolder, stopping: bool = False) -> None:
        self._run = run
        self._stopping = stopping
        self._shown: object = None  # what the run folder showed at the last call of `look`
        self._sighting = Sighting(False)
        self._next_look = 0.0
        self._pause = 0.0

    def look(self) -> Sighting:
        job = jobs.latest(self._run)
        if not job or not job.id or not schedulers.get(job.kind).has_queue:
            return Sighting(live(self._run))
        state = jobs.recorded_state(self._run, job.number)
        has_started, is_leaving = state is not None, state in (*jobs.ENDED, "queued")
        shown = job.number, job.id, has_started, is_leaving
        if shown != self._shown:
            self._shown = shown
            self._next_look = 0.0
            self._pause = _FIRST_PAUSE_SECONDS if is_leaving or self._stopping else POLL_SECONDS
        if time.monotonic() >= self._next_look:
            self._sighting = self._ask(job)
            self._next_look = time.monotonic() + self._pause
            self._pause = next_pause(self._pause)
        return self._sighting

    def _ask(self, job: Job) -> Sighting:
        state = schedulers.get(job.kind).state(job)
        if state in ("queued", "running", "suspended") and job.folder == str(self._run.path):
            return Sighting(True, state)
        return Sighting(live(self._run), state)
