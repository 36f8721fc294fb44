"""What a running job asks of SLURM, and does to itself. No daemon and no root are needed."""

import math
import os
import shutil
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from trainer import units
from trainer.config import Config, Launcher
from trainer.wire import Message

_OUT_OF_SERVICE = ("down", "drain", "drng", "fail", "inval", "maint", "futr")


def call(*command: str, seconds: float = 30) -> str | None:
    """What a SLURM command prints, or None if it fails."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    with suppress(OSError, subprocess.SubprocessError):
        env["SLURM_TIME_FORMAT"] = "%s"
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=seconds, env=env).stdout
    return None


@dataclass(frozen=True)
class Standing:
    end: float  # Unix time
    preempted: bool
    requeued: bool
    cancelled: bool


@dataclass(frozen=True)
class OwnJob:
    id: str
    restarts: int
    nodes: int
    nodelist: str

    def standing(self, tries: int = 1) -> Standing | None:
        fields = "--Format=State:30,RestartCnt:30,PreemptTime:30,EndTime:30,Reason:30"
        while not (answer := call("squeue", "--noheader", "--states=all", f"--jobs={self.id}", fields)):
            if not (tries := tries - 1) or not shutil.which("squeue"):
                return None
            time.sleep(10)
        state, restarts, preempted, end, *reason = answer.split()
        requeued = int(restarts) > self.restarts
        by_slurm = requeued or preempted.isdigit() or reason == ["TimeLimit"] or state in ("TIMEOUT", "NODE_FAIL")
        cancelled = state in ("COMPLETING", "CANCELLED") and not by_slurm
        return Standing(float(end) if end.isdigit() else math.inf, preempted.isdigit(), requeued, cancelled)

    def node_names(self) -> list[str]:
        return (call("scontrol", "show", "hostnames", self.nodelist) or "").split()

    def cancel(self) -> None:
        call("scancel", self.id)

    def requeue(self, exclude: Collection[str]) -> bool:
        """An owner may set the excluded nodes only once the job has been requeued."""
        requeued = call("scontrol", "requeue", self.id) is not None
        if requeued and exclude:
            call("scontrol", "update", f"JobId={self.id}", f"ExcNodeList={','.join(exclude)}")
        return requeued


def own_job(config: Config) -> OwnJob | None:
    env = os.environ
    if config.launcher.kind == "local" or "SLURM_JOB_ID" not in env:
        return None
    restarts, nodes = int(env.get("SLURM_RESTART_COUNT", 0)), int(env.get("SLURM_JOB_NUM_NODES", 1))
    return OwnJob(env["SLURM_JOB_ID"], restarts, nodes, env.get("SLURM_JOB_NODELIST", ""))


def partition_nodes(partition: str | None) -> dict[str, bool]:
    """Each node of the partition, or of the default one, and whether it is in service."""
    rows = [line.split() for line in (call("sinfo", "--noheader", "--Node", "--format=%N %P %t") or "").splitlines()]
    return {
        node: not state.startswith(_OUT_OF_SERVICE) and not state.endswith("*")
        for node, its, state in rows
        if (its.rstrip("*") in partition.split(",") if partition else its.endswith("*"))
    }


def lead_time(launcher: Launcher, state: Message) -> float:
    """Seconds before the time limit at which the last save starts: a step, a save under way, this one, a margin."""
    if launcher.lead_time != "auto":
        return units.seconds(launcher.lead_time)
    if (save := state.get("copy_seconds", {}).get("shared")) is None:
        return min(300, units.seconds(launcher.time) / 4)
    return float(15 + 2 * state.get("step_seconds", 0) + 3 * save)
