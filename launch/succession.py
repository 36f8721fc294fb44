"""How a SLURM job hands its run on to the next, from a compute node."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from launch import jobs, journal, scheduler, slurm, status
from trainer import files
from trainer.config import Config
from trainer.errors import UserError
from trainer.folder import RunFolder

REQUEUED = "Requeued the job."
_FIRST_JOB_ONLY = ("hold", "begin", "dependency")


def hand_on(run: RunFolder, config: Config, job: int, own: scheduler.OwnJob, avoid: Sequence[str]) -> str:
    """Returns what was done. Raises UserError if the run cannot go on. Of several callers, one acts.

    A new job starts at once, where a requeued one waits until SLURM has missed the dead node. Requeueing is for a
    user's own script, and for sites that refuse sbatch on their compute nodes.
    """
    step, budget = files.read_json(run.state).get("best_step", 0), config.recovery.max_restarts
    recent = [jobs.read(run, number) for number in jobs.numbers(run)[-budget - 1 :]]
    if recent[-1].number == job and len(recent) > budget and all(earlier.follows_step == step for earlier in recent):
        raise UserError(f"{len(recent)} jobs in a row have taken no new step (recovery.max_restarts).")
    refusal = "SLURM refused to requeue it."
    if config.launcher.kind == "slurm":
        try:
            successor = jobs.create(run, job + 1, follows_step=step)
        except UserError:
            return "The next job has been submitted."
        sbatch = {name: value for name, value in config.launcher.sbatch.items() if name not in _FIRST_JOB_ONLY}
        try:
            next_config = replace(config, launcher=replace(config.launcher, sbatch=sbatch))
            return f"Submitted job {slurm.submit(run, next_config, successor, avoid)}."
        except (UserError, OSError) as error:
            jobs.file(run, successor.number).unlink()
            refusal = str(error)
    if own.requeue(slurm.placement(run, config, avoid)[1]):
        return REQUEUED
    raise UserError(f"The next job could not be started: {refusal} `keepstep resume` continues the run.")


def after_srun(run: RunFolder, job: int, code: int) -> int:
    """The batch script's exit code, where some agent's was not 0. A 2 is a mistake that another job would repeat."""
    state = files.read_json(run.state)
    well = state.get("job") == job and state["state"] in ("finished", "stopped", "queued")
    return 0 if well or (code != 2 and rescue(run, job, f"The agents ended with code {code}", ())) else code


def rescue(run: RunFolder, job: int, cause: str, avoid: Sequence[str]) -> bool:
    """For a job that may have no leader left. Returns whether this call has handed the run on.

    It waits for as long as SLURM cannot be reached, unless the run folder shows that someone else has the run.
    """
    config, state = run.config(), files.read_json(run.state)
    own = scheduler.own_job(config)
    if not own or config.resolved.check_only or (state.get("job") == job and state["state"] in jobs.ENDED):
        return False
    while not (standing := own.standing()) and files.read_json(run.state) == state and shutil.which("squeue"):
        time.sleep(config.node_timeout)
    taken = files.read_json(run.state) != state or jobs.numbers(run)[-1] != job
    if not standing or taken or standing.cancelled or standing.requeued:
        return False
    if jobs.file(run, job, "stop").exists():
        own.cancel()
        return False
    try:
        if config.launcher.kind != "slurm" and own.restarts > config.recovery.max_restarts:
            raise UserError(f"It has been requeued {own.restarts} times.")
        done = hand_on(run, config, job, own, avoid)
    except UserError as error:
        status.amend(run, job=job, state="failed", cause=f"{cause}. {error}")
        own.cancel()
        return False
    if done.startswith("Submitted"):
        with suppress(OSError):
            journal.append(run.events, journal.event("new_job", f"{cause}. {done}", cause=cause))
        own.cancel()
    return True
