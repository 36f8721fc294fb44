"""Continues a run in a new SLURM job, from a compute node: submits the next job, or requeues this one.

The next job's record is created first, as a lock, so that only one of several callers acts. Until sbatch has answered,
that record holds the current job's id. If the submission gets no further, the current job is requeued, and adopts that
record as its own.
"""

import logging
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from keepstep.errors import UserError
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import configs, exclusions, jobs, state
from keepstep.launch.schedulers.base import next_pause
from keepstep.launch.schedulers.slurm import client, controller, environment, placement, sbatch
from keepstep.launch.schedulers.slurm.sbatch_options import named
from keepstep.run import files, journal, storage
from keepstep.run.folder import RunFolder
from keepstep.utils import units

log = logging.getLogger(__name__)

T = TypeVar("T")

REQUEUED = "Requeued the job."
_ALREADY_SUBMITTED = "The next job has been submitted."
_CANCELLED = "The job was cancelled, so none follows it."
_FIRST_JOB_ONLY = ("hold", "begin", "dependency")
_REQUEUE_SECONDS = 10  # stop waiting for storage this long before the job's end, to leave time for a requeue
_LEAST_WAIT_SECONDS = 3  # the shortest wait for storage, however near the job's end is
_DEFAULT_WAIT_SECONDS = 600  # the wait for storage if the job's end is not known


def arrange_next_job(
    run: RunFolder, config: LaunchConfig, job: int, own: controller.OwnJob, avoid: Sequence[str]
) -> str:
    """Submits the next job or requeues this one. Returns what was done, or raises UserError if neither works.

    Submitting is tried first: a new job can start at once, while a requeued one waits until SLURM has noticed the dead
    node. Requeueing writes nothing, and is the fallback in three cases: the user wrote the batch script, the site
    refuses sbatch on compute nodes, or storage stays unavailable until the job's end.
    """
    retry = _StorageRetry(run, own)
    problems = []
    try:
        step = retry(lambda: _step_if_within_budget(run, config, job))
        if config.launcher.kind == "slurm":
            try:
                return _submit_next(run, config, job, own, avoid, step, retry)
            except UserError as error:
                problems.append(str(error))
    except OSError as error:
        problems.append(f"The run folder is unavailable ({storage.reason(error)}).")
    if _relay_is_unavailable(retry):
        client.warn("The run folder is unavailable. The batch script requeues this job, with no new exclusions.")
        return REQUEUED
    if outcome := _cancelled_or_requeued(run, job, own):
        return outcome
    for problem in problems:
        client.warn(f"Requeueing this job, since the next could not be submitted. {problem}")
    if own.requeue(exclude := _nodes_to_exclude(run, config, own, avoid)):
        why = "the next job could not be submitted" if problems else "keepstep did not submit it"
        log.info("Requeued job %s, since %s. Nodes to exclude: %s.", own.id, why, ", ".join(exclude) or "none")
        return REQUEUED
    if outcome := _cancelled_or_requeued(run, job, own):  # another caller may have been first
        return outcome
    _try_to("withdraw the next job's record", lambda: _withdraw(run, job + 1, own))
    if client.available():
        problems.append("SLURM refused to requeue this one.")
    else:
        problems.append("SLURM's commands are not on PATH. In a container, use launcher=slurm.")
    raise UserError(f"The next job could not be started: {' '.join(problems)} `keepstep resume` continues the run.")


def own_record_number(run: RunFolder, job: int) -> int:
    """Returns the number of this job's record, given the number `job` in its batch script.

    The two differ if this job was requeued after creating its successor's record. It also stores SLURM's id in the
    record, if the submitter could not.
    """
    own, last = controller.surrounding_job(), jobs.latest(run)
    if not own or not last:
        return job
    if last.number > job and last.id == own.id:
        return last.number
    if last.number == job and last.id != own.id and os.environ.get("SLURM_PROCID", "0") == "0":
        jobs.submitted(run, last, own.id, os.environ.get("SLURM_JOB_NAME"))  # the submitter could not record the id
    return job


