"""`launcher=slurm`, from a login node: submits, queries and cancels jobs."""

import os
import shutil

from keepstep.errors import UserError
from keepstep.launch.config import LaunchConfig, Launcher
from keepstep.launch.records.jobs import Job
from keepstep.launch.schedulers.base import Console, JobState, Scheduler, TaskArray
from keepstep.launch.schedulers.slurm import client, controller, environment, sbatch
from keepstep.launch.schedulers.slurm.array import JobArray
from keepstep.run import storage
from keepstep.run.folder import RunFolder

_STATES: dict[str, JobState] = {
    "PENDING": "queued",
    "RUNNING": "running",
    "SUSPENDED": "suspended",
    "CANCELLED": "cancelled",
}
_ENDED = ("BOOT_FAIL", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")


class SlurmScheduler(Scheduler):
    has_queue = True
    has_arrays = True
    has_dry_run = True

    def require(self, launcher: Launcher) -> None:
        if not launcher.dry_run and not shutil.which("sbatch"):
            raise UserError(
                "launcher=slurm, but this machine has no SLURM: sbatch is not on PATH. Submit from a login node, "
                "train here with launcher=local, or see the script with launcher.dry_run=true."
            )

    def check(self, run: RunFolder, config: LaunchConfig) -> None:
        sbatch.check(run, config)

    def dry_run(self, run: RunFolder, config: LaunchConfig, job: int) -> str:
        submission = sbatch.prepare(run, config, job, (), environment.of_user(os.environ))
        text, warning = submission.scripts[0]
        for each in filter(None, [*submission.warnings, warning]):
            client.warn(each)
        return text

    def submit(self, run: RunFolder, config: LaunchConfig, job: Job, console: Console) -> str:
        submission = sbatch.prepare(run, config, job.number, (), environment.of_user(os.environ))
        receipt = sbatch.send(submission)
        for warning in receipt.warnings:
            client.warn(warning)
        try:
            storage.retry_briefly(lambda: sbatch.record(run, job, submission, receipt))
        except OSError as error:
            problem = storage.reason(error)
            client.warn(f"Job {receipt.id} could not be recorded ({problem}). It shows as failed until it starts.")
        return receipt.id

    def state(self, job: Job) -> JobState | None:
        state = controller.slurm_state(job) if job.id else None
        if state is None:
            return None
        return "ended" if not state or state in _ENDED else _STATES.get(state, "ending")

    def why_waiting(self, job: Job) -> str | None:
        reason = controller.pending_reason(job)
        return reason and f"SLURM's reason: {reason}."

    def cancel(self, job: Job, only_queued: bool = False) -> bool:
        return controller.cancel(job, only_pending=only_queued)

    def enter(self, job: Job, round_: str) -> None:
        """Points this process's SLURM variables at the run's main job.

        If the joining agent becomes the leader, it must watch, resubmit and cancel that job, and not its own one-node
        job.
        """
        if job.id and round_.startswith(f"{job.id}-"):
            os.environ |= {"SLURM_JOB_ID": job.id, "SLURM_RESTART_COUNT": round_.split("-")[1]}
            os.environ.pop("SLURM_JOB_END_TIME", None)

    def array(self, home: RunFolder, config: LaunchConfig, name: str, tasks: int, command: str) -> TaskArray:
        return JobArray(home, config, name, tasks, command)
