"""Finds a script's objects by the names that the script has for them."""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_DEPTH = 4  # attributes and items, from a variable on
_MOST_ITEMS = 64  # a larger container holds data
_MOST_OBJECTS = 20_000
_OURS = ("keepstep.attached", "keepstep.worker")  # a session leads to the whole worker
_NOT_THE_SCRIPT = ("keepstep", "runpy", "contextlib")


def script_variables() -> dict[str, Any]:
    """The script's global variables, and those of the calls that have led here. Of two with one name, the outer."""
    frames = list(script_frames())
    found: dict[str, Any] = {}
    for frame in frames:
        found |= _locals_of(frame)
    found = (dict(frames[0].f_globals) if frames else {}) | found
    return {name: value for name, value in found.items() if not name.startswith("__")}


def reachable(roots: Mapping[str, Any], only_saved: bool = False) -> dict[str, Any]:
    """The roots and the objects that they hold, each once, by its shortest path. A module's submodules are left out.

    With `only_saved`, so is what a root is known to hold without saving it: a scheduler's optimizer, and all that a
    module or a wrapped optimizer knows of, such as its trainer or its scaler.
    """
    found: dict[str, Any] = {}
    seen: set[int] = set()
    pending = [(name, value, 0) for name, value in roots.items()]
    for path, value, depth in pending:
        if id(value) in seen or len(found) == _MOST_OBJECTS:
            continue
        seen.add(id(value))
        found[path] = value
        if depth < _DEPTH:
            parts = [(step, part) for step, part in _parts_of(value) if not only_saved or _may_save(value, step)]
            pending += [(path + step, part, depth + 1) for step, part in parts]
    return found


def _may_save(owner: Any, step: str) -> bool:
    kind = type(owner)
    is_scheduler = issubclass(kind, LRScheduler) or kind.__name__.endswith("Scheduler")
    if is_scheduler and step.startswith(".optimizer"):
        return False
    return not (issubclass(kind, nn.Module) or (issubclass(kind, Optimizer) and step == ".scaler"))


def _parts_of(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)  # `isinstance` would wake lazy proxies
    if issubclass(kind, list | tuple) and len(value) <= _MOST_ITEMS:
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if issubclass(kind, dict) and len(value) <= _MOST_ITEMS:
        return [(f"[{key!r}]", item) for key, item in dict.items(value) if type(key) in (str, int)]
    is_opaque = issubclass(kind, type | ModuleType | FunctionType | Tensor)
    if is_opaque or str(kind.__module__).startswith(_OURS) or not kind.__dictoffset__:
        return []
    is_module = issubclass(kind, nn.Module)
    attributes = object.__getattribute__(value, "__dict__")
    return [(f".{name}", part) for name, part in attributes.items() if not (is_module and name.startswith("_"))]


def script_frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_SCRIPT:
            yield frame
        frame = frame.f_back


def _locals_of(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 a function's frame keeps this dict, which would keep the step's tensors alive for ever.
    is_ours_alone = sys.getrefcount(variables) <= 3  # the frame's reference, this variable, and the argument
    if sys.version_info < (3, 13) and is_ours_alone and variables is not frame.f_globals:
        variables.clear()
    return copy
