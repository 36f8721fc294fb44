"""Every message between the processes of a job, grouped by sender and receiver.

Workers, the fork server and the copier talk only to their node's agent, and agents to the leader. On the wire a message
is a JSON object with its fields, and its class's name as `kind`. All processes of a job run the same frozen code, so
messages are not a stored format, and may change freely.

A *part* is a manifest that lists only some of a checkpoint's files. A *place* says where one copy of a file can be
read. A *held file* is a copy on some node, given as its part and its place. A node's *holder* is the node that keeps
its replicas.
"""

import logging
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Generic, Literal, TypeVar, dataclass_transform

from keepstep.run.files import JsonDict

log = logging.getLogger(__name__)

Address = tuple[str, int]  # host, port
Key = tuple[int, int]  # of a checkpoint: attempt, step
Phase = Literal["start-up", "compile", "step", "evaluation", "saving", "callbacks", "unwatched"]

_TUPLES = (Address, Address | None, Key, Key | None)  # JSON turns these into lists
_KINDS: dict[str, type["Message"]] = {}


@dataclass_transform(field_specifiers=(field,))
class Message:
    """Each subclass is a dataclass."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _KINDS[cls.__name__] = dataclass(cls)


def encode(message: Message) -> JsonDict:
    return {"kind": type(message).__name__, **vars(message)}


def decode(plain: JsonDict) -> Message | None:
    """Logs a message of an unknown kind, and returns None for it."""
    name = plain.pop("kind")
    kind = _KINDS.get(name)
    if kind is None:
        log.warning("Ignoring a message of an unknown kind: %s.", name)
        return None
    for each in fields(kind):  # type: ignore[arg-type]
        if isinstance(plain[each.name], list) and each.type in _TUPLES:
            plain[each.name] = tuple(plain[each.name])
    return kind(**plain)


class Bundle(Message):
    """Several messages sent as one. In a large job, the leader's load depends mostly on the number of messages."""

    plain: list[JsonDict]

    @classmethod
    def of(cls, messages: Iterable[Message]) -> "Bundle":
        return cls(list(map(encode, messages)))

    def messages(self) -> list[Message]:
        return list(filter(None, (decode(dict(plain)) for plain in self.plain)))


class Report(Message):
    """A message for the leader. The agent fills in `attempt`, and `rank` for a worker's. The leader fills in `node`."""

    _: KW_ONLY
    attempt: int = 0
    rank: int = 0
    node: str = ""


class Reply(Report):
    _: KW_ONLY
    id: str = ""  # the id of the request that this answers


R = TypeVar("R", bound=Reply)


class Request(Message, Generic[R]):
    """A message from the leader that gets one reply, of type R."""

    _: KW_ONLY
    id: str = ""


# ---- Leader to agent, and the agent's reply


class Halted(Reply):
    unkillable: bool  # a worker has outlived SIGKILL
    waiting: bool  # a worker cannot die until its storage answers


class Halt(Request[Halted]):
    """Kill the workers, and cancel the attempt's copies."""


class HeldFiles(Reply):
    """The checkpoint files that a node has. The files of one step share most of their manifest, which is sent once."""

    steps: list[JsonDict]  # the manifest of each step, without its files
    # For each file: its index in `steps`, its entry in the manifest, and its place.
    files: list[tuple[int, JsonDict, JsonDict]]

    @classmethod
    def of(cls, held_files: list[JsonDict]) -> "HeldFiles":
        """Packs a list of held files. Each has one file's `part` of a manifest, and its `place`."""
        packed = cls([], [])
        for held_file in held_files:
            step = held_file["part"] | {"files": []}
            if step not in packed.steps:
                packed.steps.append(step)
            packed.files.append((packed.steps.index(step), held_file["part"]["files"][0], held_file["place"]))
        return packed

    def unpacked(self) -> list[JsonDict]:
        return [{"part": self.steps[step] | {"files": [file]}, "place": place} for step, file, place in self.files]


class ListHeldFiles(Request[HeldFiles]):
    """Which checkpoint files are in this node's memory and on its disk?"""


class Positions(Reply):
    positions: list[tuple[int, list[int]]]  # rank, position


class Diagnose(Request[Positions]):
    """The job hangs. Ask each worker how far it is, and dump its stack into its log."""


class ProbeResult(Reply):
    reading: str | None  # why reading fails, or None if it works. Likewise for writing.
    writing: str | None


