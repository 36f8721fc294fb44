"""A SLURM job, from inside: one that keepstep has submitted, or a user's own batch script."""

import importlib
import os
from collections.abc import Sequence
from typing import Self

from keepstep.launch.config import LaunchConfig
from keepstep.launch.schedulers.base import Allocation, BatchJob, JobStatus, NextJob
from keepstep.launch.schedulers.replacer import RunRecord
from keepstep.launch.schedulers.slurm import controller, resubmit
from keepstep.launch.schedulers.slurm.replacer import SpareJobs
from keepstep.run.folder import RunFolder


class SlurmAllocation(Allocation, BatchJob):
    kind = "slurm"
    # SLURM sends SIGTERM for preemption, a requeue, the time limit and scancel. `status` tells them apart.
    warning_signals = ("SIGUSR1", "SIGUSR2", "SIGTERM")

    def __init__(self, job: controller.OwnJob) -> None:
        # Import this now: storage may be unavailable by the time that the next job has to be submitted.
        importlib.import_module("keepstep.launch.schedulers.slurm.executor")
        env = os.environ
        self._job = job
        self.id = job.id
        self.cluster = env.get("SLURM_CLUSTER_NAME")
        self.deadline = job.end
        self.node_name = env.get("SLURMD_NODENAME")
        self.node_index = int(env.get("SLURM_NODEID", 0))
        self.rack = env.get("SLURM_TOPOLOGY_ADDR", "").rpartition(".")[0]  # the switches above the node
        # A requeued job keeps its id, and must not find the leader of its last round.
        self.round = f"{job.id}-{job.restarts}-{env.get('SLURM_STEP_ID', 0)}"
        self.cores = int(env.get("SLURM_CPUS_PER_TASK", 0)) or None
        self.memory_bytes = int(env.get("SLURM_MEM_PER_NODE", 0)) * 2**20 or None
        self.node_count = job.nodes

    @classmethod
    def detect(cls) -> Self | None:
        job = controller.surrounding_job()
        return cls(job) if job else None

    def node_names(self) -> list[str]:
        return controller.host_names(self._job.nodelist)

    def status(self, tries: int = 1) -> JobStatus | None:
        return self._job.status(tries)

    def arrange_next_job(self, run: RunFolder, config: LaunchConfig, job: int, avoid: Sequence[str]) -> NextJob:
        text = resubmit.arrange_next_job(run, config, job, self._job, avoid)
        return NextJob(text, requeued=text == resubmit.REQUEUED)

    def rescue(self, run: RunFolder, job: int, cause: str, avoid: Sequence[str]) -> bool:
        return resubmit.rescue(run, job, cause, avoid)

    def replacer(self, run: RunFolder, config: LaunchConfig, job: int, record: RunRecord) -> SpareJobs:
        return SpareJobs(run, config, job, self.deadline, record)

    def job_number(self, run: RunFolder, submitted_as: int) -> int:
        return resubmit.own_record_number(run, submitted_as)

    def cancel(self) -> None:
        self._job.cancel()
