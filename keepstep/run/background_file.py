"""A file that a thread of its own appends to, so that nothing waits for its storage."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from keepstep.run import journal, storage
from keepstep.utils import clock, threads

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class BackgroundFile:
    def __init__(self, path: Path, has_rows: bool = False, may_write: Callable[[], bool] = lambda: True) -> None:
        """With `has_rows`, an incomplete last line is removed first. Writing ends once `may_write` returns False."""
        self._path, self._appender = path, journal.Appender(path)
        self._may_be_torn, self._may_write = has_rows, may_write
        self._wake, self._closed = threading.Event(), False
        threads.restarting(self._keep_writing)

    @property
    def held(self) -> int:
        """The bytes that are not written yet."""
        return self._appender.held

    def add(self, data: bytes) -> None:
        self._appender.add(data)
        self._wake.set()

    def wait(self, seconds: float) -> None:
        """Waits at most `seconds` for the buffered bytes to be written."""
        clock.poll(lambda: not self.held, seconds)

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def _keep_writing(self) -> None:
        told = False
        while self._wake.wait() and not self._closed:
            self._wake.clear()
            try:
                if not self._may_write():
                    return
                if self._may_be_torn:
                    journal.drop_torn_line(self._path)
                    self._may_be_torn = False
                self._appender.flush(allowed=lambda: not self._closed)
                told = False
            except OSError as error:
                if not told:
                    log.warning("%s cannot be written: %s. Its lines are held.", self._path, storage.reason(error))
                told = True
                time.sleep(_RETRY_SECONDS)
                self._wake.set()
