"""Checkpoint format 2: the state dicts of a script's objects. docs/concepts/checkpoints.md describes it.

Each rank's file has an *index*: JSON with that rank's `tree` of plain data, and the names of its `own` tensors, which
differ between ranks. Those are stored under `rank-N/NAME`. Any other tensor is stored once, under its name.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from keepstep.checkpoint import load, shared, tree
from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint.boxes import Box
from keepstep.checkpoint.reader import Reader
from keepstep.checkpoint.shards import TensorShard
from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder

INTERNAL = "keepstep"  # the name under which the tree holds the random generators and the position in the data


def index_name(rank: int) -> str:
    return f"rank-{rank}"


def stored_name(name: str, index: JsonDict) -> str:
    return f"rank-{index['rank']}/{name}" if name in index["own"] else name


def whole(name: str, tensor: Tensor) -> TensorShard:
    """A shard that is all of a tensor. A scalar is stored as a vector of one."""
    tensor = tensor.view(1) if tensor.ndim == 0 else tensor
    return TensorShard(name, tuple(tensor.shape), Box.whole(tensor.shape), tensor)


def read_index(reader: Reader) -> JsonDict:
    name = index_name(reader.file.rank)
    try:
        index = json.loads(b"".join(reader.read(chunk) for chunk in reader.chunks if chunk.name == name))
    except ValueError as error:
        raise CorruptCheckpointError(f"{reader.file.name} has no valid index ({error})") from None
    return dict(index) | {"own": set(index["own"])}


def index_size(reader: Reader) -> int:
    return next(chunk.shape[0] for chunk in reader.chunks if chunk.name == index_name(reader.file.rank))


def empty(node: JsonDict, device: str = "cpu") -> Tensor:
    return torch.empty_permuted(node["shape"], node["order"], dtype=getattr(torch, node["dtype"]), device=device)


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """The state in a step's folder, or in a run's newest checkpoint: whole, on the CPU, in this one process.

    Returns each attached object's state dict, by its name. Where ranks differ, it is rank 0's. A checkpoint of the
    built-in trainer gives `model`, and a dict for each kind of the optimizer's state.
    """
    folder = _step_folder(Path(path))
    manifest = manifests.read(folder)
    readers = Reader.of_folder(folder, manifest)
    if manifest.format == manifests.FORMAT:
        return _load_tensors(readers)
    index = read_index(readers[0])
    return {name: load_object(node, index, readers) for name, node in object_nodes(index).items()}


def object_nodes(index: JsonDict) -> dict[str, Any]:
    """The encoded state of each of the script's objects."""
    return {name: node for name, node in index["tree"]["items"] if name != INTERNAL}


def load_object(root: Any, index: JsonDict, readers: Sequence[Reader]) -> Any:
    tensors = {node["name"]: empty(node) for node in tree.tensor_nodes(root)}
    load.fill([whole(stored_name(name, index), tensor) for name, tensor in tensors.items() if tensor.numel()], readers)
    return tree.decode(root, lambda node: tensors[node["name"]])


def _step_folder(path: Path) -> Path:
    run = RunFolder(path)
    if not run.exists():
        if not path.is_dir():
            raise UserError(f"{path} is neither a run folder nor one of the folders under its checkpoints/.")
        return path
    stored = shared.scan(run.checkpoints, run.id)
    good = shared.current(stored)
    for entry in stored:  # if the newest checkpoint is corrupt, raise, and do not fall back to an older one
        if entry.problem and (not good or entry.step > good[-1][1].step):
            raise CorruptCheckpointError(entry.problem)
    if not good:
        raise UserError(f"{path} has no checkpoint yet.")
    return good[-1][0]


def _load_tensors(readers: Sequence[Reader]) -> dict[str, Any]:
    chunks = {chunk.name: chunk for reader in readers for chunk in reader.chunks}
    tensors = {name: torch.empty(chunk.shape, dtype=load.dtype_of(chunk)) for name, chunk in chunks.items()}
    load.fill([whole(name, tensor) for name, tensor in tensors.items()], readers)
    state: dict[str, Any] = {}
    for name, tensor in tensors.items():
        group, _, key = name.partition("/")
        state.setdefault(group, {})[key] = tensor
    return state
