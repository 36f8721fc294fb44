"""Reads and sets the states of random generators: the global ones, and those that a data loader's parts keep."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

States = dict[str, tuple[str, Any]]  # by a generator's name: its kind, and its state

_KINDS = {
    random.Random: "python",
    np.random.RandomState: "numpy",
    np.random.Generator: "numpy generator",
    torch.Generator: "torch",
}
_GLOBAL = {
    "python": random.random.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.rand.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}
_MOST_OWNERS = 200
_LONGEST_LIST = 16  # a longer list holds data, and not transforms or data sets
_NOT_FOLLOWED = ("_iterator", "gradient_state")  # these lead to what only exists while a loader is being read


def get_state() -> dict[str, Any]:
    """The state of the global generators, with CUDA's."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call,unused-ignore]
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


class Generators:
    """The CPU's global generators, and each one that is an attribute of `roots` or of the objects that they hold.

    The latter are called *own* generators, and are named by their path, as in "loader.dataset.rng".
    """

    def __init__(self, **roots: Any) -> None:
        self._owners = _owners(roots)

    def get(self) -> States:
        return global_states() | self.get_own()

    def get_own(self) -> States:
        return {
            f"{path}.{name}": _state_of(value)
            for path, owner in self._owners.items()
            for name, value in vars(owner).items()
            if type(value) in _KINDS
        }

    def set(self, states: States) -> None:
        for name, (kind, state) in states.items():
            path, _, attribute = name.rpartition(".")
            if name in _GLOBAL:
                _set_state_of(_GLOBAL[name], state)
            elif path in self._owners and _KINDS.get(type(own := vars(self._owners[path]).get(attribute))) == kind:
                _set_state_of(own, state)


def global_states() -> States:
    return {name: _state_of(generator) for name, generator in _GLOBAL.items()}


@contextmanager
def preserved() -> Iterator[None]:
    """Undoes the block's draws from the CPU's global generators."""
    before = global_states()
    try:
        yield
    finally:
        Generators().set(before)


def to_text(value: Any) -> str:
    """Plain data with `States` in it, as JSON. A checkpoint takes one string much faster than thousands of numbers."""
    return json.dumps(value, default=np.ndarray.tolist)


def text_of(value: Any) -> str | None:
    """The state of a generator as JSON. None for any other value."""
    return to_text(_state_of(value)[1]) if type(value) in _KINDS else None


def set_from_text(generator: Any, text: str) -> None:
    _set_state_of(generator, json.loads(text))


def has_same_seed(one: tuple[str, Any], other: tuple[str, Any]) -> bool:
    """False if these are states of torch generators that were seeded differently. Other kinds do not keep a seed."""
    seed_digits = 16
    return one[0] != "torch" or bool(one[1][:seed_digits] == other[1][:seed_digits])


def _state_of(generator: Any) -> tuple[str, Any]:
    match kind := _KINDS[type(generator)]:
        case "python":
            return kind, generator.getstate()
        case "numpy":
            return kind, generator.get_state(legacy=False)
        case "numpy generator":
            return kind, generator.bit_generator.state
    return kind, generator.get_state().numpy().tobytes().hex()


def _set_state_of(generator: Any, state: Any) -> None:
    match _KINDS[type(generator)]:
        case "python":
            version, words, next_gauss = state
            generator.setstate((version, tuple(words), next_gauss))
        case "numpy":
            generator.set_state(state)
        case "numpy generator":
            generator.bit_generator.state = state
        case "torch":
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))


def _owners(roots: dict[str, Any]) -> dict[str, Any]:
    """The objects that can be reached from `roots`, nearest first, by their path."""
    owners: dict[str, Any] = {}
    seen: set[int] = set()
    pending = list(roots.items())
    for path, value in pending:
        if id(value) in seen or type(value) in _KINDS or isinstance(value, type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if type(value) in (list, tuple) and len(value) <= _LONGEST_LIST:
            pending += [(f"{path}[{index}]", item) for index, item in enumerate(value)]
        elif hasattr(value, "__dict__") and len(owners) < _MOST_OWNERS:
            owners[path] = value
            pending += [(f"{path}.{name}", item) for name, item in vars(value).items() if name not in _NOT_FOLLOWED]
    return owners
