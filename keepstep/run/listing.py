"""Finds files by a glob pattern. Python's `glob` silently skips a folder that it cannot list; this does not."""

import fnmatch
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from keepstep.errors import warn
from keepstep.run import storage


def matches(folder: Path, pattern: str) -> list[Path]:
    """Like `glob.glob(pattern, root_dir=folder, recursive=True)`, but a folder that is unavailable raises OSError,
    and one that may not be read is skipped with a warning."""
    return list(_matches(folder, Path(pattern).parts))


def _matches(path: Path, parts: Sequence[str]) -> Iterator[Path]:
    if not parts:
        yield path
        return
    first, rest = parts[0], parts[1:]
    if first == "**":
        yield from _matches(path, rest)
        for name in _names(path, "*"):
            yield from _matches(path / name, parts)
    elif glob.has_magic(first):
        for name in _names(path, first):
            yield from _matches(path / name, rest)
    elif rest or _is_there(path / first):
        yield from _matches(path / first, rest)


def _names(folder: Path, pattern: str) -> list[str]:
    """The matching names in a folder. Hidden names match only a pattern that starts with a dot."""
    try:
        names = storage.names(folder)
    except PermissionError:
        _warn_forbidden(folder)
        return []
    return [name for name in fnmatch.filter(names, pattern) if pattern.startswith(".") or not name.startswith(".")]


def _is_there(path: Path) -> bool:
    """Whether the path exists. A broken symlink counts, so that the caller can report it."""
    try:
        storage.retry_briefly(path.lstat)
    except storage.ABSENT:
        return False
    except PermissionError:
        _warn_forbidden(path.parent)
        return False
    return True


def _warn_forbidden(folder: Path) -> None:
    warn(f"{folder} is left out, because you have no permission to read it.")
