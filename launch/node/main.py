"""`keepstep agent`: find the job and its leader, or become that, and serve until the job ends."""

import json
import os
import socket
import sys
from contextlib import suppress

from launch import jobs
from launch.leader.leader import Leader
from launch.node.agent import Agent
from launch.node.host import Node
from trainer import files
from trainer.errors import UserError
from trainer.folder import RunFolder
from trainer.wire import Channel, background


def main(run: RunFolder, job: int | None, job_id: str | None, name: str | None, index: int | None) -> int:
    env, config = os.environ, run.config()
    name = name or env.get("SLURMD_NODENAME") or socket.gethostname()
    node = Node.of(config, name, int(env.get("SLURM_NODEID", 0)) if index is None else index)
    job = job or _own_job(run, job_id)
    if job != jobs.numbers(run)[-1]:
        raise UserError(f"A newer job has taken over {run.path}. This one has nothing to do.")
    agent = Agent(run, config, node)
    state = "failed"
    try:
        # A requeued job keeps its id, and must not find its last round's leader.
        round_ = job_id or f"{env.get('SLURM_RESTART_COUNT', 0)}-{env.get('SLURM_STEP_ID', 0)}"
        seat, listener = jobs.file(run, job, f"{round_}.leader"), node.listen()
        leading = None
        if files.create(seat, json.dumps({"address": [node.host, listener.getsockname()[1]]})):
            leading = background(Leader(run, config, job, listener).lead)
        else:
            listener.close()
        state = agent.serve(Channel.connect(files.read_json(seat)["address"], run.secret()))
        if leading:
            leading.join()
    except OSError as error:
        print(f"keepstep: {name} cannot take part in the job: {error}", file=sys.stderr)
    finally:
        agent.close(state)
    return int(state == "failed")


def _own_job(run: RunFolder, job_id: str | None) -> int:
    """The record of a job that the user started. Its first agent makes it."""
    about = {"kind": "manual" if job_id else "slurm", "id": job_id or os.environ.get("SLURM_JOB_ID")}
    if not about["id"]:
        raise UserError("Outside a SLURM job, give --job-id: a name that is the same on all nodes, and new.")
    for last_try in (False, True):
        job = jobs.latest(run)
        if job and (job.id, job.folder) == (about["id"], str(run.path)):
            return job.number
        with suppress(*([] if last_try else [UserError])):  # another agent of this job may have been first
            return jobs.claim(run, **about).number
    raise AssertionError("the last try returns or raises")
