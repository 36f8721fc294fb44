"""Exports the run to W&B and Prometheus.

Each exporter reads the run folder in the background, and so cannot block training.
"""

import logging
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from keepstep.errors import UserError
from keepstep.launch import processes
from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.state.record import Record
from keepstep.launch.monitoring import prometheus, status
from keepstep.run import files
from keepstep.run.folder import RunFolder
from keepstep.utils import threads

log = logging.getLogger(__name__)

_WRITE_SECONDS = 10
_RETRY_SECONDS = 60
_CLOSE_SECONDS = 30


class Exporters:
    def __init__(self, run: RunFolder, config: LaunchConfig, record: Record) -> None:
        self._run, self._config, self._record = run, config, record
        self._closing, self._given_up = threading.Event(), threading.Event()
        self._threads = [threads.restarting(self._write)] if config.monitor.prometheus_file else []
        self._threads += [threads.restarting(self._upload)] if config.wandb.mode == "online" else []

    def close(self, wait: bool) -> None:
        """Stops the exporters.

        Pass `wait` if the run has ended, to let the last upload finish. Otherwise the next leader continues the upload.
        """
        self._closing.set()
        deadline = time.monotonic() + (_CLOSE_SECONDS if wait else 0)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._given_up.set()
        for thread in self._threads:
            thread.join(0.5)

    def _write(self) -> None:
        path, told = Path(str(self._config.monitor.prometheus_file)), False
        for last in iter(self._closing.is_set, None):
            try:
                files.replace(path, prometheus.text([status.describe(self._run, live=True)]))
            except (OSError, UserError) as error:
                if not told:
                    self._record.event("warning", f"monitor.prometheus_file cannot be written: {error}")
                told = True
            if last:
                return
            self._closing.wait(_WRITE_SECONDS)

    def _upload(self) -> None:
        output, told = self._run.logs / "wandb.log", False
        while not self._given_up.is_set():
            last = self._closing.is_set()
            with suppress(OSError), output.open("ab") as out:  # reported below, as a failed upload
                helper = processes.spawn(self._run, "_wandb", str(self._run.path), env={}, stdout=out, stderr=out)
                if self._wait_for(helper) == 0:
                    return
            if last or self._given_up.is_set():
                log.warning("W&B lacks the end of this run (see %s). `keepstep sync` uploads it.", output)
                return
            if not told:
                self._record.event(
                    "warning", f"The upload to W&B has failed: see {output}. Training goes on, and it is retried."
                )
            told = True
            self._closing.wait(_RETRY_SECONDS)

    def _wait_for(self, helper: "subprocess.Popen[bytes]") -> int:
        while not self._given_up.wait(0.1):
            if os.waitid(os.P_PID, helper.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
        # Kill the whole group, which includes W&B's service process. The helper is not reaped yet, so its pid cannot
        # have been reused.
        os.killpg(helper.pid, signal.SIGKILL)
        return helper.wait()
