"""The leader's cached view of the file of excluded nodes.

The file is usually in the home folder and other runs lock it, so any access may block. Only a background thread touches
it. Recovery uses what that thread last read, plus the changes that are still to be written.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from keepstep.errors import UserError
from keepstep.launch.records import exclusions
from keepstep.launch.records.exclusions import Entry
from keepstep.run import storage
from keepstep.utils import clock, threads

_POLL_SECONDS = 0.3
_WAIT_SECONDS = 5  # the timeout of the first read, and of the last write

Change = Callable[[dict[str, Entry]], None]


class ExclusionList:
    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, threading.Lock()
        self._stored: dict[str, Entry] = {}
        self._changes = deque[Change]()
        self._was_read, self._wake = threading.Event(), threading.Event()
        self._closed = False
        self._error, self._worked_at = "no answer", clock.now()
        threads.restarting(self._keep_in_sync)

    @property
    def problem(self) -> str | None:
        """The error, if the file could not be read or written for the last few seconds. Otherwise None."""
        return f"{self._file}: {self._error}" if clock.since(self._worked_at) > _WAIT_SECONDS else None

    def entries(self) -> dict[str, Entry]:
        self._was_read.wait(_WAIT_SECONDS)
        self._was_read.set()  # only the first call waits, even if the read has not finished
        with self._lock:
            entries = self._stored.copy()
            for change in self._changes:
                change(entries)
        return {node: entry for node, entry in entries.items() if entry.until > time.time()}

    def change(self, change: Change) -> None:
        """Queues a change for the file. It must be idempotent, since it may be applied more than once."""
        with self._lock:
            self._changes.append(change)
        self._wake.set()

    def flush(self) -> bool:
        """Waits a moment for the changes to be written. Returns whether they are."""
        return clock.poll(lambda: not self._changes, _WAIT_SECONDS)

    def close(self) -> None:
        self._closed = True

    def _keep_in_sync(self) -> None:
        while not self._closed or self._changes:
            self._wake.clear()
            try:
                self._read()
                while self._changes:
                    with exclusions.editing(self._file) as entries:
                        self._changes[0](entries)
                    self._read(written=True)
            except (OSError, UserError) as error:
                self._error = storage.reason(error)
            else:
                self._error, self._worked_at = "no answer", clock.now()
            self._wake.wait(_POLL_SECONDS)

    def _read(self, written: bool = False) -> None:
        try:
            entries = exclusions.read(self._file)
        except UserError:
            self._was_read.set()  # the file is damaged, so `entries` need not wait for a good read
            raise
        with self._lock:
            self._stored = entries
            if written:
                self._changes.popleft()
        self._was_read.set()
