"""Saves an object that has no `state_dict`, such as a callback, by those of its attributes that change in training."""

import inspect
from collections.abc import Callable, Collection, Sized
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from keepstep.attached import generators, sharding
from keepstep.attached.data.digest import digest
from keepstep.checkpoint import tree
from keepstep.errors import UserError

_LONGEST = 10_000  # a longer container holds data, and only its length is watched


class ChangedAttributes:
    """The others are settings, which the script may give anew, or belong to the process.

    If a changed attribute cannot be saved, none is. A flag that says that a file is open must not come back alone.
    """

    def __init__(self, obj: Any, warn: Callable[[str], None], ignored: Collection[str] = ()) -> None:
        self._obj, self._warn, self._ignored = obj, warn, ignored
        self._first: dict[str, object] | None = None
        self._changed: set[str] = set()
        self._is_lost = False

    def watch(self, has_loaded_checkpoint: bool) -> None:
        """Call it once the object has set itself up, just before the first step.

        If the framework has loaded a checkpoint of its own, all tensors are saved. They may derive from its weights,
        which a restart does not load.
        """
        values = self._values()
        self._first = {name: _signature(value) for name, value in values.items()}
        if has_loaded_checkpoint:
            self._changed |= {name for name, value in values.items() if _has_only_tensors(value)}

    def state_dict(self) -> dict[str, Any]:
        if self._is_lost:
            return {}
        values = self._values()
        for name in values.keys() - self._changed if self._first is not None else ():
            if self._first and name in self._first and _signature(values[name]) == self._first[name]:
                continue
            self._changed.add(name)
        state = {
            name: generators.text_of(values[name]) or values[name] for name in sorted(self._changed & values.keys())
        }
        for name, value in state.items():
            try:
                tree.encode(value, (name,), {})
            except UserError:
                self._is_lost = True
                self._warn(
                    f"{type(self._obj).__name__}.{name} changes in training and cannot be saved, so that object begins "
                    "anew at a restart. If that matters, give it state_dict and load_state_dict."
                )
                return {}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._changed |= state.keys()
        values = vars(self._obj)
        for name, saved in state.items():
            if generators.text_of(values.get(name)):
                generators.set_from_text(values[name], saved)
            else:
                values[name] = _in_place(values.get(name), saved)

    def _values(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self._obj).items() if name not in self._ignored}
        return {name: value for name, value in values.items() if not inspect.isroutine(value)}  # as DDP sets `forward`


class Modes:
    """Which of a model's weights are frozen, and which of its modules are in training mode. Callbacks change those."""

    def __init__(self, model: nn.Module) -> None:
        self._flags: list[tuple[Any, str]] = [(weight, "requires_grad") for weight in model.parameters()]
        self._flags += [(module, "training") for module in model.modules()]
        self._first = self._values()

    def state_dict(self) -> dict[str, bytes]:
        return {"first": self._first, "now": self._values()}

    def load_state_dict(self, state: dict[str, bytes]) -> None:
        """Restores them unless the script has been changed, and begins with other ones."""
        if state.get("first") == self._first:
            for flag, value in zip(self._flags, state["now"], strict=True):
                setattr(*flag, bool(value))

    def _values(self) -> bytes:
        return bytes(getattr(*flag) for flag in self._flags)


class _Identity:
    """Equal for the same object, which it keeps alive so that no other gets its id."""

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._obj is self._obj


def _has_only_tensors(value: Any) -> bool:
    return {type(leaf) for leaf in tree_flatten(value)[0]} == {Tensor}


def _signature(value: Any) -> object:
    if type(value) in (list, tuple, dict, set) and isinstance(value, Sized) and len(value) > _LONGEST:
        return _Identity(value), len(value)
    leaves, structure = tree_flatten(value)
    # A parameter is the model's, which is saved.
    tensors = {n: t for n, t in enumerate(leaves) if isinstance(t, Tensor) and not isinstance(t, nn.Parameter)}
    others = [_leaf_signature(leaf) for number, leaf in enumerate(leaves) if number not in tensors]
    return structure, others, sharding.signatures(tensors)


def _leaf_signature(leaf: Any) -> object:
    if leaf is None or type(leaf) in (bool, int, float, str):
        return repr(leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        return digest(leaf)
    return frozenset(leaf) if type(leaf) is set else generators.text_of(leaf) or _Identity(leaf)


def _in_place(present: Any, saved: Any) -> Any:
    """`saved`, with the present tensors wherever they fit, since others may refer to those."""
    leaves, structure = tree_flatten(saved)
    present_leaves, present_structure = tree_flatten(present)
    if structure != present_structure:
        return saved
    for number, (own, leaf) in enumerate(zip(present_leaves, leaves, strict=True)):
        are_tensors = isinstance(own, Tensor) and isinstance(leaf, Tensor) and not own.is_inference()
        if are_tensors and (own.shape, own.dtype) == (leaf.shape, leaf.dtype):
            own.detach().copy_(leaf)
            leaves[number] = own
    return tree_unflatten(leaves, structure)
