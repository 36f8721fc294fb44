"""Access to storage that may fail or stall.

A read can fail in three ways:

- *Absent*: it answered that the file is not there. That is one of `ABSENT`.
- *Corrupt*: the bytes were read, and are wrong. That is `CorruptCheckpointError`.
- *Unavailable*: any other OSError, or a stall. Nothing is known of the file, so the caller waits, and neither deletes
  it nor goes back to an older step. The functions here raise `StorageUnavailable` when they give up.

pathlib's `exists`, `is_file` and `glob` take some errors for absence, more of them with each release of Python.
Use `exists` and `names` from here instead.
"""

import errno
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from keepstep.errors import StorageStalled, StorageUnavailable
from keepstep.utils import clock, threads

T = TypeVar("T")

# The storage has answered: there is no such file.
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
# A wrong path or permission, in a file that the user has named. Retrying does not help.
MISTAKES = (*ABSENT, PermissionError)
# The errors of a file system that is down or full. Unlike EACCES, none comes from a mistake in a path or a mode.
OUTAGE_ERRNOS = (
    errno.EIO,
    errno.ESTALE,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.ESHUTDOWN,
    errno.EHOSTDOWN,
    errno.EREMOTEIO,
    errno.EKEYEXPIRED,
)

STALL_SECONDS = 1  # an operation that takes longer is waiting for its storage
_BRIEF_PAUSES = (0, 0.1, 0.4)
_LONGEST_PAUSE = 1


def exists(path: Path) -> bool:
    try:
        retry_briefly(path.stat)
    except ABSENT:
        return False
    return True


def names(folder: Path) -> list[str]:
    """The names in a folder, sorted. An absent folder has none."""
    try:
        return sorted(retry_briefly(lambda: os.listdir(folder)))
    except ABSENT:
        return []


def require_mounted(landmark: Path) -> None:
    """Raises StorageUnavailable if `landmark`, which is never deleted, is absent: its file system is unmounted."""
    if not exists(landmark):
        raise StorageUnavailable(
            errno.ESTALE, f"{landmark} has vanished, as it would if its file system were unmounted"
        )


def retry_briefly(operation: Callable[[], T]) -> T:
    """Runs `operation`, retrying for half a second. NFS fails a read with ESTALE if another node replaced the file."""
    pauses = list(_BRIEF_PAUSES)
    while True:
        try:
            return operation()
        except OSError as error:
            if error.errno not in OUTAGE_ERRNOS:
                raise
            if not pauses:
                raise StorageUnavailable(error.errno, error.strerror, error.filename) from error
        time.sleep(pauses.pop(0))


def within(seconds: float, operation: Callable[[], T]) -> T:
    """Runs `operation`, or raises StorageStalled after `seconds`. A stalled call cannot be interrupted, and runs on."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(operation())
        except Exception as error:
            result.set_exception(error)

    thread = threads.background(run)

    def finished(timeout: float) -> bool:
        thread.join(timeout)
        return result.done()

    if not clock.wait(finished, seconds):
        raise StorageStalled(errno.ETIMEDOUT, f"no answer in {seconds:.0f} s")
    return result.result()


def try_writing(folder: Path) -> None:
    """Raises OSError unless a small file can be written there."""
    path = folder / f".probe-{uuid.uuid4().hex}"
    try:
        with path.open("xb", buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())  # a quota may show only now
    finally:
        path.unlink(missing_ok=True)


def reason(error: BaseException) -> str:
    """The error's text, without Python's `[Errno 5]` prefix."""
    return getattr(error, "strerror", None) or str(error)


class Cancelled(Exception):
    """Raised by `Waiter.retry` after `Waiter.cancel`."""


@dataclass(eq=False)
class _Operation:
    what: str
    began: float
    error: str | None = None


class Waiter:
    """Retries operations until their storage is available. Meanwhile `problem` says what it is waiting for.

    Any number of threads may use one. `what` names an operation for people, as in "reading state.json".
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._operations: list[_Operation] = []  # oldest first
        self._cancelled = False

    def retry(self, what: str, operation: Callable[[], T], final: tuple[type[OSError], ...] = ABSENT) -> T:
        """Returns the operation's result, however long that takes. Errors of the `final` types are raised."""
        pause = 0.05
        with self.watch(what) as watched:
            while not self._cancelled:
                try:
                    return operation()
                except final:
                    raise
                except OSError as error:
                    watched.error = reason(error)
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            raise Cancelled

    @contextmanager
    def watch(self, what: str) -> Iterator[_Operation]:
        """Makes an operation that may stall show in `problem`, without retrying it."""
        operation = _Operation(what, clock.now())
        with self._lock:
            self._operations.append(operation)
        try:
            yield operation
        finally:
            with self._lock:
                self._operations.remove(operation)

    def cancel(self) -> None:
        """From now on, `retry` raises Cancelled in place of its next try."""
        self._cancelled = True

    @property
    def problem(self) -> str | None:
        """The oldest operation that has failed or stalled for a while, and why."""
        with self._lock:
            oldest = next(iter(self._operations), None)
        if oldest is None or clock.since(oldest.began) < STALL_SECONDS:
            return None
        return f"{oldest.what}: {oldest.error or 'no answer'}"
