"""Tokenizes a source as a job array. Its tasks run a frozen copy of the code, and need no network."""

import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

from keepstep.errors import UserError
from keepstep.launch import processes, schedulers
from keepstep.launch.records import code
from keepstep.launch.schedulers.base import POLL_SECONDS, TaskArray
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config
from keepstep.trainer.data import tokenizer
from keepstep.trainer.data.prepare import Preparation
from keepstep.trainer.preprocess import pool

_ERROR_FILE = "job/fault"  # a task that finds bad data writes its message here


def run(job: Preparation, config: Config, tick: Callable[[], object]) -> None:
    """Returns once all parts are tokenized. Resubmits an array that ends early, as long as each one makes progress."""
    home = RunFolder(job.folder / "job")
    tasks = min(len(job.parts), config.data.prepare_jobs)
    command = processes.command(home, "_prepare", str(job.folder), str(tasks), python=config.launcher.python)
    name = f"keepstep-data-{job.folder.name[:8]}"
    array = schedulers.get(config.launcher.kind).array(home, config, name, tasks, shlex.join(command))
    if config.launcher.dry_run:
        advice = "The data needs this job array first. Prepare it without launcher.dry_run."
        raise UserError(f"{advice}\n\n{array.script()}")
    progress_at_submission = None
    while True:
        array_id = array.live_id()  # an interrupted earlier call may have left its array running
        if not array_id:
            progress = [job.progress(number) for number in range(len(job.parts))]
            if progress == progress_at_submission:
                raise UserError(f"The job array made no progress. See its logs in {home.logs}, and launch again.")
            progress_at_submission = progress
            (job.folder / _ERROR_FILE).unlink(missing_ok=True)
            home.logs.mkdir(parents=True, exist_ok=True)
            code.freeze(home)
            array_id = array.submit()
        hint = "Ctrl-C leaves it running; repeat this command to wait again."
        print(f"Waiting for job array {array_id}. {hint}", file=sys.stderr)
        if _wait(job, array, array_id, tick):
            return


def _wait(job: Preparation, array: TaskArray, array_id: str, tick: Callable[[], object]) -> bool:
    """Returns True once all parts are done, or False if the array ends before that."""
    left = list(range(len(job.parts)))
    asked_at = time.monotonic()
    while True:
        has_ended = False
        if time.monotonic() - asked_at >= POLL_SECONDS:
            has_ended = not array.live_id()
            asked_at = time.monotonic()
        tick()
        while left and job.progress(left[-1])["whole"]:
            left.pop()
        if storage.exists(job.folder / _ERROR_FILE):
            array.cancel(array_id)
            raise UserError(storage.retry_briefly((job.folder / _ERROR_FILE).read_text))
        if not left or has_ended:
            return not left
        time.sleep(1)


def task(folder: str, tasks: str, number: str) -> int:
    """One task of the array: tokenizes its share of the parts. Returns the exit code."""
    job = Preparation(Path(folder))
    try:
        mine = range(int(number), len(job.parts), int(tasks))
        pool.work(job, tokenizer.load(job.tokenizer, saved=job.folder / "tokenizer"), mine)
    except UserError as error:
        files.create(job.folder / _ERROR_FILE, str(error))
        return 2
    return 0