def rescue(run: RunFolder, job: int, cause: str, avoid: Sequence[str]) -> bool:
    """Arranges the successor of a job that may have no leader left. Returns whether this call has done so.

    Waits as long as SLURM cannot be reached, unless the run folder shows that another process has the run.
    """
    if not (own := controller.surrounding_job()):
        return False
    try:
        config = _config_if_abandoned(run, job, own)
    except TimeoutError as error:
        status = own.status()
        requeued = status is not None and not (status.cancelled or status.requeued) and own.requeue(())
        client.warn(f"{cause}, and the run folder cannot be read: {storage.reason(error)}.")
        log.info("Job %s was %s. Its status in SLURM: %s.", own.id, "requeued" if requeued else "left alone", status)
        return requeued
    if not config:
        return False
    log.info("%s, and no leader has arranged the next job. Doing so from here.", cause)
    try:
        if config.launcher.kind != "slurm" and own.restarts > config.recovery.max_restarts:
            raise UserError(f"The job has been requeued {own.restarts} times (recovery.max_restarts).")
        done = arrange_next_job(run, config, job, own, avoid)
    except UserError as error:
        failure = f"{cause}. {error}"
        log.info("Cancelling job %s, with no successor. %s", own.id, failure)
        _try_to("record the failure", lambda: state.amend(run, job=job, state="failed", cause=failure))
        own.cancel()
        return False
    if done.startswith("Submitted"):
        event = journal.event("new_job", f"{cause}. {done}", cause=cause)
        _try_to("record the new job", lambda: journal.append(run.events, event))
        own.cancel()
    elif done == REQUEUED:  # if this process could not reach SLURM, the batch script sees "queued" and requeues the job
        _try_to("record the requeue", lambda: state.amend(run, job=job, state="queued", cause=f"{cause}. {done}"))
    return True


def _config_if_abandoned(run: RunFolder, job: int, own: controller.OwnJob) -> LaunchConfig | None:
    """The run's config, if the run needs a rescue.

    None if it has ended, was told to stop, or another process is handling it.
    """
    retry = _StorageRetry(run, own)
    config, state = retry(lambda: (configs.read(run), files.read_json(run.state)))
    if config.launcher.kind == "local" or config.resolved.check_only:
        return None
    if state.get("job") == job and state["state"] in jobs.ENDED:
        return None

    def is_taken() -> bool:
        return files.read_json(run.state) != state or jobs.numbers(run)[-1] != job

    pause = config.node_timeout
    while not (status := own.status()) and client.available() and not retry(is_taken):
        time.sleep(pause)
        pause = next_pause(pause)
    if not status or retry(is_taken):
        log.info("Leaving job %s alone: another process has the run, or SLURM's commands are missing.", own.id)
        return None
    if status.cancelled or status.requeued:
        log.info("Leaving job %s alone: it is already %s.", own.id, "cancelled" if status.cancelled else "requeued")
        return None
    if retry(lambda: jobs.is_stop_requested(run, job)):
        log.info("Cancelling job %s, with no successor: the run was told to stop.", own.id)
        own.cancel()
        return None
    return config


def _step_if_within_budget(run: RunFolder, config: LaunchConfig, job: int) -> int:
    """The run's best step. Raises UserError if too many jobs in a row have not got past it."""
    step, budget = files.read_json(run.state).get("best_step", 0), config.recovery.max_restarts
    recent = [jobs.read(run, number) for number in jobs.numbers(run)[-budget - 1 :]]
    if recent[-1].number == job and len(recent) > budget and all(earlier.follows_step == step for earlier in recent):
        raise UserError(f"{len(recent)} jobs in a row have taken no new step (recovery.max_restarts).")
    return int(step)


def _submit_next(
    run: RunFolder,
    config: LaunchConfig,
    job: int,
    own: controller.OwnJob,
    avoid: Sequence[str],
    step: int,
    retry: "_StorageRetry",
) -> str:
    current = retry(lambda: jobs.read(run, job))
    env = current.variables | environment.of_first_job(os.environ)
    options = {name: value for name, value in named(config.launcher.sbatch).items() if name not in _FIRST_JOB_ONLY}
    config = replace(config, launcher=replace(config.launcher, sbatch=options))
    submission = retry(lambda: sbatch.prepare(run, config, job + 1, avoid, env))
    began = time.time()
    if not (successor := retry(lambda: _reserve(run, current, own, step, began))):
        log.info("Not submitting a successor to job %s: another process has reserved it.", own.id)
        return _ALREADY_SUBMITTED
    if outcome := _cancelled_or_requeued(run, job, own):  # the wait for storage may have been long
        return outcome
    receipt = sbatch.send(submission)
    log.info("Submitted job %s to follow %s at step %d. Nodes to avoid: %s.", receipt.id, own.id, step, list(avoid))
    try:
        retry(lambda: sbatch.record(run, successor, submission, receipt))
    except OSError as error:
        receipt.warnings.append(f"It could not be recorded ({storage.reason(error)}), and will be when it starts.")
    return " ".join([f"Submitted job {receipt.id}.", *receipt.warnings])


