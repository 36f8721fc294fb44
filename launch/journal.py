"""The JSONL files of a run. Readers never depend on their length, and pass over a torn last line."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.wire import Message

_TAIL_BYTES = 2**18


def event(kind: str, text: str, /, **details: Any) -> Message:
    return {"time": time.time(), "kind": kind, "text": text, **details}


def line(row: Message) -> bytes:
    return json.dumps(row).encode() + b"\n"


def append(path: Path, row: Message) -> None:
    """For a launch that holds the job and has started no agent yet: a file has one writer at a time."""
    mend(path)
    with path.open("ab") as file:
        file.write(line(row))


def mend(path: Path) -> None:
    """Drops the half line that a power loss can leave, so that the next row starts a line."""
    with suppress(OSError):
        reader = Follower(path, from_tail=True)
        reader.lines()
        os.truncate(path, reader.position)


def tail(path: Path) -> list[Message]:
    return Follower(path, from_tail=True).rows()


class Follower:
    """Each call gives the whole lines that have been added since the last."""

    def __init__(self, path: Path, from_tail: bool = False) -> None:
        self._path = path
        self.position = max(0, path.stat().st_size - _TAIL_BYTES) if from_tail and path.exists() else 0

    def lines(self) -> list[bytes]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self.position)
            whole = [text for text in file if text.endswith(b"\n")]
            self.position += sum(map(len, whole))
            return whole
        return []

    def rows(self) -> list[Message]:
        rows = []
        for text in self.lines():
            with suppress(ValueError):
                rows.append(json.loads(text))
        return [row for row in rows if isinstance(row, dict)]
