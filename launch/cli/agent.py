"""Run the agent that supervises one node's workers. Start one on each node, after `keepstep run launcher=manual`."""

import logging
import os
import signal
import socket
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from contextlib import suppress
from pathlib import Path

from keepstep.launch import processes, schedulers
from keepstep.launch.agent import main as agent
from keepstep.launch.records import agent_log, code, jobs
from keepstep.launch.schedulers.base import STORAGE_EXIT_CODE, Allocation, BatchJob, Supervisor
from keepstep.run import storage
from keepstep.run.folder import RunFolder

log = logging.getLogger(__name__)

EXAMPLES = ["runs/demo", "runs/demo --job-id first-try --index 0", "runs/demo --join"]


def command(parser: ArgumentParser, argv: list[str]) -> int:
    """A storage outage at the start is waited out. A later one exits with its own code, never as bad input."""
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder")
    parser.add_argument("--job-id", type=_word, help="outside SLURM: a new name for the job, the same on all nodes")
    parser.add_argument("--name", type=_word, help="this node's name; default: the host name")
    parser.add_argument("--index", type=int, help="orders the nodes' ranks; default: SLURM's order, then by name")
    parser.add_argument("--join", action="store_true", help="join the run's live job, as a spare")
    parser.add_argument("--job", type=int, help=SUPPRESS)  # the job's number in the run folder
    parser.add_argument("--after", type=int, help=SUPPRESS)  # the exit code of the job's agents, which have ended
    parser.add_argument("--term", type=int, default=1, help=SUPPRESS)  # the leader's term, if the round has begun
    args = parser.parse_args(argv)
    if args.join and args.job_id:
        parser.error("--join finds the live job by itself. Leave out --job-id.")
    if args.after is not None:  # the last process of a job, which has nothing to save
        for number in (signal.SIGTERM, *processes.WARNING_SIGNALS):
            signal.signal(number, signal.SIG_IGN)
    allocation, waiter = schedulers.detect(), storage.Waiter()
    run = waiter.retry("opening the run folder", lambda: RunFolder.open(args.run), storage.MISTAKES)
    try:
        if not code.is_running_from(run):
            os.execv(sys.executable, processes.command(run, *sys.argv[1:]))
        if args.join:  # its end is not the run's, so no next job is arranged after it
            return agent.join(run, args.job, args.name, args.index) if args.after is None else int(args.after)
        job = args.job
        if job and not args.job_id and isinstance(allocation, Supervisor):
            return allocation.supervise(run, job)
        if job and not args.job_id and isinstance(allocation, BatchJob):
            job = waiter.retry("finding the job", lambda: allocation.job_number(run, args.job), storage.MISTAKES)
        if args.after is not None:
            agent_log.start(run, allocation.node_name or socket.gethostname())
            return _after_agents(allocation, run, job, args.after)
        return agent.main(run, job, args.job_id, args.name, args.index, args.term)
    except OSError as error:
        if error.errno not in storage.OUTAGE_ERRNOS:
            raise
        with suppress(OSError):  # stderr may be a file on the storage that is unavailable
            print(f"keepstep: {error}", file=sys.stderr)
        return STORAGE_EXIT_CODE


def _after_agents(allocation: Allocation, run: RunFolder, job: int, exit_code: int) -> int:
    """Arranges the next job if needed, after an agent has exited with a nonzero code. Returns the job's exit code."""
    if jobs.recorded_state(run, job) in ("finished", "stopped", "queued"):
        return 0
    if exit_code == 2:
        log.info("No job follows: the agents exited with code 2, a user error that another job would repeat.")
        return exit_code
    if isinstance(allocation, BatchJob) and allocation.rescue(run, job, f"The agents ended with code {exit_code}", ()):
        return 0
    return exit_code


def _word(text: str) -> str:
    if not text.replace("-", "").replace("_", "").replace(".", "").isalnum():
        raise ArgumentTypeError("use letters, digits, _, . and -")
    return text
