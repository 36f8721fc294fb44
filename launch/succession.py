"""How a SLURM job hands its run on to the next, from a compute node."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from launch import jobs, journal, scheduler, slurm, status
from trainer import files
from trainer.config import Config
from trainer.errors import UserError
from trainer.folder import RunFolder

_FIRST_JOB_ONLY = ("hold", "begin", "dependency")


class NoProgress(UserError):
    pass


def submit(run: RunFolder, config: Config, job: int, avoid: Sequence[str]) -> str:
    """A new job starts at once, where a requeued one waits until SLURM has missed the dead node. Raises UserError."""
    if config.launcher.kind != "slurm":
        raise UserError("The job's script is not keepstep's.")
    step = files.read_json(run.state).get("best_step", 0)
    recent = [jobs.read(run, number) for number in jobs.numbers(run)[-config.recovery.max_restarts - 1 :]]
    if len(recent) > config.recovery.max_restarts and all(earlier.follows_step == step for earlier in recent):
        raise NoProgress(f"{len(recent)} jobs in a row have taken no new step (recovery.max_restarts).")
    sbatch = {name: value for name, value in config.launcher.sbatch.items() if name not in _FIRST_JOB_ONLY}
    successor = jobs.create(run, job + 1, follows_step=step)
    try:
        return slurm.submit(run, replace(config, launcher=replace(config.launcher, sbatch=sbatch)), successor, avoid)
    except (UserError, OSError) as error:
        jobs.file(run, successor.number).unlink()
        raise UserError(str(error)) from None


def requeue(run: RunFolder, config: Config, own: scheduler.OwnJob, avoid: Sequence[str]) -> bool:
    """For a user's own script, or a site that refuses sbatch on its compute nodes."""
    return own.requeue(slurm.placement(run, config, avoid)[1])


def after_srun(run: RunFolder, job: int, code: int) -> int:
    """The batch script's exit code, where some agent's was not 0. A 2 is a mistake that another job would repeat."""
    state = files.read_json(run.state)
    well = state.get("job") == job and state["state"] in ("finished", "stopped", "queued")
    return 0 if well or (code != 2 and rescue(run, job, f"The agents ended with code {code}")) else code


def rescue(run: RunFolder, job: int, cause: str, avoid: Sequence[str] = ()) -> bool:
    """For a job that has no leader left, and that SLURM takes to be running. Returns whether the run goes on."""
    config, state = run.config(), files.read_json(run.state)
    own = scheduler.own_job(config)
    ended = state.get("job") == job and state["state"] in jobs.ENDED
    if not own or ended or config.resolved.check_only or jobs.file(run, job, "stop").exists():
        return False
    if not (standing := own.standing()) or standing.cancelled or standing.requeued or jobs.numbers(run)[-1] != job:
        return False  # SLURM does not answer a node that is cut off
    try:
        text = f"{cause}. Submitted job {submit(run, config, job, avoid)}."
    except UserError as error:
        if jobs.numbers(run)[-1] != job:  # another survivor was first
            return False
        hopeless = isinstance(error, NoProgress) or own.restarts >= config.recovery.max_restarts
        if not hopeless and requeue(run, config, own, avoid):
            return True
        status.amend(run, job=job, state="failed", cause=f"{cause}. {error}")
        own.cancel()
        return False
    with suppress(OSError):
        journal.append(run.events, journal.event("new_job", text, cause=cause))
    own.cancel()
    return True
