"""A quick hash of a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

_MOST_VALUES = 2**16  # of one array. A larger one is sampled at even steps.


def digest(batch: Any, with_floats: bool = True) -> int:
    """Tensors on a GPU are left out, since reading them would make the host wait. So are objects of unknown types."""
    total = xxhash.xxh3_64()
    pending = [batch]
    for value in pending:
        if isinstance(value, torch.Tensor):
            is_readable = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
            if is_readable and not value.is_nested and (with_floats or not value.is_floating_point()):
                total.update(_sample(value.detach().flatten()).clone().view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "biuSU" or (with_floats and value.dtype.kind == "f"):
                total.update(_sample(value.ravel()).tobytes())
        elif isinstance(value, Mapping):
            pending += [value[key] for key in sorted(value, key=str)]
        elif isinstance(value, list | tuple):
            if set(map(type, value)) <= {int, str}:
                total.update(repr(value).encode(errors="replace"))
            else:
                pending += value
        elif isinstance(value, int | str | bytes) or (with_floats and isinstance(value, float)):
            total.update(repr(value).encode(errors="replace"))
    return total.intdigest()


def _sample(flat: Any) -> Any:
    return flat[:: len(flat) // _MOST_VALUES | 1]  # an odd step does not keep hitting one column
