"""The launcher's config: the keys that apply to any workload. `conf/config.yaml` says what each key means.

The defaults here are part of the run folder's format: a stored config that lacks a key gets its default,
and the name of a run hashes only what differs from them. Never change one.
"""

import pkgutil
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from keepstep.launch.config import schema as schema
from keepstep.launch.config import secrets as secrets
from keepstep.launch.config.resolved import Resolved as Resolved
from keepstep.launch.config.resolved import Rewind as Rewind
from keepstep.launch.config.schema import Count, Fraction, Line, Name, Natural, NonNegative, Positive, Variable, must
from keepstep.launch.config.urls import is_plain
from keepstep.launch.config.workload import Workload, WorkloadInfo
from keepstep.utils import units

Gpus = Annotated[str, must("a count, as in 8 or h100:8", re.compile(r"([\w.-]+:)?\d+").fullmatch)]
Label = Annotated[str, must("lower-case letters, digits, - and .", re.compile(r"[a-z0-9][a-z0-9.-]{0,62}").fullmatch)]
Url = Annotated[str, must("a URL such as s3://bucket/prefix or file:///folder, with no password or query", is_plain)]
Duration = Annotated[str, units.seconds]
Timeout = Annotated[str, lambda text: text == "auto" or units.seconds(text)]
Size = Annotated[str, units.size]
Cadence = Annotated[int | str, units.every]

_REPLAY_SHARE = 0.0025


@dataclass(frozen=True)
class Run:
    dir: Line | None = None
    init_from: Line | None = None


@dataclass(frozen=True)
class Train:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    deterministic: bool | None = None


@dataclass(frozen=True)
class MemoryTier:
    every: Cadence = "auto"
    limit: Size | None = None


@dataclass(frozen=True)
class PeerTier:
    every: Cadence = "auto"
    network_share: Annotated[float, must("above 0, and at most 1", lambda v: 0 < v <= 1)] = 0.1


@dataclass(frozen=True)
class LocalTier:
    every: Cadence = "auto"
    dir: Line | None = None
    drive_writes_per_day: Positive = 0.5


@dataclass(frozen=True)
class SharedTier:
    every: Cadence = "auto"
    keep: Count = 3
    keep_every: Count | None = None
    keep_best: Line | None = None


@dataclass(frozen=True)
class RemoteTier:
    url: Url | None = None
    every: Cadence = "auto"
    keep: Count = 3


@dataclass(frozen=True)
class Checkpoint:
    memory: MemoryTier = MemoryTier()
    local: LocalTier = LocalTier()
    shared: SharedTier = SharedTier()
    on_commit: list[Line] = field(default_factory=list)
    on_commit_timeout: Duration = "1h"
    peer: PeerTier = PeerTier()
    remote: RemoteTier = RemoteTier()

    @property
    def replicates(self) -> bool:
        """Whether the peer tier is enabled. It copies the memory tier's snapshots, so it needs that tier too."""
        return "never" not in (self.peer.every, self.memory.every)


@dataclass(frozen=True)
class Launcher:
    kind: Literal["local", "slurm", "manual", "kubernetes"] = "local"
    nodes: Count = 1
    spares: Natural = 0
    min_nodes: Count | None = None
    exclusions: Line | None = None
    procs_per_node: Count | None = None
    interface: Line | None = None
    env: dict[Variable, str] = field(default_factory=dict)
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    time: Duration = "4h"
    lead_time: Timeout = "auto"
    gpus_per_node: Gpus | None = None
    cpus_per_node: Count | None = None
    mem: Size | None = None
    mail_user: Line | None = None
    mail_type: Line | None = None
    setup: list[str] = field(default_factory=list)
    sbatch: dict[Name, bool | Line] = field(default_factory=dict)
    srun: dict[Name, bool | Line] = field(default_factory=dict)
    python: Line | None = None
    dry_run: bool = False
    replenish: bool = True
    image: Line | None = None
    namespace: Label | None = None
    queue: Label | None = None
    pod: dict[Line, Any] = field(default_factory=dict)
    share_gpus: bool = False

    @property
    def all_nodes(self) -> int:
        """The number of nodes that a job asks for, with its spares."""
        return self.nodes + self.spares

    @property
    def fewest_nodes(self) -> int:
        return self.min_nodes or self.nodes

    @property
    def gpus(self) -> int:
        return int((self.gpus_per_node or "0").rpartition(":")[2])


@dataclass(frozen=True)
class Recovery:
    max_restarts: Natural = 10
    hang_timeout: Timeout = "auto"
    node_timeout: Timeout = "auto"
    exclude_for: Duration = "1d"
    slow_factor: Annotated[float, must("above 1", lambda v: v > 1)] = 1.3
    slow_after: Duration = "3m"
    spike: NonNegative = 1.0
    skip_spikes: bool = False
    max_skipped_batches: Natural = 10
    on_divergence: Literal["stop", "continue"] = "stop"
    on_event: list[Line] = field(default_factory=list)
    replay_share: Fraction | None = None

    def replay_interval(self, is_deterministic: bool) -> int | None:
        """The number of steps between replays, or None if replays are off.

        In a replay, another node recomputes a step's work, and the results are compared to detect silent corruption.
        """
        share = _REPLAY_SHARE if self.replay_share is None else self.replay_share
        return round(min(1 / share, 10**18)) if share and is_deterministic else None

    def silence_allowed(self, nodes: int) -> float:
        return 10 + nodes / 100 if self.node_timeout == "auto" else units.seconds(self.node_timeout)


