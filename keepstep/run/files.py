"""Atomic file writes: whenever the writer dies, the new content is either complete or absent."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from keepstep.errors import UserError
from keepstep.run import storage


class Unreadable(UserError, ValueError):
    """A JSON file is corrupt."""


def sync(path: Path) -> None:
    """Makes a file's bytes, or a folder's names, durable."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def _draft(path: Path, content: str | bytes, mode: int) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with open(draft, "xb", opener=lambda p, flags: os.open(p, flags, mode)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        with suppress(OSError):  # a leftover draft is harmless, and must not make a successful write look failed
            draft.unlink()


def replace(path: Path, content: str | bytes, allowed: Callable[[], bool] = lambda: True, mode: int = 0o666) -> None:
    """Writes a file atomically. `allowed` is checked last, since the writer may be superseded while storage stalls."""
    with _draft(path, content, mode) as draft:
        if allowed():
            draft.replace(path)


def cancel_replacements(path: Path) -> None:
    """Makes every `replace` of this file that is under way fail, so that a frozen writer cannot finish one later."""
    for name in storage.names(path.parent):
        if name.startswith(f".{path.name}."):
            path.with_name(name).unlink(missing_ok=True)


def create(path: Path, text: str, mode: int = 0o666) -> bool:
    """Creates a file atomically, or returns False if it exists. Of several callers just one succeeds, on NFS too."""
    with _draft(path, text, mode) as draft:
        try:
            os.link(draft, path)
        except FileExistsError:
            return draft.stat().st_nlink > 1  # NFS can raise this error even though it has made the link
    return True


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in an atomically written file, or {} if there is no such file yet."""
    try:
        return dict(json.loads(storage.retry_briefly(path.read_bytes)))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise Unreadable(f"{path} is damaged. Put back a good copy, or delete it.") from None


def numbered(folder: Path) -> list[int]:
    """The numbers of a folder's files that are named like 0007.json, in order."""
    stems = (name.removesuffix(".json") for name in storage.names(folder) if name.endswith(".json"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


JsonDict = dict[str, Any]
