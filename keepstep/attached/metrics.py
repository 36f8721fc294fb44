"""The numbers that a script gives to `end_step`."""

import math
import numbers
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from keepstep.errors import UserError

# keepstep itself writes these into a row of metrics, or reads a meaning into them.
RESERVED = (
    *("step", "attempt", "time", "seconds", "kind", "late", "fingerprint", "follows_step", "memory_gib", "free_gib"),
    *("compute_s", "communication_s", "data_s", "checkpoint_s", "evaluation_s"),
)
_SPIKE_HISTORY = range(10, 51)  # a spike is measured against the last 10 to 50 steps


def number(name: str, value: Any) -> Any:
    if name in RESERVED:
        raise UserError(f"end_step({name}=...): keepstep uses that name itself. Give the metric another.")
    if type(value).__name__ == "DTensor":
        value = value.full_tensor()
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if value is not None and not isinstance(value, numbers.Real):
        raise UserError(f"end_step({name}=...) got a {type(value).__name__}. A metric must be one number.")
    return value


class Spikes:
    """Detects a loss that is more than `rise` above the highest recent loss. A `rise` of 0 turns this off."""

    def __init__(self, rise: float, losses: Iterable[float | None], accepted_steps: Collection[int]) -> None:
        self._rise, self._accepted_steps = rise, accepted_steps
        self._losses = deque((loss for loss in losses if loss is not None), _SPIKE_HISTORY[-1])

    def check(self, step: int, loss: float | None) -> bool:
        if loss is None or not self._rise:
            return False
        is_spike = len(self._losses) in _SPIKE_HISTORY and loss > max(self._losses) + self._rise
        self._losses.append(loss)
        return is_spike and step not in self._accepted_steps
