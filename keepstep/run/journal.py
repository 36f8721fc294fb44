"""Appends to and follows a run's JSONL files. Readers work at any file size, and skip an incomplete last line."""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from keepstep.run import storage
from keepstep.run.files import JsonDict

_TAIL_BYTES = 2**18
_SAMPLES = 300  # the number of evenly spaced places at which `sample` reads a file


def event(kind: str, text: str, /, **details: Any) -> JsonDict:
    return {"time": time.time(), "kind": kind, "text": text, **details}


def line(row: JsonDict) -> bytes:
    return json.dumps(row).encode() + b"\n"


def append(path: Path, row: JsonDict) -> None:
    """Appends a row. A file has one writer at a time, so call it only from a launch, before any agent starts."""
    drop_torn_line(path)
    with path.open("ab") as file:
        file.write(line(row))


def drop_torn_line(path: Path) -> None:
    """Drops the half line that a power loss can leave, so that the next row starts a line."""
    reader = Follower(path, from_tail=True)
    if not reader.lines():  # the half line is longer than the tail
        reader.position = 0
        for _ in reader.stream():
            pass
    if _size(path) > reader.position:
        os.truncate(path, reader.position)


def tail(path: Path) -> list[JsonDict]:
    return storage.retry_briefly(lambda: Follower(path, from_tail=True).rows())


def rows_of_step(path: Path, step: int) -> list[JsonDict]:
    """A step's rows of metrics, oldest first. It scans the whole file, but parses only the matching lines."""
    start = line({"step": step}).removesuffix(b"}\n") + b","
    return list(Follower(path).stream(start))


def sample(path: Path, most_bytes: int) -> tuple[list[JsonDict], float]:
    """Returns a file's rows, and the fraction of the file that they make up.

    If the file is larger than `most_bytes`, only about that many bytes of rows are read, from evenly spaced places.
    """
    size = _size(path)
    if size <= most_bytes:
        return Follower(path).rows(), 1
    rows, taken, follower = [], 0, Follower(path)
    for start in range(0, size, size // _SAMPLES + 1):
        if start < follower.position:  # a row is longer than the distance between two samples
            continue
        follower.position = start
        for row in follower.stream():
            rows.append(row)
            taken += len(line(row))
            if follower.position - start >= most_bytes // _SAMPLES:
                break
    return rows, taken / size


def _size(path: Path) -> int:
    try:
        return storage.retry_briefly(path.stat).st_size
    except FileNotFoundError:
        return 0


class Appender:
    """Buffers bytes, and appends each to a file exactly once. Any thread may `add`; one at a time may `flush`."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._held = bytearray()
        self._start: int | None = None  # the size of the file before a write that has failed

    @property
    def held(self) -> int:
        return len(self._held)

    def add(self, data: bytes) -> None:
        with self._lock:
            self._held += data

    def flush(self, allowed: Callable[[], bool] = lambda: True) -> None:
        """Writes the buffer if `allowed`, which is checked once the file is open. Call it again after an OSError.

        A write that fails may have stored any part of its bytes, and a quota may show only on closing. So the size
        of the file says how far the last try got.
        """
        with self._lock:
            data = bytes(self._held)
        with self._path.open("ab", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if not allowed():
                return
            if self._start is None or self._start > size:
                self._start = size
            rest = memoryview(data)[size - self._start :]
            while rest:
                rest = rest[file.write(rest) :]
        with self._lock:
            del self._held[: len(data)]
        self._start = None


class Follower:
    """Follows a file, like `tail -f`: each call returns the complete lines added since the last call."""

    def __init__(self, path: Path, from_tail: bool = False) -> None:
        self._path = path
        self.position = max(0, _size(path) - _TAIL_BYTES) if from_tail else 0

    def lines(self) -> list[bytes]:
        return list(self._lines())

    def rows(self) -> list[JsonDict]:
        return list(self.stream())

    def stream(self, start: bytes = b"") -> Iterator[JsonDict]:
        """The rows of the lines that begin with `start`."""
        for text in (text for text in self._lines() if text.startswith(start)):
            with suppress(ValueError):  # a corrupt line, or the partial first one of a tail
                if isinstance(row := json.loads(text), dict):
                    yield row

    def _lines(self) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:  # a file not yet written has no lines
            file.seek(self.position)
            for text in itertools.takewhile(lambda text: text.endswith(b"\n"), file):
                self.position += len(text)
                yield text
