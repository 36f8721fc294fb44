"""Lets new arguments or code change an optimizer's or a scheduler's settings, which its saved state would overwrite.

The settings that the script has *built* an object with are saved beside its state. A setting that a restarted script
has built differently is a deliberate change, and wins over the saved value.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_PROGRESS = ("params", "param_names", "last_epoch", "_step_count", "_last_lr")  # these are no settings

Settings = list[dict[str, Any]]  # of each of an optimizer's groups, or of a scheduler and each that it chains


def settings_of(objects: Mapping[str, Any]) -> dict[str, Settings]:
    """Call it before the objects are restored."""
    found = {name: [_plain(part) for part in _parts_of(obj)] for name, obj in objects.items()}
    return {name: settings for name, settings in found.items() if settings}


def apply_changes(obj: Any, then: Settings, now: Settings) -> Iterator[str]:
    """Gives a restored object the settings that were built differently, and yields their names."""
    parts = _parts_of(obj)
    if not len(parts) == len(then) == len(now):
        return
    for part, old, new in zip(parts, then, now, strict=True):
        for key in [key for key in new if key in old and json.dumps(old[key]) != json.dumps(new[key])]:
            if key != "lr":
                part[key] = new[key]
            yield key
        # A schedule has moved the rate since it was built, so the rate is scaled, and not replaced.
        peak = "initial_lr" if "initial_lr" in new and "initial_lr" in old else "lr"
        if peak in old and peak in new and old[peak] != new[peak]:
            is_moved = old[peak] and part["lr"] != old[peak]
            part["lr"] = part["lr"] * new[peak] / old[peak] if is_moved else new[peak]


def _parts_of(obj: Any) -> list[dict[str, Any]]:
    """The dicts that hold the object's settings. Accelerate wraps a scheduler."""
    if isinstance(obj, Optimizer):
        return list(obj.param_groups)
    scheduler = getattr(obj, "scheduler", None) if type(obj).__name__ == "AcceleratedScheduler" else obj
    if not isinstance(scheduler, LRScheduler):
        return []
    return [vars(scheduler), *(part for inner in getattr(scheduler, "_schedulers", ()) for part in _parts_of(inner))]


def _plain(part: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key not in _PROGRESS and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in (bool, int, float, str)
