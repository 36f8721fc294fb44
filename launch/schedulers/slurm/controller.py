"""Queries and controls SLURM jobs and nodes, with ordinary users' commands. No daemon and no root are needed."""

import math
import os
import time
from collections.abc import Collection
from dataclasses import dataclass

from keepstep.launch.records.jobs import Job
from keepstep.launch.schedulers.base import JobStatus, next_pause
from keepstep.launch.schedulers.slurm import client

_OUT_OF_SERVICE = ("down", "drain", "drng", "fail", "inval", "maint", "futr")
_STATUS_FIELDS = "State:30,RestartCnt:30,PreemptTime:30,EndTime:30,exit_code:30,Reason:30"
# A job that is ending shows as COMPLETING, whoever ended it. It counts as cancelled by scancel only if it is not
# requeued or preempted, and has none of the reasons or exit codes below.
_REASONS_OF_SLURM = ("TimeLimit", "NodeDown")
# The exit code of a job whose batch host has rebooted, in SLURM's older and newer formats. A script that exits with 1
# shows as 256 or 1:0 instead.
_BATCH_HOST_REBOOTED = ("1", "0:1")


def call(*command: str, seconds: float = 30) -> str | None:
    """What a SLURM command prints, or None if it fails."""
    result = client.run(*command, seconds=seconds)
    return result.output if result.code == 0 else None


@dataclass(frozen=True)
class OwnJob:
    """The SLURM job that this process runs in."""

    id: str
    restarts: int
    nodes: int
    nodelist: str
    end: float = math.inf  # the time limit as it stood when the job began, in Unix time

    def status(self, tries: int = 1) -> JobStatus | None:
        """The job's status, or None if SLURM does not answer.

        If SLURM's commands are not available, the status has only the time limit.
        """
        if not client.available():
            return JobStatus(self.end) if math.isfinite(self.end) else None
        pause = 5.0
        while not (answer := self._ask(f"--Format={_STATUS_FIELDS}")):
            if not (tries := tries - 1):
                return None
            time.sleep(pause := next_pause(pause))
        return parse_status(answer, self.restarts)

    def excluded(self) -> str | None:
        """The nodes that this job was told to keep off, as a SLURM host list. None if SLURM does not answer."""
        answer = self._ask("--format=%x")
        return None if answer is None else answer.strip()

    def cancel(self) -> None:
        call("scancel", self.id)

    def requeue(self, exclude: Collection[str]) -> bool:
        """Requeues the job, and then adds to its excluded nodes.

        SLURM lets a job's owner do this only in that order.
        """
        already = self.excluded() if exclude else ""
        if call("scontrol", "requeue", self.id) is None:
            return False
        if exclude:
            nodes = ",".join(filter(None, (already, *exclude)))
            if already is None or call("scontrol", "update", f"JobId={self.id}", f"ExcNodeList={nodes}") is None:
                client.warn(f"The requeued job could not be told to keep off {', '.join(exclude)}.")
        return True

    def _ask(self, fields: str) -> str | None:
        return call("squeue", "--noheader", "--states=all", f"--jobs={self.id}", fields)


def parse_status(answer: str, restarts_at_start: int) -> JobStatus:
    """Parses squeue's answer for `_STATUS_FIELDS`."""
    state, restarts, preempt_time, end, exit_code, reason = answer.split()[:6]
    requeued, preempted = int(restarts) > restarts_at_start, preempt_time.isdigit()
    by_slurm = requeued or preempted or reason in _REASONS_OF_SLURM or exit_code in _BATCH_HOST_REBOOTED
    cancelled = state in ("COMPLETING", "CANCELLED") and not by_slurm
    return JobStatus(float(end) if end.isdigit() else math.inf, preempted, requeued, cancelled)


def surrounding_job() -> OwnJob | None:
    """The job that this process runs in."""
    env = os.environ
    if "SLURM_JOB_ID" not in env:
        return None
    restarts, nodes = int(env.get("SLURM_RESTART_COUNT", 0)), int(env.get("SLURM_JOB_NUM_NODES", 1))
    end = env.get("SLURM_JOB_END_TIME", "")
    nodelist = env.get("SLURM_JOB_NODELIST", "")
    return OwnJob(env["SLURM_JOB_ID"], restarts, nodes, nodelist, float(end) if end.isdigit() else math.inf)


def host_names(hostlist: str) -> list[str]:
    return (call("scontrol", "show", "hostnames", hostlist) or "").split()


@dataclass(frozen=True)
class NodeRow:
    """A line of sinfo: one node in one partition."""

    node: str
    partition: str
    is_default: bool
    in_service: bool


def node_rows(clusters: str | None = None) -> list[NodeRow]:
    """The nodes of all partitions, including hidden ones. Empty if sinfo fails."""
    flags = "--noheader", "--all", "--Node", "--format=%N %P %t", *client.cluster_flag(clusters)
    rows = map(str.split, client.rows(call("sinfo", *flags) or ""))
    return [
        NodeRow(node, partition.rstrip("*"), partition.endswith("*"), _is_in_service(state))
        for node, partition, state in rows
    ]


def nodes_of(rows: Collection[NodeRow], partition: str | None) -> dict[str, bool]:
    """Each node of the partition, or of the default one, and whether it is in service."""
    if partition:
        return {row.node: row.in_service for row in rows if row.partition in partition.split(",")}
    return {row.node: row.in_service for row in rows if row.is_default}


def _is_in_service(state: str) -> bool:
    return not state.startswith(_OUT_OF_SERVICE) and not state.endswith("*")


def slurm_state(job: Job) -> str | None:
    """The job's state as squeue gives it, such as PENDING, or None if SLURM cannot be asked.

    A job that has left the queue gives its final state while squeue still lists it, and after that "".
    """
    if not client.installed():
        return None
    flags = "--noheader", "--states=all", f"--jobs={job.id}", "--format=%T %j"
    answer = client.run("squeue", *flags, *client.cluster_flag(job.cluster))
    if answer.code != 0:
        return "" if "Invalid job id" in answer.error else None
    state, _, name = next(iter(client.rows(answer.output)), "").partition(" ")
    if job.name not in (None, name):  # SLURM reuses ids, and a run folder may have moved to another cluster
        return ""
    return state


def pending_reason(job: Job) -> str | None:
    """Why the job has not started, in SLURM's words, such as Priority."""
    flags = "--noheader", "--states=PENDING", f"--jobs={job.id}", "--format=%r", *client.cluster_flag(job.cluster)
    reason = next(iter(client.rows(call("squeue", *flags) or "")), "None").strip()
    return None if reason == "None" else reason


def cancel(job: Job, only_pending: bool = False) -> bool:
    """Returns whether SLURM took the request, which it also does for a job that is over."""
    flags = ["--quiet", *client.cluster_flag(job.cluster)]
    if only_pending:
        flags.append("--state=PENDING")
    return client.run("scancel", *flags, str(job.id)).code == 0
