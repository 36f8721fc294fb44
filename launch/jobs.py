"""Each launch of a run is a numbered job in its folder. Only the latest can be live."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import psutil

from trainer import files
from trainer.errors import UserError
from trainer.folder import RunFolder

ENDED = ("finished", "stopped", "failed")
_SILENT_SECONDS = 60  # a live leader rewrites state.json far more often


@dataclass(frozen=True)
class Job:
    number: int
    time: float
    folder: str  # these two tell the run folder from a copy of it
    inode: int
    host: str  # these three name the process that launched it
    pid: int
    started: float
    kind: str = "local"
    id: str | None = None  # the scheduler's
    name: str | None = None
    follows_step: int | None = None  # where the run stood, if the job before it submitted this one


def file(run: RunFolder, number: int, suffix: str = "json") -> Path:
    return run.jobs / f"{number:04d}.{suffix}"


def read(run: RunFolder, number: int) -> Job:
    record = files.read_json(file(run, number))
    return Job(**{field.name: record[field.name] for field in fields(Job) if field.name in record})


def numbers(run: RunFolder) -> list[int]:
    return sorted(int(path.stem) for path in run.jobs.glob("*.json") if path.stem.isdigit())


def latest(run: RunFolder) -> Job | None:
    return read(run, known[-1]) if (known := numbers(run)) else None


def live(run: RunFolder) -> bool:
    job = latest(run)
    return job is not None and (is_live(run, job) or latest(run) != job)  # it may just have handed over


def is_live(run: RunFolder, job: Job) -> bool:
    if job.folder != str(run.path) and job.inode != run.path.stat().st_ino:
        return False
    if job.kind == "slurm" and job.id and (queued := slurm_state(job)) is not None:
        return bool(queued)
    if job.id is None and job.host == socket.gethostname():
        with suppress(psutil.Error):
            process = psutil.Process(job.pid)
            return abs(_since_boot(process) - job.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        return False
    state = files.read_json(run.state)
    if state.get("job") == job.number:
        return state["state"] not in ENDED and time.time() - state["time"] < _SILENT_SECONDS
    return time.time() - job.time < _SILENT_SECONDS


def slurm_state(job: Job, over: bool = False) -> str | None:
    """As squeue gives it; "" if the job has left the queue, unless `over`; None if SLURM cannot be asked."""
    if not shutil.which("squeue"):
        return None
    with suppress(subprocess.TimeoutExpired):
        ask = ["squeue", "--noheader", "--states=all", f"--jobs={job.id}", "--format=%T %j"]
        answer = subprocess.run(ask, capture_output=True, text=True, timeout=30)
        state, _, name = answer.stdout.strip().partition(" ")
        if answer.returncode == 0 or "Invalid job id" in answer.stderr:
            ended = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY")
            # Job ids come round again, and a run folder may have moved to another cluster.
            return (
                "" if (state in (*ended, "PREEMPTED", "TIMEOUT") and not over) or name != (job.name or name) else state
            )
    return None


def refuse_if_live(run: RunFolder) -> Job | None:
    """Returns the latest job, which is over. One that has reported its end gets a moment to leave."""
    deadline = time.monotonic() + 20
    while (job := latest(run)) and is_live(run, job):
        state = files.read_json(run.state)
        if state.get("job") != job.number or state["state"] not in ENDED or time.monotonic() > deadline:
            raise _already_live(run, job)
        time.sleep(0.2)
    return job


def claim(run: RunFolder, **about: str | None) -> Job:
    last = refuse_if_live(run)
    return create(run, last.number + 1 if last else 1, **about)


def create(run: RunFolder, number: int, **about: str | int | None) -> Job:
    """Of several launches at once, one gets the job."""
    me, inode = psutil.Process(), run.path.stat().st_ino
    job = Job(number, time.time(), str(run.path), inode, socket.gethostname(), me.pid, _since_boot(me))
    if not files.create(file(run, number), json.dumps(asdict(job) | about)):
        raise _already_live(run, read(run, number))
    return read(run, number)


def submitted(run: RunFolder, job: Job, slurm_id: str, name: str | None) -> None:
    files.replace(file(run, job.number), json.dumps(asdict(replace(job, kind="slurm", id=slurm_id, name=name))))


def _since_boot(process: psutil.Process) -> float:
    """When it started, in a measure that does not move when the clock is set."""
    return process.create_time() - psutil.boot_time()


def _already_live(run: RunFolder, job: Job) -> UserError:
    where = f"job {job.id}" if job.id else f"process {job.pid} on {job.host}"
    return UserError(
        f"{run.path} is already running ({where}). Watch it with `keepstep status`, "
        "end it with `keepstep stop`, or give another run.dir."
    )
