"""A job of one node, whose agent joins a running job as a spare, and ends with it."""

import math
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from keepstep.errors import UserError
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import jobs
from keepstep.launch.schedulers.slurm import client, controller, environment, sbatch
from keepstep.launch.schedulers.slurm.sbatch_options import named
from keepstep.run.folder import RunFolder
from keepstep.utils import units

_NOT_FOR_SPARES: tuple[str, ...] = ("hold", "begin", "dependency", "nodelist", "mail-user", "mail-type", "requeue")
_NOT_FOR_SPARES += "switches", "segment", "spread-segments", "consolidate-segments"
# How far the spare's time limit exceeds the main job's, so that the main job gets its warning first.
_MARGIN_SECONDS = 600


def prepare(run: RunFolder, config: LaunchConfig, job: int, end: float, avoid: Sequence[str]) -> sbatch.Submission:
    """Builds the submission of a spare's job.

    `end` is the main job's time limit. The spare never gets a node in `avoid`, however long it then has to queue.
    """
    launcher, current = config.launcher, jobs.read(run, job)
    options = {name: value for name, value in named(launcher.sbatch).items() if name not in _NOT_FOR_SPARES}
    existing = {row.node for row in controller.node_rows()}  # sbatch refuses other names
    users_own = options.get("exclude") or current.variables.get("SBATCH_EXCLUDE")
    exclude = [*filter(None, [users_own]), *(node for node in avoid if node in existing)]
    options |= {"exclude": ",".join(map(str, exclude)), "job-name": f"{current.name}-spare", "no-requeue": True}
    seconds = min(units.seconds(launcher.time), max(0, end - time.time()) + _MARGIN_SECONDS)
    launcher = replace(
        launcher, nodes=1, spares=0, time=f"{math.ceil(seconds)}s", mail_user=None, mail_type=None, sbatch=options
    )
    env = current.variables | environment.of_first_job(os.environ)
    return sbatch.prepare(run, replace(config, launcher=launcher), job, (), env, joins=True)


def send(submission: sbatch.Submission) -> str:
    """Returns the job's id, or raises UserError."""
    try:
        return sbatch.send(replace(submission, scripts=submission.scripts[:1])).id
    except UserError as error:  # drop the message's last line, which is advice for a user at the command line
        raise UserError(" ".join(str(error).splitlines()[:-1]).rstrip(".") + ".") from None


def live(ids: Collection[str]) -> set[str] | None:
    """The ids among these whose jobs are queued or running. None if SLURM does not answer."""
    answer = client.run("squeue", "--noheader", f"--jobs={','.join(ids)}", "--format=%i")
    if answer.code == 0:
        return set(answer.output.split())
    return set() if "Invalid job id" in answer.error else None


def cancel(ids: Collection[str]) -> None:
    if controller.call("scancel", "--quiet", *ids) is None:
        client.warn(f"The spares' jobs {', '.join(ids)} could not be cancelled. They end as soon as they start.")
