"""Loads an optimizer's state so that each parameter gets its own, even if the parameters now come in another order.

torch keys that state by position. A script may build its groups from a set, or be changed between two attempts.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from keepstep.attached import finding

Names = Mapping[str, list[str | None]]  # by optimizer: its parameters' names in order. None: no saved module has it.


def parameter_names(objects: Mapping[str, Any]) -> dict[str, list[str | None]]:
    names = _names_by_weight(objects)
    return {
        name: [names.get(weight) for weight in parameters_of(obj)]
        for name, obj in objects.items()
        if isinstance(obj, Optimizer)
    }


def add_groups(objects: Mapping[str, Any], name: str, saved: dict[str, Any], names: Names, built: int) -> None:
    """Gives an optimizer the groups that it had gained in training, as by unfreezing. It was `built` with so many."""
    optimizer, groups = objects[name], saved.get("param_groups", [])
    if len(groups) > built == len(optimizer.param_groups):
        weights, present = {path: w for w, path in _names_by_weight(objects).items()}, set(parameters_of(optimizer))
        for group in groups[built:]:
            paths = [names[name][position] or "" for position in group["params"]]
            if all(path in weights and weights[path] not in present for path in paths):
                optimizer.add_param_group({"params": [weights[path] for path in paths]})


def _names_by_weight(objects: Mapping[str, Any]) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for path, module in finding.reachable(objects, only_saved=True).items():
        if issubclass(type(module), nn.Module):
            names = {weight: f"{path}.{name}" for name, weight in module.named_parameters()} | names
    return names


def positions(saved: Names, present: Names) -> dict[str, dict[int, int]]:
    """For each optimizer whose parameters have moved: the present position of each saved one that it still has."""
    moved = {}
    for optimizer, names in present.items():
        then = saved.get(optimizer, names)
        if then != names and set(then) & set(names) - {None}:
            now = {key: position for position, key in enumerate(_keys(names))}
            moved[optimizer] = {position: now[key] for position, key in enumerate(_keys(then)) if key in now}
    return moved


def parameter_of(owner: Any, key: str, moved: Mapping[int, int] | None) -> Tensor | None:
    """The parameter that the tensor at `key` of a state dict belongs to, if `owner` is an optimizer."""
    found = re.match(r"state/(\d+)/", key)
    if not (isinstance(owner, Optimizer) and found):
        return None
    position = moved.get(int(found[1])) if moved else int(found[1])
    if position is None:
        return None
    for group in owner.param_groups:
        if position < len(group["params"]):
            parameter: Tensor = group["params"][position]
            return parameter
        position -= len(group["params"])
    return None


def load(optimizer: Optimizer, saved: dict[str, Any], moved: Mapping[int, int] | None) -> None:
    if moved and saved.keys() >= {"state", "param_groups"}:
        saved = saved | _rearranged(optimizer, saved, moved)
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        _number_by_ranges(saved.get("param_groups", []))
    optimizer.load_state_dict(saved)
    _undo_casts(optimizer, saved.get("state", {}))


def saved_groups(optimizer: Optimizer, saved: dict[str, Any], moved: Mapping[int, int]) -> list[int | None]:
    """For each group, the number of the saved group that had its first known parameter. None for a new group."""
    groups = enumerate(saved.get("param_groups", []))
    numbers = {moved.get(position): number for number, group in groups for position in group["params"]}
    present = optimizer.state_dict()["param_groups"]
    return [next((numbers[position] for position in group["params"] if position in numbers), None) for group in present]


def _keys(names: list[str | None]) -> list[str | int]:
    """A parameter with no name is known by its rank among those with none."""
    unnamed = itertools.count()
    return [name or next(unnamed) for name in names]


def _rearranged(optimizer: Optimizer, saved: dict[str, Any], moved: Mapping[int, int]) -> dict[str, Any]:
    """Each group takes the settings of its saved group. A new group keeps its own."""
    groups = []
    for group, number in zip(
        optimizer.state_dict()["param_groups"], saved_groups(optimizer, saved, moved), strict=True
    ):
        settings = group if number is None else saved["param_groups"][number]
        groups.append(settings | {key: group[key] for key in ("params", "param_names") if key in group})
    state = {moved[position]: value for position, value in saved["state"].items() if position in moved}
    return {"state": state, "param_groups": groups}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))


def _number_by_ranges(groups: list[dict[str, Any]]) -> None:
    """Replaces each group's list of consecutive parameter ids with a `range`.

    torch searches a group's `params` once for each tensor of the state. With a list, that takes quadratic time.
    """
    for group in groups:
        numbers = group["params"]
        if numbers and numbers == list(consecutive := range(numbers[0], numbers[-1] + 1)):
            group["params"] = consecutive


def _undo_casts(optimizer: Optimizer, saved: Mapping[int, Any]) -> None:
    """Restores the saved dtypes of the optimizer's state.

    `load_state_dict` casts the state to its parameter's dtype, which would round the fp32 moments of bf16 weights.
    """
    for number, parameter in enumerate(parameters_of(optimizer)):
        for key, value in saved.get(number, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if isinstance(loaded, Tensor) and isinstance(value, Tensor) and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)
