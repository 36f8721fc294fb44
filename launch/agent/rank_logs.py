"""Carries the workers' output to their logs. Workers write to pipes, so a storage outage never blocks them."""

import fcntl
import os
import select
import termios
import threading
from pathlib import Path

from keepstep.run.background_file import BackgroundFile
from keepstep.utils import clock, threads

_MOST_HELD_BYTES = 2**24  # the most output that is buffered for one rank while its log cannot be written


class RankLogs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logs: dict[int, _Log] = {}

    def pipe(self, rank: int) -> str:
        """The path that the worker opens as its output."""
        if rank not in self._logs:
            self._logs[rank] = _Log(self._folder / f"rank-{rank:05d}.log")
        return self._logs[rank].pipe

    @property
    def received(self) -> int:
        """The bytes that all ranks have printed."""
        return sum(log.received for log in self._logs.values())

    def finish(self, seconds: float) -> None:
        """Waits at most `seconds` for the remaining output to be written."""
        clock.poll(lambda: all(log.written for log in self._logs.values()), seconds)


class _Log:
    def __init__(self, path: Path) -> None:
        self._file = BackgroundFile(path)
        self._file.add(b"")  # a rank that prints nothing has a log too
        self.received = 0
        self._reading_end, writing_end = os.pipe()
        self.pipe = f"/proc/{os.getpid()}/fd/{writing_end}"
        self._moving = threading.Lock()  # held while output is being moved from the pipe to the file
        threads.restarting(self._read)

    @property
    def written(self) -> bool:
        with self._moving:
            in_pipe = any(fcntl.ioctl(self._reading_end, termios.FIONREAD, bytes(4)))
            return not in_pipe and not self._file.held

    def _read(self) -> None:
        poll, dropping = select.poll(), False
        poll.register(self._reading_end, select.POLLIN)
        while poll.poll():
            with self._moving:
                output = os.read(self._reading_end, 2**16)
                self.received += len(output)
                full = self._file.held > _MOST_HELD_BYTES
                if not full:
                    self._file.add(output)
                elif not dropping:
                    self._file.add(b"\nkeepstep: some output was dropped here, while the log could not be written.\n")
                dropping = full
