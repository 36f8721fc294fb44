"""Stores nested Python data as JSON, with its tensors set apart. Nothing is pickled.

None, booleans, finite numbers, strings and lists are stored as they are. Any other value becomes a JSON object with a
`type`.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keepstep.checkpoint.layout import DTYPES
from keepstep.checkpoint.partition import Partition
from keepstep.errors import UserError
from keepstep.run.files import JsonDict

Path = tuple[object, ...]  # the keys and indices that lead to a value

_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_DTYPES = {getattr(torch, name): name for name, _ in DTYPES.values()}
# The supported `default_factory` values of a defaultdict.
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_MOST_DEPTH = 64


def encode(value: Any, path: Path, tensors: dict[str, Any]) -> Any:
    """Adds the value's tensors to `tensors`, by name. Raises UserError, with the path, for what cannot be stored."""
    kind = type(value)
    if len(path) > _MOST_DEPTH:
        raise _refusal(path[:8], f"nested more than {_MOST_DEPTH} deep")
    if kind is float and not math.isfinite(value):
        return {"type": "float", "name": str(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Tensor | Partition):
        return _encode_tensor(value, path, tensors)
    if kind in _MAPPINGS.values() or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
        items = [[encode(k, path, tensors), encode(v, (*path, k), tensors)] for k, v in value.items()]
        node = {"type": kind.__name__, "items": items}
        if kind is defaultdict:
            node["factory"] = value.default_factory.__name__
        if hasattr(value, "_metadata"):  # the versions of a module's layers
            node["metadata"] = encode(value._metadata, path, tensors)
        return node
    if kind in (list, deque, *_SEQUENCES.values()):
        items = [encode(item, (*path, index), tensors) for index, item in enumerate(value)]
        if kind is deque:
            return {"type": "deque", "items": items, "maxlen": value.maxlen}
        return items if kind is list else {"type": kind.__name__, "items": items}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        tensor = _encode_tensor(torch.from_numpy(np.array(value)), path, tensors)
        return {"type": "array" if kind is np.ndarray else "numpy scalar", "tensor": tensor}
    if kind is bytes:
        return {"type": "bytes", "base64": base64.b64encode(value).decode()}
    if kind is complex:
        return {"type": "complex", "items": encode([value.real, value.imag], path, tensors)}
    if kind in (torch.dtype, torch.device):
        return {"type": kind.__name__, "name": str(value).removeprefix("torch.")}
    raise _refusal(path, f"a {kind.__module__}.{kind.__qualname__}")


def decode(node: Any, tensor_of: Callable[[JsonDict], Tensor]) -> Any:
    """The inverse of `encode`. `tensor_of` is given each tensor's `name`, `dtype`, `shape` and `device`."""
    if isinstance(node, list):
        return [decode(item, tensor_of) for item in node]
    if not isinstance(node, dict):
        return node
    kind, items = node["type"], decode(node.get("items", []), tensor_of)
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](dict(items))
        if "metadata" in node:
            mapping._metadata = decode(node["metadata"], tensor_of)
        return mapping
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](items)
    match kind:
        case "tensor":
            return tensor_of(node)
        case "array":
            return tensor_of(node["tensor"]).numpy()
        case "numpy scalar":
            return tensor_of(node["tensor"]).numpy()[()]
        case "float":
            return float(node["name"])
        case "defaultdict":
            return defaultdict(_FACTORIES[node["factory"]], items)
        case "deque":
            return deque(items, node["maxlen"])
        case "bytes":
            return base64.b64decode(node["base64"])
        case "complex":
            return complex(*items)
        case "device":
            return torch.device(node["name"])
        case "dtype" if isinstance(dtype := getattr(torch, node["name"], None), torch.dtype):
            return dtype
    raise ValueError(f"a value has the unknown type {kind!r}")


def tensor_nodes(node: Any) -> list[JsonDict]:
    """The descriptions of all tensors in an encoded value."""
    if isinstance(node, dict) and node["type"] == "tensor":
        return [node]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [found for child in children for found in tensor_nodes(child)]


def _encode_tensor(value: Tensor | Partition, path: Path, tensors: dict[str, Any]) -> JsonDict:
    tensor = value.values if isinstance(value, Partition) else value
    kind = type(tensor).__name__
    if kind not in ("Tensor", "Parameter", "DTensor"):
        raise _refusal(path, f"a tensor of the subclass {kind}")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.dtype not in _DTYPES:
        raise _refusal(path, f"a {tensor.layout} tensor of {tensor.dtype} on {tensor.device.type}")
    name = "/".join(map(str, path))
    while name in tensors:  # two paths can give one name, such as the keys 0 and "0"
        name += "'"
    fields = {"name": name, "dtype": _DTYPES[tensor.dtype], "shape": list(value.shape), "device": tensor.device.type}
    if isinstance(value, Partition):
        tensors[name] = value
        return {"type": "tensor", **fields, "order": list(range(len(value.shape))), "sharded": True}
    tensors[name] = tensor.detach()
    # The order of the dimensions in memory, which preserves formats such as channels_last.
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
    return {"type": "tensor", **fields, "order": order, "sharded": kind == "DTensor"}


def _refusal(path: Path, what: str) -> UserError:
    where = f"{path[0]}.state_dict()" + "".join(f"[{key!r}]" for key in path[1:])
    return UserError(f"{where} is {what}, which a checkpoint cannot hold. Use tensors, arrays and plain Python data.")