class ProbeStorage(Request[ProbeResult]):
    """Can this node use the run folder and the data?"""


class GpuHealth(Reply):
    gpus: int
    problems: list[str]
    slowdowns: list[str] = field(default_factory=list)  # problems that slow a GPU, and may be temporary
    model: str = ""
    links: dict[str, bool] = field(default_factory=dict)  # NVLinks and InfiniBand ports: whether each is up
    hardware_events: list[str] = field(default_factory=list)  # Xids that are not fatal, since the last check
    application_events: list[str] = field(default_factory=list)


class CheckGpus(Request[GpuHealth]):
    """Ask the driver about this node's GPUs. No worker may be running."""


class TierSpeed(Reply):
    figures: JsonDict  # `write` and `read` in bytes a second and `free` in bytes, or else `error`


class MeasureTier(Request[TierSpeed]):
    tier: str


class BacklogEntries(Reply):
    entries: list[JsonDict]


class GetBacklog(Request[BacklogEntries]):
    """Asks for the metrics rows and events that the last leader may not have written."""


class Running(Reply):
    can_go_on: bool  # the workers of `attempt` are training, and have not been told to stop
    answers: int  # how many `SaveResult` and `MismatchVerdict` messages leaders have sent to these workers
    device: str
    ranks: int = 0
    mismatch: JsonDict | None = None  # the fields of a `Mismatch` that has had no verdict yet


class DescribeAttempt(Request[Running]):
    """A new leader asks whether it can take over the running workers without restarting them."""


# ---- Leader to agent


class Adopt(Message):
    """The new leader takes over the running attempt. The agent sends the reports that this leader has missed."""

    claim: int


class ReplicateTo(Message):
    holder: Address | None  # the address of the copier that keeps this node's replicas from now on


class Invitation(Message):
    """The result of an election, for an agent that may be unable to read it from storage."""

    term: int
    node: str
    address: Address


class KeepEntry(Message):
    """Tells an agent to keep a copy of a metrics row or an event until the leader has written it."""

    entry: JsonDict
    # Orders entries across leaders: the first attempt of the leader's term, and a count within that term.
    number: tuple[int, int]
    written: tuple[int, int]  # all entries up to this number are in the run folder
    is_first_keeper: bool = False


class GivingWay(Message):
    """The leader resigns. Its node is alive, and will join the next leader."""


class EndJob(Message):
    state: str  # the run's state, or "dismissed" (this node must leave), "outvoted" (no quorum) or "refused"
    cause: str = ""  # why a newcomer is refused


# ---- Leader to the workers, through their agent


class Start(Message):
    """The agent forks its workers, and passes this on to each."""

    attempt: int
    ranks: int
    first_rank: int  # this node's first rank


class StartCheck(Start):
    test: Literal["product", "all_reduce"]


class StartTraining(Start):
    run_id: str  # so that a worker can start while the run folder is unavailable
    nodes: int
    resuming: bool
    newest_slot: int | None  # the snapshot slot that holds the step being resumed
    last_saves: dict[str, tuple[int, float]]  # by tier: the step, and its age in seconds
    copy_seconds: dict[str, float]  # by tier: how long its last save took
    seconds_run: float
    restarts: int
    losses: list[float]  # the losses of the latest steps
    # The batch that ended the last attempt, to be run once without an update first. A batch is identified by its first
    # sample.
    suspect: int | None
    skipped: list[int]
    accepted: list[int]  # batches that are trained on although their loss spikes
    expected: JsonDict = field(default_factory=dict)  # the fields of a `proof.Expected`
    needs_gpus: bool = False  # the job has had them, so train.device=auto may not fall back on the CPU
    replicated: Key | None = None  # the snapshot to keep in memory until a newer one is replicated
    replicated_slot: int | None = None  # the slot that holds that snapshot
    trusted_step: int = 0  # replays have verified the state up to this step, even if its checkpoint says less
    disputed_step: int | None = None  # a step on which nodes disagreed. Workers replay it and report all checksums.
    script_began: float | None = None  # when an earlier attempt first started the script, if that has not attached
    attaches: bool = True  # see `WorkerError.ends_attaching`


class StoreAddress(Message):
    address: Address  # of the process group's TCPStore


class CheckpointFiles(Message):
    """Answers `NeedCheckpoint`."""

    rank: int
    manifest: JsonDict
    places: dict[str, list[JsonDict]]  # by file name, nearest first


