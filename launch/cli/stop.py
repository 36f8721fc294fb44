"""Ask a run to save a checkpoint and stop, and wait for it. A job that is queued, or has no leader, is cancelled.
A script that is not attached gets SIGTERM, and must save by itself."""

import math
import time
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from keepstep.launch import schedulers
from keepstep.launch.monitoring import storage_status
from keepstep.launch.monitoring.status import describe_watched
from keepstep.launch.records import jobs
from keepstep.launch.schedulers.liveness import JobWatch
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder

EXAMPLES = ["runs/demo"]
_LEADERLESS_SECONDS = 120
_CANCEL_SECONDS = 30  # between two requests to cancel
_WAITING_FOR_SCRIPT = "The script reports no steps, so it gets SIGTERM and no checkpoint. Waiting for it to exit ..."


def command(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder")
    path = parser.parse_args(argv).run
    return stop(storage_status.read(path, partial(RunFolder.open, path), patient=True))


class StopRequest:
    """A request to stop one job, and any job that it resubmits the run as."""

    def __init__(self, run: RunFolder, first_job: int) -> None:
        self._run, self._first_job = run, first_job
        self._asked: set[int] = set()  # by job number
        self._cancels: dict[tuple[str | None, bool], float] = {}  # when each was last sent
        self._last_outage, self._last_printed = 0.0, ""

    def renew(self) -> bool:
        """Sends the request to the latest job. Returns False, and sends nothing, if a person has relaunched the run."""
        job = jobs.latest(self._run)
        if not job or (job.number != self._first_job and job.follows_step is None):
            return False
        state = files.read_json(self._run.state)
        has_had_leader = state.get("job") == job.number
        problem = storage_status.waiting_for(self._run, state) if has_had_leader else None
        if job.number not in self._asked:
            try:
                jobs.file(self._run, job.number, "stop").touch()
                self._asked.add(job.number)
            except OSError as error:
                if error.errno not in storage.OUTAGE_ERRNOS:
                    raise
                problem = f"writing to {self._run.jobs}: {storage.reason(error)}"
        if problem:
            self._last_outage = time.time()
            if problem != self._last_printed:
                print(f"Waiting for storage: {problem}. The run stops once it has saved.", flush=True)
            self._last_printed = problem
            time.sleep(1)
        if schedulers.get(job.kind).has_queue and job.number in self._asked:
            # During an outage a leader is silent too, and the newest steps are only in its job's memory.
            leaderless = has_had_leader and time.time() - max(state["time"], self._last_outage) > _LEADERLESS_SECONDS
            self._cancel(job, only_queued=not leaderless)
        return True

    def _cancel(self, job: jobs.Job, only_queued: bool) -> None:
        key = job.id, only_queued
        if time.monotonic() - self._cancels.get(key, -math.inf) > _CANCEL_SECONDS:
            self._cancels[key] = time.monotonic()
            schedulers.get(job.kind).cancel(job, only_queued)


def stop(run: RunFolder) -> int:
    watch = JobWatch(run, stopping=True)
    retried = partial(storage_status.read, run.path, patient=True)
    status = retried(partial(describe_watched, run, watch))
    if not retried(watch.look).live:
        print(f"{run.path} is not running: it is {status['state']}.")
        return 0
    is_unattached = status["script"] and not status["step"]
    print(_WAITING_FOR_SCRIPT if is_unattached else "Waiting for the run to save and stop ...", flush=True)
    request = StopRequest(run, retried(partial(jobs.numbers, run))[-1])
    while retried(watch.look).live and retried(request.renew):
        time.sleep(0.1)
    status = retried(partial(describe_watched, run, watch))
    print(status["cause"])
    return int(status["state"] == "failed")