def _reserve(run: RunFolder, current: jobs.Job, own: controller.OwnJob, step: int, began: float) -> jobs.Job | None:
    """Creates the next job's record. Returns None if another caller has already created it."""
    same = {"kind": "slurm", "id": own.id, "name": current.name, "cluster": current.cluster}
    try:
        return jobs.create(run, current.number + 1, time=began, follows_step=step, variables=current.variables, **same)
    except UserError:
        # An earlier try of this caller may have made the file, and failed after that.
        found = jobs.read(run, current.number + 1)
        return found if (found.time, found.host, found.pid) == (began, socket.gethostname(), os.getpid()) else None


def _withdraw(run: RunFolder, number: int, own: controller.OwnJob) -> None:
    with suppress(FileNotFoundError):  # it was never made
        if jobs.read(run, number).id == own.id:
            jobs.file(run, number).unlink()


def _relay_is_unavailable(retry: "_StorageRetry") -> bool:
    """Whether an outage cuts this agent off from SLURM. In a container it reaches SLURM through the run folder."""
    if folder := client.relay():
        try:
            retry(lambda: storage.try_writing(folder))
        except OSError:
            return True
    return False


def _cancelled_or_requeued(run: RunFolder, job: int, own: controller.OwnJob) -> str | None:
    """The outcome if someone else has cancelled or requeued the job, and otherwise None."""
    status = own.status()
    if not status or not (status.cancelled or status.requeued):
        return None
    log.info("Leaving job %s alone: it is already %s.", own.id, "cancelled" if status.cancelled else "requeued")
    if status.cancelled:
        _try_to("withdraw the next job's record", lambda: _withdraw(run, job + 1, own))
        _try_to("record the stop", jobs.file(run, job, "stop").touch)
        return _CANCELLED
    return REQUEUED


def _nodes_to_exclude(run: RunFolder, config: LaunchConfig, own: controller.OwnJob, avoid: Sequence[str]) -> list[str]:
    """The nodes to exclude at a requeue, which keeps the job's partition and its present exclusions."""
    try:
        entries = storage.within(_LEAST_WAIT_SECONDS, lambda: exclusions.of_run(run, config))
    except OSError as error:
        client.warn(f"The requeued job may get excluded nodes: the list is unavailable ({storage.reason(error)}).")
        entries = {}
    if not (entries or avoid):
        return []
    options = {"partition": os.environ.get("SLURM_JOB_PARTITION", ""), "exclude": own.excluded() or ""}
    # A requeued job cannot do without its spares.
    launcher = replace(config.launcher, nodes=own.nodes, spares=0)
    best = placement.choices(launcher, options, entries, avoid)[0]
    if best.warning:
        client.warn(best.warning)
    return list(best.exclude)


def _try_to(what: str, write: Callable[[], object]) -> None:
    """Attempts a write that the run can do without, and warns if it fails."""
    try:
        storage.within(_LEAST_WAIT_SECONDS, lambda: storage.retry_briefly(write))
    except OSError as error:
        client.warn(f"Could not {what}: {storage.reason(error)}.")


class _StorageRetry:
    """Retries a storage operation until shortly before the job's end, and then raises TimeoutError."""

    def __init__(self, run: RunFolder, own: controller.OwnJob) -> None:
        self._run, status = run, own.status()
        end = status.end if status else own.end
        self._deadline = end - _REQUEUE_SECONDS if math.isfinite(end) else time.time() + _DEFAULT_WAIT_SECONDS

    def __call__(self, operation: Callable[[], T]) -> T:
        seconds = max(_LEAST_WAIT_SECONDS, self._deadline - time.time())
        waiter, operation = storage.Waiter(), partial(self._run.while_mounted, operation)
        try:
            return storage.within(seconds, lambda: waiter.retry("arranging the next job", operation, storage.MISTAKES))
        except TimeoutError:
            raise TimeoutError(f"{waiter.problem or 'no answer'}, for {units.show_seconds(seconds)}") from None
        finally:
            waiter.cancel()  # ends the thread that `within` has left behind