class SaveResult(Message):
    tier: str
    key: Key
    saved: bool
    seconds: float


class MismatchVerdict(Message):
    """Answers `Mismatch`: save the state and stop, so that a spare can compute the same step."""


class SaveAndStop(Message):
    """End the attempt at the next step boundary, with a checkpoint in shared storage."""

    sigterm_is_coming: bool = False  # the scheduler is sending it to every process of the job


# ---- Leader or agent to the copier, and the copier to its agent


class CopyResult(Reply):
    tier: str
    error: str | None
    retryable: bool
    seconds: float = 0  # how long a replica kept the network busy


class CopyFiles(Request[CopyResult]):
    tier: str
    attempt: int  # the number of the leader's claim, which names the staging folder
    files: list[JsonDict]  # each with its `part` of a manifest, and the `place` to read it from
    holder: Address | None = None  # for the peer tier: the receiving copier. `keep` is the replica that it must keep.
    keep: Key | None = None


class PruneLocal(Message):
    """Delete the local tier's checkpoints from `first` to `last`, except `keep`."""

    first: Key
    last: Key
    keep: Key | None


class CancelCopies(Message):
    attempt: int


class ServeSlot(Message):
    """Other nodes may read this snapshot."""

    key: Key
    rank: int
    path: str


class ReplicaHeld(Message):
    part: JsonDict
    path: str


class ReplicaDropped(Message):
    key: Key
    rank: int


class LogLine(Message):
    level: int
    text: str


# ---- Agent to leader


class Join(Message):
    """The first message of each connection."""

    name: str
    index: int
    replicas: Address  # where the node's copier serves and receives replicas
    invitations: Address
    token: str = ""  # stays the same when the agent reconnects after losing its connection
    rack: str = ""  # if the scheduler knows it
    is_guest: bool = False  # it was started with --join, and not with the job
    guest_job: str | None = None  # the scheduler's id of the job that a guest runs in


class SignalReceived(Report):
    name: str  # as in SIGTERM. A worker reports its own signals too.


class Unhealthy(Report):
    cause: str
    settle_seconds: float  # within this time, other nodes with the same problem will have reported it too


class StorageWait(Report):
    problem: str  # what the node waits for. The agent repeats this report for as long as the wait lasts.


class NodeSample(Report):
    values: JsonDict


class WorkersForked(Report):
    pids: list[int]  # in the order of their ranks, from `rank` on


class WorkerDied(Report):
    cause: str


class WorkerStopped(Report):
    seconds: float  # how long a signal such as SIGSTOP has kept a worker stopped


class OutputSeen(Report):
    """A script has printed something in the last second. If it does not attach, that is its only sign of progress."""


class MemoryHeadroom(Report):
    bytes: int  # the least free memory of any rank on the node


class SnapshotReady(Report):
    """One rank's snapshot is sealed, and due in these lower tiers."""

    tiers: list[str]
    part: JsonDict
    place: JsonDict


# ---- Worker to leader, through its agent


class StoreOpened(Report):
    address: Address
    device: str


class NeedCheckpoint(Report):
    rows: dict[str, list[int]] | None  # see checkpoint/rows.py. None asks for this rank's own file, whatever it has.
    own_file: bool  # if this rank's own file has exactly these rows, answer with that file only
    regions: dict[str, list[int]] = field(default_factory=dict)  # see checkpoint/regions.py


class Attached(Report):
    device: str  # the device that the script uses. Sent when it calls `keepstep.attach`.


class StateLoaded(Report):
    tiers: list[str]
    problems: list[str]  # what was wrong with the copies that could not be used
    own_step: int = 0  # if the run has no checkpoint: the step of the script's own one, from which it has begun


class CheckpointCorrupt(Report):
    cause: str


class PhaseBegun(Report):
    phase: str  # a `Phase`, or a script's own section


class StepDone(Report):
    step: int
    time: float
    metrics: JsonDict
    snapshot: int | None  # the newest step in the memory tier
    replicated: int | None = None  # the newest step in the peer tier

    def row(self) -> JsonDict:
        return {"step": self.step, "attempt": self.attempt, "time": self.time, **self.metrics}


class StepAhead(Report):
    """A step that a script has taken after saving for a stop, only so that its resume has steps to compare."""

    step: int
    fingerprint: JsonDict


class ResumeChecked(Report):
    verdict: str  # one of `proof.VERDICTS`
    reason: str
    has_proved: bool


