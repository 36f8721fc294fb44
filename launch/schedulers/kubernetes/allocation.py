"""A Kubernetes Job, from inside one of its pods."""

import logging
import os
from collections.abc import Sequence
from typing import Self

from keepstep.launch.config import LaunchConfig
from keepstep.launch.schedulers.base import Allocation, JobStatus, NextJob, Supervisor
from keepstep.launch.schedulers.kubernetes import manifest
from keepstep.launch.schedulers.kubernetes.client import ApiError
from keepstep.launch.schedulers.kubernetes.own_job import OwnJob
from keepstep.launch.schedulers.kubernetes.pod import Pod
from keepstep.launch.schedulers.kubernetes.replacer import PodReplacer
from keepstep.launch.schedulers.replacer import RunRecord
from keepstep.run.folder import RunFolder

log = logging.getLogger(__name__)


class KubernetesAllocation(Allocation, Supervisor):
    kind = "kubernetes"
    replaces_nodes = True

    def __init__(self) -> None:
        env = os.environ
        self._job = OwnJob(env["KEEPSTEP_POD_NAMESPACE"], env["KEEPSTEP_POD_JOB"])
        self.id = self._job.name
        self.node_name = env["KEEPSTEP_POD_NODE"]
        self.node_index = int(env.get("JOB_COMPLETION_INDEX", 0))
        self.address = env["KEEPSTEP_POD_IP"]
        self.cores = int(env.get(manifest.CORES_VARIABLE, 0)) or None

    @classmethod
    def detect(cls) -> Self | None:
        return cls() if "KEEPSTEP_POD" in os.environ else None

    def supervise(self, run: RunFolder, job: int) -> int:
        return Pod(run, job, self._job, os.environ["KEEPSTEP_POD"], str(self.node_name)).main()

    def replacer(self, run: RunFolder, config: LaunchConfig, job: int, record: RunRecord) -> PodReplacer:
        return PodReplacer(run, config, self._job, record)

    def status(self, tries: int = 1) -> JobStatus | None:
        try:
            return self._job.status()
        except ApiError as error:
            log.info("The Job cannot be read: %s", error)
            return JobStatus() if error.status else None

    def arrange_next_job(self, run: RunFolder, config: LaunchConfig, job: int, avoid: Sequence[str]) -> NextJob:
        needed = config.launcher.fewest_nodes
        return NextJob(f"Waiting until {needed} of the Job's pods can train.")  # `Pod` starts the next round