@dataclass(frozen=True)
class Script:
    attach: Literal["auto", "never"] = "auto"
    progress_after: Duration = "10m"
    stop_timeout: Duration = "5m"
    max_code_size: Size = "64M"
    preload: bool = True
    overlap_copy: bool = False
    resume_args: list[str] = field(default_factory=list)
    may_overwrite: bool = False


@dataclass(frozen=True)
class Monitor:
    prometheus_file: Line | None = None


@dataclass(frozen=True)
class Wandb:
    mode: Literal["offline", "online", "disabled"] = "offline"
    project: Annotated[str, must("free of /\\#?%:", re.compile(r"[^/\\#?%:\n]{1,128}").fullmatch)] = "keepstep"
    entity: Line | None = None
    name: Line | None = None


@dataclass(frozen=True)
class LaunchConfig:
    """The whole config of a run of a user's script. The built-in trainer's `Config` extends this class."""

    run: Run = Run()
    train: Train = Train()
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    launcher: Launcher = field(default_factory=Launcher)
    recovery: Recovery = field(default_factory=Recovery)
    script: Script = Script()
    monitor: Monitor = Monitor()
    wandb: Wandb = Wandb()
    resolved: Resolved = field(default_factory=Resolved)

    @property
    def workload(self) -> Workload:
        workload: Workload = pkgutil.resolve_name(self._workload_class())(self)
        return workload

    @property
    def workload_info(self) -> WorkloadInfo:
        """Each workload's class implements both interfaces."""
        return cast(WorkloadInfo, self.workload)

    def _workload_class(self) -> str:
        """The import path of the workload's class. Importing it here would be circular: it imports this module."""
        return "keepstep.launch.script.workload:ScriptWorkload"

    @property
    def script_name(self) -> str | None:
        """The user's script or module, without its arguments. None for the built-in trainer."""
        return Path(self.resolved.script_program[-1]).name if self.resolved.script else None

    @property
    def device(self) -> str:
        """`train.device`, with "auto" turned into "cuda" if the job asks its scheduler for GPUs.

        Such a job must not fall back on CPUs.
        """
        asks_for_gpus = self.launcher.kind != "local" and self.launcher.gpus > 0
        return "cuda" if self.train.device == "auto" and asks_for_gpus else self.train.device

    @property
    def is_deterministic(self) -> bool:
        """Whether to use deterministic kernels.

        This is opt-in for a script, since torch then refuses some operators that the script may need.
        """
        return bool(self.train.deterministic)

    @property
    def ranks(self) -> int:
        return self.launcher.nodes * self.resolved.procs_per_node

    @property
    def node_timeout(self) -> float:
        return self.recovery.silence_allowed(self.launcher.nodes)

    def with_remote(self, url: str | None) -> Self:
        return replace(self, checkpoint=replace(self.checkpoint, remote=replace(self.checkpoint.remote, url=url)))

    def abandons(self, attempt: int, step: int) -> bool:
        """Whether a rewind to an earlier checkpoint has discarded this step of this attempt."""
        return self.resolved.rewind is not None and self.resolved.rewind.abandons(attempt, step)

    def without_secrets(self) -> Self:
        """A copy in which all that looks like a secret is hidden, to upload to a bucket or to print in a dry run."""
        return schema.parse(type(self), secrets.in_config(asdict(self)))

    def redacted(self) -> dict[str, Any]:
        """The config as a dict, with all values hidden that may hold a secret, whatever they look like."""
        plain: dict[str, Any] = secrets.in_config(asdict(self))
        plain["launcher"] |= {
            "env": dict.fromkeys(self.launcher.env, secrets.HIDDEN),
            "setup": [secrets.HIDDEN] * len(self.launcher.setup),
            "pod": dict.fromkeys(self.launcher.pod, secrets.HIDDEN),
        }
        for options in (plain["launcher"]["sbatch"], plain["launcher"]["srun"]):
            options |= {name: secrets.HIDDEN for name in options if "export" in name or "env" in name}
        hidden_arguments = [secrets.HIDDEN] * len(self.resolved.script_arguments)
        plain["resolved"]["script"] = self.resolved.script_program + hidden_arguments
        plain["script"]["resume_args"] = [secrets.HIDDEN] * len(self.script.resume_args)
        return plain

    def shareable(self) -> dict[str, Any]:
        """The part of `redacted` that a report shows."""
        plain = self.redacted()
        groups = {group: plain[group] for group in ("run", "launcher", "checkpoint", "recovery", "script", "wandb")}
        return groups | {"command": self.workload_info.name()}
