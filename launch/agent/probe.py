"""Tells whether this node can use shared storage, so that the leader can tell an outage from a fault of the node."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from keepstep.launch.config import LaunchConfig
from keepstep.protocol import messages
from keepstep.run import journal, storage
from keepstep.run.folder import RunFolder
from keepstep.utils import threads

_ANSWER_SECONDS = 3


class StorageProbe:
    """A thread reads a small file of the run and of each input every few seconds. Workers add their own waits."""

    def __init__(self, run: RunFolder, config: LaunchConfig) -> None:
        self._run = run
        self._inputs = config.workload.input_files()
        # Inputs that have been read once. If one of them is missing later, its file system is unmounted.
        self._seen: set[Path] = set()
        self.interval = config.node_timeout / 5
        self._waiter = storage.Waiter()
        self._workers: dict[int, tuple[str, float]] = {}  # by pid: what the worker waits for, and when it last said so
        self._doubts_writes = False
        threads.restarting(self._keep_probing)

    @property
    def problem(self) -> str | None:
        for pid, (problem, heard) in list(self._workers.items()):
            # A worker that is killed while it hangs on storage stops reporting, but its process remains.
            if time.monotonic() - heard < 2 * storage.STALL_SECONDS or _hangs_in_the_kernel(pid):
                return problem
            del self._workers[pid]
        return self._waiter.problem

    def hear(self, pid: int, problem: str | None) -> None:
        """Notes what a worker waits for. The worker repeats that for as long as it waits."""
        if problem:
            self._workers[pid] = problem, time.monotonic()
        else:
            self._workers.pop(pid, None)

    def doubt_writes(self) -> None:
        """Makes the probe test writes as well as reads, until a write succeeds. Call it after a failed save."""
        self._doubts_writes = True

    def try_now(self) -> messages.ProbeResult:
        return messages.ProbeResult(reading=_problem_of(self._read), writing=_problem_of(self._write))

    def _keep_probing(self) -> None:
        while True:
            self._waiter.retry(f"reading {self._run.path}", self._run.marker.read_bytes, final=())
            for path in self._inputs:
                self._waiter.retry(f"reading {path.parent}", partial(self._read_input, path), final=())
            if self._doubts_writes:
                self._doubts_writes = False
                self._waiter.retry(f"writing to {self._run.checkpoints}", self._write, final=())
            time.sleep(self.interval)

    def _read(self) -> None:
        self._run.marker.read_bytes()
        for path in self._inputs:
            self._read_input(path)
        for path in (self._run.metrics, self._run.events):  # a new leader must be able to read the tails of these
            journal.tail(path)

    def _read_input(self, path: Path) -> None:
        try:
            path.read_bytes()
        except storage.MISTAKES:  # the workers report wrong paths and permissions
            if path in self._seen:
                raise
        else:
            self._seen.add(path)

    def _write(self) -> None:
        storage.try_writing(self._run.checkpoints)


def _problem_of(operation: Callable[[], None]) -> str | None:
    try:
        storage.within(_ANSWER_SECONDS, operation)
    except OSError as error:
        return storage.reason(error)
    return None


def _hangs_in_the_kernel(pid: int) -> bool:
    with suppress(psutil.Error, OSError):  # the process has exited, and its pid may be another user's by now
        tasks = (psutil.Process(int(thread)) for thread in os.listdir(f"/proc/{pid}/task"))
        return any(thread.status() == psutil.STATUS_DISK_SLEEP for thread in tasks)
    return False