class StepTimes(Report):
    step: int
    values: list[float]  # seconds of compute, communication, data and checkpoint, and free GiB


class ComputePace(Report):
    step: int
    seconds: float  # the time of this rank's own compute, which is used to find stragglers


class AnomalyFound(Report):
    step: int
    sample: int
    spike: bool  # the loss was finite, but too high
    # The ranks whose own values were bad, for each run of the batch. A replay adds a second list, from a run with the
    # samples moved to other ranks.
    trials: list[list[int]]
    batch: int = 0  # the number of samples in the batch


class Mismatch(Report):
    """Ranks that should have the same values do not. The workers wait for a `MismatchVerdict`, or to be killed.

    A few nodes report it, so that the report survives the loss of any one of them. The leader acts on rank 0's.
    """

    step: int
    what: Literal["gradients", "weights"]
    checksums: dict[str, list[tuple[list[int], int]]]  # for each piece of work: the ranks that did it, and their result
    trusted_step: int  # no checkpoint up to this step is in doubt


class Event(Report):
    """For the run's events.jsonl. Agents send these too."""

    name: str
    text: str
    details: JsonDict


class WorkerError(Report):
    cause: str
    step: int = 0
    traceback: str = ""
    is_fatal: bool = False  # a restart would do no better, so the run fails at once
    ends_attaching: bool = False  # from the next attempt on, no Trainer is attached unless the script asks for that


class CheckDone(Report):
    result: JsonDict


class TrainingDone(Report):
    step: int
    final: bool  # the run is complete, and not just stopped
    target_met: float | None  # the held-out loss, if it has met the run's target


# ---- Worker to agent


class Ready(Message):
    """The worker is forked, and waits for `Placement` and `Start`."""


class NeedSlots(Message):
    bytes: int
    spare_gpu_bytes: int | None


class SlotTaken(Message):
    slot: int  # the slot that is about to be overwritten


class SlotSealed(Message):
    slot: int
    part: JsonDict
    tiers: list[str]
    keep: Key | None = None  # the last snapshot that is replicated on all nodes


class Position(Message):
    position: list[int]  # compares as a tuple: a rank with a lower one is behind


class WorkerWait(Message):
    pid: int
    problem: str | None  # the storage that it waits for, or None once that is back


# ---- Agent to worker


class Placement(Message):
    rank: int
    gpu: int
    threads: int
    host: str  # where other nodes reach this one
    bind: str
    log: str  # a pipe for the worker's output
    scratch: str  # the local tier's folder
    kernels: dict[str, str] = field(default_factory=dict)  # this node's copies of the compiled kernels, by name


class SlotsGiven(Message):
    paths: list[str]
    on_disk: bool
    tiers: list[str]  # the tiers that fit on this node
    bytes_per_save: int  # the bytes that one local save writes
    bytes_per_day: float  # the budget for writes to the local disk


class AskPosition(Message):
    """Sent when the job hangs. The worker replies with its `Position` (how far it has got), and stops training."""


# ---- Agent to fork server, and back


class Fork(Message):
    local_rank: int  # the worker's end of a socket pair is sent right after this message


class Forked(Message):
    local_rank: int
    pid: int


class Exited(Message):
    local_rank: int
    code: int


class DumpStacks(Message):
    """Make each worker print its stack."""


class KillWorkers(Message):
    """Answered by `WorkersKilled`."""


class WorkersKilled(Message):
    """All workers have exited."""


# ---- Worker or copier to another node's copier, and back


class ReadReplica(Message):
    key: Key
    rank: int
    start: int
    count: int
    in_memory: bool = False  # read the copy in the node's memory, and not the one on its disk


class OfferReplica(Message):
    """Offers a file to the holder. After `ReplicaAccepted` the file's bytes follow, and a second one confirms them."""

    part: JsonDict
    keep: Key | None


class ReplicaAccepted(Message):
    pass


class ReplicaData(Message):
    size: int  # of the whole file
    count: int  # raw bytes that follow


class ReplicaError(Message):
    cause: str


# ---- Between the threads of one process


class NodeNeedsCheckpoint(Report):
    needs: list[NeedCheckpoint]  # requests that arrived together from one node, and are answered together


class Disconnected(Report):
    """A channel has ended. The leader is told which `node` that was."""


class Wake(Report):
    """Wakes the leader's loop, because a reason to stop or move the run may have changed."""


class SaveRaised(Report):
    cause: str
    traceback: str
