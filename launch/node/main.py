"""`keepstep agent`: find the job and its leader, or become that, and serve until the job ends."""

import itertools
import json
import os
import resource
import socket
import threading
from contextlib import suppress
from pathlib import Path

from launch import jobs
from launch.leader.leader import Leader, Seat
from launch.node.agent import Agent
from launch.node.host import Node
from trainer import files
from trainer.errors import UserError
from trainer.folder import RunFolder
from trainer.wire import Channel, background


def main(run: RunFolder, job: int | None, job_id: str | None, name: str | None, index: int | None) -> int:
    """Leaders serve in numbered terms. An agent that loses its leader goes on to the next term, whose leader is
    whoever creates its file. That alone gives no power: see `Leader`."""
    env, config = os.environ, run.config()
    name = name or env.get("SLURMD_NODENAME") or socket.gethostname()
    node = Node.of(config, name, int(env.get("SLURM_NODEID", 0)) if index is None else index)
    job = job or _own_job(run, job_id)
    if job != jobs.numbers(run)[-1]:
        raise UserError(f"A newer job has taken over {run.path}. This one has nothing to do.")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a leader has a socket for each node
    # A requeued job keeps its id, and must not find its last round's leader.
    round_ = job_id or "-".join(env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    agent, state, last_leader = Agent(run, config, node), None, None
    leading: list[threading.Thread] = []
    try:
        for term in itertools.count(1):
            file, listener = jobs.file(run, job, f"{round_}.{term}.leader"), node.listen()
            # It answers before the file names it: were storage to stall in between, the others would give it up.
            leader = Leader(run, config, Seat(job, round_, name, last_leader), listener)
            if files.create(file, json.dumps({"node": name, "address": [node.host, listener.getsockname()[1]]})):
                leading.append(background(_lead, leader, file))
            else:
                leader.withdraw()
            seat = files.read_json(file)
            with suppress(OSError, KeyError):  # that leader is dead, out of reach, or has stood down
                state = agent.serve(Channel.connect(seat["address"], run.secret(), config.node_timeout))
                last_leader = seat["node"]
            if state:
                break
            if seat.get("node") == name and last_leader != name:
                raise UserError(f"{name} cannot reach itself at {node.host}. Name a network with launcher.interface.")
            last_leader = last_leader or seat.get("node", name)
    finally:
        agent.close(state)
    for thread in leading:
        thread.join()
    return int(state in ("failed", "outvoted"))


def _lead(leader: Leader, file: Path) -> None:
    leader.lead()
    with suppress(OSError):
        files.replace(file, "{}")  # so that nobody waits for it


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
