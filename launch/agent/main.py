"""`keepstep agent`: finds the job, takes part in electing its leader, and serves leaders until the job ends."""

import gc
import logging
import os
import resource
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from keepstep.errors import UserError
from keepstep.launch import schedulers
from keepstep.launch.agent.agent import Agent
from keepstep.launch.agent.election import Election, Winner
from keepstep.launch.agent.host import Node, unresolved
from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.leader import Leader
from keepstep.launch.leader.succession.term import Term
from keepstep.launch.records import agent_errors, agent_log, claims, configs, jobs
from keepstep.launch.schedulers import liveness
from keepstep.launch.schedulers.base import Allocation
from keepstep.protocol.channel import Channel
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder
from keepstep.utils import clock, threads

log = logging.getLogger(__name__)

_LAST_WRITE_SECONDS = 5
_BAD_ENDS = ("failed", "outvoted", "refused")
_MOST_LEADER_ERRORS = 3  # how often this node may resign as leader after an error in its own leader code


def main(
    run: RunFolder, job: int | None, job_id: str | None, name: str | None, index: int | None, term: int = 1
) -> int:
    allocation, waiter = schedulers.detect(), storage.Waiter()
    config = _read_config(run, waiter)
    name = name or allocation.node_name or socket.gethostname()
    job = job or waiter.retry("recording the job", partial(_own_job, run, job_id, allocation), storage.MISTAKES)
    list_jobs = partial(run.while_mounted, partial(jobs.numbers, run))
    if job != waiter.retry("listing the jobs", list_jobs, storage.MISTAKES)[-1]:
        raise UserError(f"A newer job has taken over {run.path}. This one has nothing to do.")
    round_ = job_id or allocation.round
    _begin(run, name, job, round_)
    try:
        node = Node.of(config, name, allocation.node_index if index is None else index)
        state = serve_leaders(run, config, replace(node, rack=allocation.rack), job, round_, term)
    except UserError as error:
        agent_errors.write(run, job, round_, name, str(error))
        raise
    return int(state in _BAD_ENDS)


def join(run: RunFolder, wanted: int | None, name: str | None, index: int | None) -> int:
    """`keepstep agent --join`. With `wanted`, it joins only the job of that number."""
    own, waiter = schedulers.detect(), storage.Waiter()
    config = _read_config(run, waiter)
    job, claim = waiter.retry("finding the job", partial(_live_job, run, wanted), storage.MISTAKES)
    schedulers.get(job.kind).enter(job, claim.round)
    name = name or own.node_name or socket.gethostname()
    if name in claim.recovery.roster:
        raise UserError(f"The job has a node called {name} already. Give this one another, with --name.")
    _begin(run, name, job.number, claim.round)
    node = Node.of(config, name, len(claim.recovery.roster) if index is None else index)
    node = replace(node, rack=own.rack, is_guest=True, guest_job=own.id)
    state = serve_leaders(run, config, node, job.number, claim.round, claim.term)
    print(f"{name} has left the job: {state}. `keepstep logs {run.for_shell()}` has the events.")
    return int(state in _BAD_ENDS)


def _live_job(run: RunFolder, wanted: int | None) -> tuple[jobs.Job, claims.Claim]:
    job, claim = jobs.latest(run), claims.latest(run)
    has_ended = files.read_json(run.state).get("state") in (*jobs.ENDED, "queued")
    if job and claim.job == job.number == (wanted or job.number) and not has_ended and liveness.is_live(run, job):
        return job, claim
    raise UserError(f"{run.path} has no job to join: it has ended, or has not begun to train. See `keepstep status`.")


def _read_config(run: RunFolder, waiter: storage.Waiter) -> LaunchConfig:
    config = waiter.retry("reading the config", partial(configs.read, run), storage.MISTAKES)
    waiter.retry("reading the run's id and secret", lambda: (run.id, run.secret()), storage.MISTAKES)
    return config


