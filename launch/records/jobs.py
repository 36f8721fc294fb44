"""Job records. Each launch of a run is a numbered job in the run folder, and only the latest can be live."""

import json
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

import psutil

from keepstep.errors import UserError
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder

ENDED = ("finished", "stopped", "failed")


@dataclass(frozen=True)
class Job:
    number: int
    time: float
    folder: str  # with `inode`, distinguishes the run folder from a copy of it
    inode: int
    host: str  # with `pid` and `started`, identifies the process that launched it
    pid: int
    started: float
    kind: str = "local"
    id: str | None = None  # the scheduler's id of the job
    name: str | None = None
    follows_step: int | None = None  # the furthest step reached so far, if the previous job submitted this one
    cluster: str | None = None  # None: the scheduler's default
    # The scheduler's environment variables, such as SBATCH_*.
    variables: dict[str, str] = field(default_factory=dict, hash=False)


def file(run: RunFolder, number: int, suffix: str = "json") -> Path:
    return run.jobs / f"{number:04d}.{suffix}"


def read(run: RunFolder, number: int) -> Job:
    path = file(run, number)
    if not (record := files.read_json(path)):
        raise FileNotFoundError(f"{path} is gone.")
    return Job(**{each.name: record[each.name] for each in fields(Job) if each.name in record})


def numbers(run: RunFolder) -> list[int]:
    return files.numbered(run.jobs)


def latest(run: RunFolder) -> Job | None:
    for number in reversed(numbers(run)):
        with suppress(FileNotFoundError):  # a launch that the scheduler refuses deletes its record
            return read(run, number)
    return None


def recorded_state(run: RunFolder, number: int) -> str | None:
    """The run's state in state.json, if job `number` has written it."""
    record = files.read_json(run.state)
    return str(record["state"]) if record.get("job") == number else None


def is_stop_requested(run: RunFolder, number: int) -> bool:
    return storage.exists(file(run, number, "stop"))


def create(run: RunFolder, number: int, **details: str | float | dict[str, str] | None) -> Job:
    """Records job `number`. Of simultaneous launches one succeeds, and the others raise UserError."""
    me, inode = psutil.Process(), storage.retry_briefly(run.path.stat).st_ino
    job = Job(number, time.time(), str(run.path), inode, socket.gethostname(), me.pid, seconds_after_boot(me))
    if not files.create(file(run, number), json.dumps(asdict(job) | details)):
        raise already_live(run, read(run, number))
    return read(run, number)


def submitted(run: RunFolder, job: Job, scheduler_id: str, name: str | None, kind: str = "slurm") -> None:
    """Writes `job` again, with the id that its scheduler has given it. `kind` names that scheduler."""
    files.replace(file(run, job.number), json.dumps(asdict(replace(job, kind=kind, id=scheduler_id, name=name))))


def seconds_after_boot(process: psutil.Process) -> float:
    """The process's start time, counted from boot so that setting the clock does not change it."""
    return process.create_time() - psutil.boot_time()


def already_live(run: RunFolder, job: Job) -> UserError:
    where = f"job {job.id}" if job.id else f"process {job.pid} on {job.host}"
    return UserError(
        f"{run.path} is already running ({where}). Watch it with `keepstep status`, "
        "end it with `keepstep stop`, or give another run.dir."
    )
