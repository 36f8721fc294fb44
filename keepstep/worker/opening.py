"""Shows the worker which files a script reads and writes, by wrapping the few functions that do so by name."""

import builtins
import io
import os
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, Protocol

import torch


class Watcher(Protocol):
    """Is called with an absolute path, before the access."""

    def reading(self, path: str) -> Path | None:
        """May return a file to read in its place."""

    def writing(self, path: str, saved: object = None) -> None:
        """`saved` is the object, if `torch.save` is what writes."""


def watch(watcher: Watcher) -> None:
    """Lasts as long as the process. Native code and other programs are not seen."""
    builtins.open = io.open = _Wrapper("io.open", _open, watcher)  # `torch.load` and pathlib call these too
    os.rename, os.replace = _Wrapper("os.rename", _rename, watcher), _Wrapper("os.replace", _rename, watcher)
    torch.save = _Wrapper("torch.save", _save, watcher)


class _Wrapper:
    """Like the built-in function that it replaces, it does not become a method in a class, and is pickled by name."""

    def __init__(self, name: str, wrapper: Callable[..., Any], watcher: Watcher) -> None:
        update_wrapper(self, original := pkgutil.resolve_name(name))
        self._name, self._call = name, partial(wrapper, watcher, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def _open(watcher: Watcher, call: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if path := _absolute(file):
        if "r" in mode and "+" not in mode:
            file = watcher.reading(path) or file
        else:
            watcher.writing(path)
    return call(file, mode, *args, **kwargs)


def _rename(watcher: Watcher, call: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    if path := _absolute(dst):
        watcher.writing(path)
    call(src, dst, **kwargs)


def _save(watcher: Watcher, call: Callable[..., None], obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    if path := _absolute(f):
        watcher.writing(path, obj)
    call(obj, f, *args, **kwargs)


def _absolute(file: object) -> str | None:
    """None for a descriptor or an open file."""
    return os.path.abspath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else None


class FrozenFiles:
    """Makes the script read a file's frozen copy, until it writes to that file and so shows it to be an output."""

    def __init__(self, copies: Mapping[Path, Path]) -> None:
        forms = os.path.abspath, os.path.realpath
        self._copies = {form(original): copy for original, copy in copies.items() for form in forms}

    def reading(self, path: str) -> Path | None:
        copy = self._copies.get(path)
        return copy if copy and copy.exists() and not copy.is_symlink() else None

    def writing(self, path: str, saved: object = None) -> None:
        if copy := self._copies.get(path):  # a link in its place tells the other ranks, and all later attempts
            copy.parent.mkdir(exist_ok=True)
            copy.unlink(missing_ok=True)
            with suppress(FileExistsError):  # another rank writes it too
                copy.symlink_to(path)
