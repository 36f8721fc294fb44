"""Helps a Job to replace its pods. By itself, Kubernetes would take minutes to notice a lost node."""

import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from keepstep.errors import UserError
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import exclusions
from keepstep.launch.schedulers.base import POLL_SECONDS
from keepstep.launch.schedulers.deadline import grace_period
from keepstep.launch.schedulers.kubernetes import manifest
from keepstep.launch.schedulers.kubernetes.client import ApiError
from keepstep.launch.schedulers.kubernetes.own_job import OwnJob
from keepstep.launch.schedulers.replacer import Replacer, RunRecord, Vacancies
from keepstep.run.folder import RunFolder
from keepstep.utils import units

log = logging.getLogger(__name__)

_WITHOUT_ROLE = (
    "The run still recovers, but a lost node's pod is replaced only when Kubernetes evicts it, a pod on an excluded "
    f"node idles, and the Job fails after {manifest.FAILURES_PER_POD} failures or evictions for each pod"
)


class PodReplacer(Replacer):
    def __init__(self, run: RunFolder, config: LaunchConfig, job: OwnJob, record: RunRecord) -> None:
        self._run, self._config, self._job, self._record = run, config, job, record
        self._grace_seconds = float(os.environ[manifest.GRACE_VARIABLE])  # from SIGTERM to SIGKILL
        self._releasing = threading.Lock()
        self._released = 0  # how many of the lost nodes have been dealt with
        self._polled_at = -math.inf
        self._is_closed = self._has_warned_of_role = self._has_warned_of_grace = False

    def fill(self, vacancies: Vacancies) -> None:
        self._release_pods(vacancies.lost)
        if time.monotonic() - self._polled_at > POLL_SECONDS:
            self._polled_at = time.monotonic()
            self._renew_failure_limit()
            self._release_innocent_nodes()
        self._warn_of_short_grace()

    def close(self, vacancies: Vacancies, job_ends: bool) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._release_pods(vacancies.lost)

    def _release_pods(self, lost: Sequence[str]) -> None:
        with self._releasing:
            nodes = lost[self._released :]
            self._released += len(nodes)
            if not nodes:
                return
            try:
                self._job.release(nodes)
            except ApiError as error:
                log.warning("The pods on %s are left for Kubernetes to evict: %s", ", ".join(nodes), error)

    def _renew_failure_limit(self) -> None:
        try:
            self._job.members()  # shows whether the Role covers pods too
            self._job.forgive_failures()
        except ApiError as error:
            is_busy = error.status >= 429  # the next call may work
            if not is_busy and not self._has_warned_of_role:
                self._has_warned_of_role = True
                self._record.event("warning", f"The pods cannot use their Role ({error}). {_WITHOUT_ROLE}.")

    def _release_innocent_nodes(self) -> None:
        # `_renew_failure_limit` reports errors of the API, and the leader those of the exclusion list.
        with suppress(ApiError, OSError, UserError):
            for node in exclusions.release_innocent(self._run, self._config, self._job.out_of_memory()):
                text = f"Released {node}: its pod had run out of memory. See launcher.mem."
                self._record.event("node_released", text, node=node)

    def _warn_of_short_grace(self) -> None:
        state, given = self._record.state, self._grace_seconds
        needed = grace_period(self._config, state)
        if "shared" in state["copy_seconds"] and needed > 1.5 * given and not self._has_warned_of_grace:
            self._has_warned_of_grace = True
            self._record.event(
                "warning",
                f"The pods' grace period of {units.show_seconds(given)} may be too short to save in. "
                f"A job that `keepstep resume` starts asks for {units.show_seconds(needed)}.",
            )
