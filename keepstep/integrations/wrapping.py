"""What the adapters use to get into a framework's loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

Method = Callable[..., Any]


def wrapped(owner: Any, name: str, wrapper: Method) -> AbstractContextManager[Any]:
    """Within it, `wrapper` replaces a method of this one object, and gets the method as its first argument."""
    return mock.patch.object(owner, name, partial(wrapper, getattr(owner, name)))


def overrides(objects: Iterable[Any], base: type, *methods: str) -> bool:
    """Whether any of the objects has its own version of one of these methods of `base`."""
    return any(
        name in vars(obj) or getattr(type(obj), name) is not getattr(base, name) for obj in objects for name in methods
    )


class LoaderProxy:
    """Looks like the loader, but `iter` calls `iterate` with it."""

    def __init__(self, loader: Any, iterate: Callable[[Any], Iterator[Any]]) -> None:
        vars(self).update(_loader=loader, _iterate=iterate)

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._iterate(self._loader)
        return batches

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)
