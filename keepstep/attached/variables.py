"""`keepstep.variables`: makes plain variables an object that `attach` takes."""

import inspect
import sys
from collections.abc import MutableMapping
from typing import Any

import torch

from keepstep.attached import generators
from keepstep.errors import UserError


def variables(namespace: Any, *names: str) -> "Variables":
    """The variables with these names in `namespace`: `globals()`, another dict, or an object with attributes.

    A restart assigns the saved values there. They may be numbers, tensors, plain Python data and random generators.
    """
    caller = sys._getframe(1)
    is_in_function = caller.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_in_function and isinstance(namespace, MutableMapping) and namespace.keys() == caller.f_locals.keys():
        raise UserError(
            "Python cannot assign to a function's locals(). Keep the variables in a dict or a SimpleNamespace, "
            "and give that to keepstep.variables."
        )
    if not isinstance(namespace, MutableMapping) and not hasattr(namespace, "__dict__"):
        raise UserError(
            f"keepstep.variables needs globals(), a dict or an object, and got a {type(namespace).__name__}."
        )
    values = namespace if isinstance(namespace, MutableMapping) else vars(namespace)
    if missing := [name for name in names if name not in values]:
        raise UserError(
            f"keepstep.variables: there is no {missing[0]!r} yet. Give it its first value before this call."
        )
    if not names:
        raise UserError('keepstep.variables needs the variables\' names, as in variables(globals(), "step").')
    return Variables(values, names)


class Variables:
    def __init__(self, values: MutableMapping[str, Any], names: tuple[str, ...]) -> None:
        self._values, self._names = values, names

    def state_dict(self) -> dict[str, Any]:
        values = {name: self._values[name] for name in self._names if name in self._values}
        return {name: generators.text_of(value) or value for name, value in values.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self._names:
            present, saved = self._values.get(name), state[name]
            if generators.text_of(present):
                generators.set_from_text(present, saved)
            elif isinstance(present, torch.Tensor) and present.is_leaf and present.requires_grad:
                present.detach().copy_(saved)  # an optimizer may hold this very tensor
            else:
                self._values[name] = saved
