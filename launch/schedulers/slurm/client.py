"""Runs SLURM's commands: here if they are installed, and otherwise through the job's batch script.

A container has no SLURM commands. The batch script is outside it, and serves a *relay*: a private folder in the run
folder. An agent leaves a command there as `NAME.ask`, and the script leaves the result as `NAME.answer`.
"""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from keepstep.launch import processes
from keepstep.run import files, storage

RELAY_VARIABLE = "SLURM_KEEPSTEP_RELAY"  # srun passes on names that start with SLURM_, even under --export=NONE
# The user's defaults for these commands would hide jobs and nodes, or send the question to another cluster.
FILTER_PREFIXES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS")


@dataclass(frozen=True)
class Result:
    code: int | None  # None: the command could not be run, or gave no answer in time
    output: str = ""
    error: str = ""


def installed() -> bool:
    return shutil.which("squeue") is not None


def relay() -> Path | None:
    """The folder through which commands go, where they cannot be run here."""
    folder = os.environ.get(RELAY_VARIABLE)
    return Path(folder) if folder and not installed() else None


def available() -> bool:
    return installed() or relay() is not None


def run(*command: str, seconds: float = 30) -> Result:
    """Runs any SLURM command but sbatch, with times printed as Unix times."""
    if folder := relay():
        return _run_through(folder, command, "", seconds)
    env = {name: value for name, value in os.environ.items() if not name.startswith(FILTER_PREFIXES)}
    return _run_here(command, "", env | {"SLURM_TIME_FORMAT": "%s"}, seconds)


def sbatch(script: str, variables: Mapping[str, str], env: Mapping[str, str], seconds: float = 120) -> Result:
    """Submits `script` on standard input, so that submitting needs no space in the run folder.

    `env` may hold secrets, and never goes through the relay: the batch script has its own copy.
    """
    if folder := relay():
        settings = [f"{name}={value}" for name, value in variables.items()]
        return _run_through(folder, ["sbatch", *settings], script, seconds)
    return _run_here(["sbatch", "--parsable"], script, {**env, **variables}, seconds)


def cluster_flag(cluster: str | None) -> list[str]:
    """The --clusters flag, if the cluster is not the local one.

    Naming the local cluster would need the accounting database, which may be down.
    """
    return [f"--clusters={cluster}"] if cluster and cluster != _local_cluster() else []


def rows(output: str) -> list[str]:
    """The lines that squeue or sinfo has printed, without the headings that --clusters adds."""
    return [line.strip() for line in output.splitlines() if line.strip() and not line.startswith("CLUSTER:")]


def warn(text: str) -> None:
    """Prints a warning, waiting at most a second: a job's log is in the run folder, and must not block a handover."""
    with suppress(OSError):  # stderr is unavailable, so there is nowhere to report that
        storage.within(1, lambda: print(f"Warning: {text}", file=sys.stderr, flush=True))


@functools.cache
def _local_cluster() -> str | None:
    found = re.search(r"^ClusterName\s*= (\S+)", run("scontrol", "show", "config").output, re.MULTILINE)
    return found[1] if found else None


def _run_here(command: Sequence[str], text: str, env: Mapping[str, str], seconds: float) -> Result:
    program = shutil.which(command[0])
    if not program:
        return Result(None, error=f"{command[0]} is not on PATH")
    # SLURM signals every process of a job, as at a requeue. The command inherits this mask, and so runs to its end.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, *processes.WARNING_SIGNALS))
    try:
        done = subprocess.run(
            [program, *command[1:]], input=text, capture_output=True, text=True, timeout=seconds, env=env
        )
    except subprocess.TimeoutExpired:
        return Result(None, error=f"{command[0]} gave no answer in {seconds:.0f} s")
    except OSError as error:
        return Result(None, error=f"{command[0]} could not be run: {storage.reason(error)}")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return Result(done.returncode, done.stdout, done.stderr.strip())


def _run_through(folder: Path, command: Sequence[str], text: str, seconds: float) -> Result:
    """Runs a command through the relay.

    Both files hold NUL-terminated fields. The request has stdin and then the arguments. The answer has the exit code,
    stdout and stderr.
    """
    name = uuid.uuid4().hex
    ask, answer = folder / f"{name}.ask", folder / f"{name}.answer"
    deadline = time.monotonic() + seconds

    def exchange() -> Result:
        files.replace(ask, "".join(f"{field}\0" for field in (text, *command)))
        # List the folder instead of testing for the file: NFS caches that a name is absent, but revalidates a listing.
        while answer.name not in storage.names(folder):
            if time.monotonic() > deadline:
                ask.unlink(missing_ok=True)
                raise TimeoutError(f"no answer in {seconds:.0f} s")
            time.sleep(0.1)
        code, output, error, _ = storage.retry_briefly(answer.read_text).split("\0")
        with suppress(OSError):  # the script removes the whole folder at the end
            answer.unlink()
        return Result(int(code), output, error.strip())

    try:
        return storage.within(seconds + 1, exchange)
    except OSError as error:
        return Result(None, error=f"the batch script could not be asked to run {command[0]}: {storage.reason(error)}")