def _begin(run: RunFolder, name: str, job: int, round_: str) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a leader has a socket for each node
    agent_log.start(run, name)
    log.info(
        "The agent of job %d, round %s, starts as process %d on %s.", job, round_, os.getpid(), socket.gethostname()
    )


def serve_leaders(run: RunFolder, config: LaunchConfig, node: Node, job: int, round_: str, first_term: int = 1) -> str:
    """Elects and serves leaders until the job ends, and returns how it ended.

    Each leader has a numbered *term*. An agent that loses its leader takes part in the election for the next term.
    """
    _tune_interpreter(config.launcher.nodes)
    agent = Agent(run, config, node, f"{job}.{round_}")
    election = Election(run, config, node, job, round_, agent.backlog)
    state, last_leader, term = None, None, first_term - 1
    led: dict[Leader, threading.Thread] = {}
    try:
        while not state:
            # Each candidate listens before it runs for election. Otherwise, if storage stalled between the two, the
            # other agents could not connect to the winner, and would take it for dead.
            listener, term = node.listen(), term + 1
            address = node.address_of(listener)
            may_resign = sum(leader.resigned_on_error for leader in led) < _MOST_LEADER_ERRORS
            candidacy = Term(job, round_, node.name, last_leader, term, address, agent.leader_gave_way, may_resign)
            leader = Leader(run, config, candidacy, listener)
            winner = election.hold(term, address)
            term = winner.term
            log.info("The leader of term %d is %s.", term, winner.node or "gone already")
            if winner.address == address:
                led[leader] = threads.background(_lead, leader, election.file(term))
            else:
                leader.withdraw()
            if channel := _connect(run, config, winner):
                state, last_leader = agent.serve(channel, election.address), winner.node
            elif winner.address == address and not leader.has_left:
                raise UserError(
                    f"{node.name} cannot reach itself at {node.host}. Name a network with launcher.interface."
                )
            else:
                last_leader = last_leader or winner.node or node.name
    finally:
        agent.close(state)
    for leader, thread in led.items():
        if not leader.resigned:
            thread.join()
    return state


def _tune_interpreter(nodes: int) -> None:
    """Tunes the GIL and garbage collection for a large job's leader, with its threads per node and objects per rank."""
    sys.setswitchinterval(max(0.005, nodes / 5000))  # each thread that waits for the GIL wakes this often
    gc.set_threshold(max(700, 100 * nodes))


def _connect(run: RunFolder, config: LaunchConfig, winner: Winner) -> Channel | None:
    """Connects to the election's winner. Returns None if it is dead, unreachable, or no longer the leader."""
    began = clock.now()
    while winner.address:
        try:
            return Channel.connect(winner.address, run.secret(), config.node_timeout)
        except socket.gaierror as error:  # this says nothing of the leader, and a name server may be back soon
            if clock.since(began) > config.node_timeout:
                raise unresolved(winner.address[0], error) from None
            time.sleep(0.5)
        except OSError as error:
            log.warning("The leader of term %d, %s, does not answer: %s", winner.term, winner.node, error)
            break
    return None


def _lead(leader: Leader, file: Path) -> None:
    leader.lead()
    with suppress(OSError):  # emptying the term's file only saves a late agent from waiting for this leader
        storage.within(_LAST_WRITE_SECONDS, partial(files.replace, file, "{}"))


def _own_job(run: RunFolder, job_id: str | None, allocation: Allocation) -> int:
    """The number of a job that the user has started. Its first agent creates the record."""
    if job_id:
        fields: dict[str, str | None] = {"kind": "manual", "id": job_id}
    elif allocation.id:
        fields = {"kind": allocation.kind, "id": allocation.id, "cluster": allocation.cluster}
    else:
        raise UserError("Outside a SLURM job, give --job-id: a name that is the same on all nodes, and new.")

    def find_or_claim() -> int:
        job = jobs.latest(run)
        if job and (job.id, job.folder) == (fields["id"], str(run.path)):
            return job.number
        return liveness.claim(run, **fields).number

    try:
        return find_or_claim()
    except UserError:  # another agent of this job may have been first
        return find_or_claim()
