"""Lets new arguments or code change an optimizer's or a scheduler's settings, which its saved state would overwrite.

The settings that the script has built an object with are saved beside its state. A setting that a restarted script has
built differently is a deliberate change, and wins over the saved value.
"""

import copy
import json
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

_PROGRESS = ("params", "param_names", "last_epoch", "_step_count", "_last_lr")  # these are no settings

Settings = list[dict[str, Any]]  # of each of an optimizer's groups, or of a scheduler and each that it chains


class BuiltSettings:
    """Make it before the objects are restored."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = {name: _unwrapped(obj) for name, obj in objects.items() if _parts_of(_unwrapped(obj))}
        settings = {name: [_plain(part) for part in _parts_of(obj)] for name, obj in self._objects.items()}
        self._settings = copy.deepcopy(settings)
        self.text = json.dumps(self._settings)
        self.incomparable: list[str] = []  # the objects that `apply` has found with another number of parts
        schedulers = [obj for obj in self._objects.values() if isinstance(obj, LRScheduler)]
        # The first state of each scheduler whose rates follow from its number of steps alone, and its first rates.
        self._beginnings = {
            scheduler: (_copy(scheduler.state_dict()), [group["lr"] for group in _groups_of(scheduler)])
            for scheduler in schedulers
            if not isinstance(scheduler, ReduceLROnPlateau) and _has_plain_rates(scheduler)
        }

    def apply(self, saved_text: str, saved_groups: Mapping[str, list[int | None]]) -> dict[str, list[str]]:
        """Gives the restored objects the settings that differ from the saved ones. Returns their keys, by object.

        `saved_groups` tells which saved group each group continues, for the optimizers whose parameters have moved.
        """
        saved, changed = json.loads(saved_text), {}
        for name, numbers in saved_groups.items():
            built = dict(enumerate(saved[name]))  # a group that was added in training is not among these
            saved[name] = [built.get(number, {}) if number is not None else {} for number in numbers]
        self.incomparable = []
        for name in sorted(self._settings.keys() & saved.keys()):
            parts = _parts_of(self._objects[name])
            if isinstance(self._objects[name], Optimizer):
                parts = parts[: len(self._settings[name])]
            if not len(parts) == len(saved[name]) == len(self._settings[name]):
                self.incomparable.append(name)
            elif keys := _apply(parts, saved[name], self._settings[name]):
                changed[name] = keys
        for name, obj in self._objects.items():
            if type(obj) is LambdaLR and obj in self._beginnings and _has_other_function(obj):
                changed.setdefault(name, ["schedule"])
        # Many schedulers compute each rate from the last, so a new schedule has to be followed from its beginning.
        moved = [self._objects[name] for name, keys in changed.items() if "lr" in keys or self._is_scheduler(name)]
        groups = {id(_groups_of(obj)[0]) for obj in moved}
        self._replay([scheduler for scheduler in self._beginnings if id(_groups_of(scheduler)[0]) in groups])
        return changed

    def _is_scheduler(self, name: str) -> bool:
        return isinstance(self._objects[name], LRScheduler)

    def _replay(self, schedulers: list[LRScheduler]) -> None:
        counts = [_steps_of(scheduler) for scheduler in schedulers]
        for scheduler in schedulers:
            state, rates = self._beginnings[scheduler]
            scheduler.load_state_dict(_copy(state))
            for group, rate in zip(_groups_of(scheduler), rates, strict=True):
                group["lr"] = rate
        with warnings.catch_warnings(action="ignore"):  # torch expects the optimizer to step in between
            for scheduler, count in zip(schedulers, counts, strict=True):
                for _ in range(count - _steps_of(scheduler)):
                    scheduler.step()


def _apply(parts: list[dict[str, Any]], then: Settings, now: Settings) -> list[str]:
    changed = set()
    for part, old, new in zip(parts, then, now, strict=True):
        keys = {key for key in new.keys() & old.keys() if json.dumps(old[key]) != json.dumps(new[key])}
        part.update({key: copy.deepcopy(new[key]) for key in keys - {"lr"}})
        if "lr" in keys:  # the script may have moved the rate since it was built, so the rate is scaled
            is_moved = old["lr"] and part["lr"] != old["lr"]
            part["lr"] = part["lr"] * new["lr"] / old["lr"] if is_moved else new["lr"]
        changed |= {"lr" if key == "initial_lr" else key for key in keys}
    return sorted(changed)


def _has_other_function(scheduler: LambdaLR) -> bool:
    """Whether its function, which is not saved, now gives another rate for the saved step."""
    factors = [function(scheduler.last_epoch) for function in scheduler.lr_lambdas]
    return [base * factor for base, factor in zip(scheduler.base_lrs, factors, strict=True)] != scheduler.get_last_lr()


def _copy(state: dict[str, Any]) -> dict[str, Any]:
    """Copies the plain data, which a scheduler may change in place, and no object that it refers to."""
    return {key: copy.deepcopy(value) if _is_plain(value) else value for key, value in state.items()}


def _unwrapped(obj: Any) -> Any:
    return obj.scheduler if type(obj).__name__ == "AcceleratedScheduler" else obj


def _groups_of(obj: Any) -> list[dict[str, Any]]:
    return list((obj.optimizer if isinstance(obj, LRScheduler) else obj).param_groups)


def _has_plain_rates(scheduler: LRScheduler) -> bool:
    return hasattr(scheduler, "optimizer") and all(_is_plain(group["lr"]) for group in _groups_of(scheduler))


def _steps_of(scheduler: Any) -> int:
    return int(scheduler.last_epoch if hasattr(scheduler, "last_epoch") else _steps_of(scheduler._schedulers[0]))


def _parts_of(obj: Any) -> list[dict[str, Any]]:
    """The dicts that hold the settings of an optimizer or a scheduler."""
    if isinstance(obj, Optimizer):
        return list(obj.param_groups)
    if not isinstance(obj, LRScheduler):
        return []
    return [vars(obj), *(part for inner in getattr(obj, "_schedulers", ()) for part in _parts_of(inner))]


def _plain(part: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key not in _PROGRESS and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in (bool, int, float, str)
