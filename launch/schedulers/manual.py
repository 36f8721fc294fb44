"""`launcher=manual`: the user starts `keepstep agent` on each node.

Agents that a user's own batch script starts under a known scheduler use that scheduler's `Allocation`, not this one.
"""

from collections.abc import Sequence

from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import jobs
from keepstep.launch.schedulers.base import Allocation, Console, NextJob, Scheduler
from keepstep.run.folder import RunFolder


class ManualScheduler(Scheduler):
    def submit(self, run: RunFolder, config: LaunchConfig, job: jobs.Job, console: Console) -> None:
        console.say(f"{run.path} is ready. Start this once on each node:\n  keepstep agent {run.for_shell()}")
        jobs.file(run, job.number).unlink()  # the first agent records the real job


class ManualAllocation(Allocation):
    def arrange_next_job(self, run: RunFolder, config: LaunchConfig, job: int, avoid: Sequence[str]) -> NextJob:
        text = "Stopped: the run needs a new job. Start its agents again, with a new --job-id."
        return NextJob(text, continues=False)
