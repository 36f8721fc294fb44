"""The scheduler interface. Only this package talks to a scheduler. docs/internals/development.md says how to add one.

A `Scheduler` is used from outside a job, to submit, query and cancel it. An `Allocation` is used from inside: it says
why the job is being signalled and when it ends, and arranges the next job. The defaults here describe a
scheduler that has no queue and cannot be asked anything.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from keepstep.launch.config import LaunchConfig, Launcher
from keepstep.launch.records.jobs import Job
from keepstep.launch.schedulers.replacer import Replacer, RunRecord
from keepstep.run.folder import RunFolder

# "ending": the job is still in the queue, in a transitional state. A "cancelled" or "ended" job has left the queue.
JobState = Literal["queued", "running", "suspended", "ending", "cancelled", "ended"]

POLL_SECONDS = 30  # sites ask that nothing polls their scheduler more often
VOLUME_DEFAULTS = ".keepstep"  # the folder on a shared volume for the paths that `Scheduler.shared_default` returns
STORAGE_EXIT_CODE = 75  # EX_TEMPFAIL: a storage outage has ended the agent, so its job should wait and try again


class Console(Protocol):
    """Where a submission prints."""

    def say(self, text: str) -> None: ...

    def relay(self, lines: Iterable[bytes]) -> None: ...


class TaskArray(Protocol):
    """Copies of one command, each on a few cores and with its number appended. They tokenize large data sets."""

    def script(self) -> str:
        """What `submit` would send."""

    def submit(self) -> str:
        """Returns the array's id."""

    def live_id(self) -> str | None:
        """The id of an earlier submission that is still queued or running."""

    def cancel(self, array_id: str) -> None: ...


class Scheduler:
    foreground = False  # `submit` returns only when the run has ended
    has_queue = False  # `state` and `cancel` work
    has_arrays = False  # `array` works
    has_dry_run = False

    def require(self, launcher: Launcher) -> None:
        """Raises UserError if this machine cannot submit."""

    def shared_default(self, config: LaunchConfig, default: Path, name: str) -> str | None:
        """A path that ends in `name`, to use if the nodes cannot reach `default`. None if `default` is to be kept."""
        return None

    def check(self, run: RunFolder, config: LaunchConfig) -> None:
        """Raises UserError for settings that this scheduler would get wrong."""

    def dry_run(self, run: RunFolder, config: LaunchConfig, job: int) -> str | None:
        """What `submit` would send, or None if it sends nothing."""
        return None

    def submit(self, run: RunFolder, config: LaunchConfig, job: Job, console: Console) -> str | None:
        """Starts `keepstep agent RUN --job N` on each node. Returns the scheduler's id for the job, if it gives one.

        An implementation must record that id with `jobs.submitted`. If the agents exit with a nonzero code, the job
        should run one more agent with `--after CODE`, which arranges the next job. It should rerun that agent for as
        long as it exits with `STORAGE_EXIT_CODE`.
        """
        raise NotImplementedError

    def state(self, job: Job) -> JobState | None:
        """The job's state, or None if the scheduler cannot be asked.

        Callers then rely on the heartbeat in the run folder.
        """
        return None

    def why_waiting(self, job: Job) -> str | None:
        """The scheduler's reason why the job is queued or short of nodes."""
        return None

    def where_output_is(self, job: Job) -> str:
        """The command that shows what a job has printed."""
        return "`keepstep logs`"

    def cancel(self, job: Job, only_queued: bool = False) -> bool:
        """Cancels the job. Returns whether the scheduler accepted the request."""
        return False

    def enter(self, job: Job, round_: str) -> None:
        """Makes `schedulers.detect` return `job` in this process. An agent calls this to join `job` from outside."""

    def array(self, home: RunFolder, config: LaunchConfig, name: str, tasks: int, command: str) -> TaskArray:
        raise NotImplementedError


@dataclass(frozen=True)
class JobStatus:
    """When a job ends, and why the scheduler is signalling it. A signal alone does not tell these apart."""

    end: float = math.inf  # the time limit, in Unix time
    preempted: bool = False
    requeued: bool = False  # the scheduler will start this job again by itself
    cancelled: bool = False  # by a person
    suspended: bool = False  # the job's agents are being terminated, and it starts again when it is resumed


@dataclass(frozen=True)
class NextJob:
    """The result of `Allocation.arrange_next_job`: how the run continues after this job."""

    text: str  # for the run's events
    continues: bool = True  # false if a person has to start the next job
    requeued: bool = False


class Allocation:
    """The job that this process runs in."""

    kind = "manual"  # as stored in the job's record
    # The scheduler starts an agent in place of each that ends, as Kubernetes does. If so, SIGTERM concerns only the
    # node that gets it, a rendezvous has no time limit, and the run continues in a new round of the same job.
    replaces_nodes = False
    # The signals that mean "save and go on in a new job". Any other means "save and stop".
    warning_signals: tuple[str, ...] = ("SIGUSR1", "SIGUSR2")
    id: str | None = None
    cluster: str | None = None  # None: the scheduler's default
    deadline = math.inf  # the time limit when the job began, in Unix time

    # What the scheduler says of this process. The flags of `keepstep agent` take precedence.
    node_name: str | None = None
    node_index = 0
    address: str | None = None  # the address at which other nodes reach this one, if not its host name
    rack = ""  # the same for nodes that may fail together
    round = "0"  # the same for all agents that were started together, and for no others
    cores: int | None = None
    memory_bytes: int | None = None
    node_count: int | None = None  # the nodes that the job was granted, if they may be fewer than it asked for

    def status(self, tries: int = 1) -> JobStatus | None:
        """The job's current status, or None if the scheduler does not answer."""
        return JobStatus()

    def replacer(self, run: RunFolder, config: LaunchConfig, job: int, record: RunRecord) -> Replacer | None:
        """What gets this job new nodes for those that it loses. None if the scheduler has no way to."""
        return None

    def arrange_next_job(self, run: RunFolder, config: LaunchConfig, job: int, avoid: Sequence[str]) -> NextJob:
        """Arranges the next job, without the nodes in `avoid`. Raises UserError if the run cannot go on."""
        raise NotImplementedError


@runtime_checkable
class BatchJob(Protocol):
    """An allocation with a fixed set of nodes and a deadline. It keeps its nodes until it is cancelled."""

    def node_names(self) -> list[str]:
        """All of the job's nodes, whether or not their agents have joined."""

    def rescue(self, run: RunFolder, job: int, cause: str, avoid: Sequence[str]) -> bool:
        """Like `arrange_next_job`, for a job that may have no leader left. Returns whether it arranged one."""

    def job_number(self, run: RunFolder, submitted_as: int) -> int:
        """The number of this job's record. A job that was requeued may have a newer one than it was submitted with."""

    def cancel(self) -> None:
        """Ends this job, and so frees its nodes."""


@runtime_checkable
class Supervisor(Protocol):
    """An allocation that keeps a process on each node, to start that node's agent again for each round."""

    def supervise(self, run: RunFolder, job: int) -> int:
        """Runs one node's agents, one round after another. Returns the node's exit code."""


def next_pause(pause: float) -> float:
    """The backoff of a loop that asks a scheduler."""
    return min(2 * pause, POLL_SECONDS)
