"""The three kinds of tensor in a script's state: plain ones, DTensors and partitions. The last two are *sharded*."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from keepstep.checkpoint import objects
from keepstep.checkpoint.boxes import Box
from keepstep.checkpoint.partition import Partition
from keepstep.checkpoint.shards import TensorShard
from keepstep.errors import UserError

_DIGEST_COLUMNS = 1024
_SAMPLED_VALUES = 64  # of each tensor, for its signature


def is_dtensor(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing that class takes a second


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, Partition) or is_dtensor(tensor)


def local_part(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def reshard(modules: Iterable[nn.Module]) -> None:
    """FSDP leaves some weights gathered after a forward pass that no backward pass follows."""
    for module in modules:
        if callable(method := getattr(type(module), "reshard", None)):
            method(module)


def shards_of(name: str, tensor: Tensor | Partition) -> list[TensorShard]:
    """The parts of a tensor that this rank saves and loads. If a DTensor is replicated, only the first replica does."""
    if isinstance(tensor, Partition):
        return tensor.shards(name)
    return _dtensor_shards(name, tensor) if is_dtensor(tensor) else [objects.whole(name, tensor)]


def _dtensor_shards(name: str, tensor: Any) -> list[TensorShard]:
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if odd := [placement for placement in tensor.placements if type(placement) not in (Shard, Replicate)]:
        raise UserError(f"{name} is a DTensor with the placement {odd[0]!r}. Only Shard and Replicate can be saved.")
    coordinate, local = tensor.device_mesh.get_coordinate(), tensor.to_local()
    if coordinate is None or not local.numel():
        return []
    if any(index for index, placement in zip(coordinate, tensor.placements, strict=True) if placement.is_replicate()):
        return []
    if tensor.ndim == 0:
        return [objects.whole(name, local)]
    size, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return [TensorShard(name, tuple(tensor.shape), Box(tuple(offset), tuple(size)), local)]


def copy_to_replicas(tensor: Any) -> None:
    local = tensor.to_local()
    for dim, placement in enumerate(tensor.placements):
        if placement.is_replicate() and local.numel():
            dist.broadcast(local, group=tensor.device_mesh.get_group(dim), group_src=0)


def local_digest(tensor: Any) -> str:
    """A hash of a tensor, or of this rank's part of a sharded one."""
    local = local_part(tensor)
    return digest(local.detach()) if local.numel() else ""


def digest(tensor: Tensor) -> str:
    """A hash of a tensor.

    A large tensor on a GPU is first reduced to row and column sums, so little is copied to the host.
    """
    data = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8)
    if tensor.device.type != "cpu" and len(data) > _DIGEST_COLUMNS**2:
        table = (
            nn.functional.pad(data, (0, -len(data) % (8 * _DIGEST_COLUMNS))).view(torch.int64).view(-1, _DIGEST_COLUMNS)
        )
        data = torch.cat([table.sum(0), table.sum(1)])
    return f"{tensor.dtype} {tuple(tensor.shape)} {xxhash.xxh3_64_hexdigest(data.cpu().numpy().data)}"


def signatures(tensors: Mapping[Any, Tensor]) -> dict[Any, tuple[int, bytes]]:
    """Shows cheaply whether tensors have changed: each one's count of writes, and a sample of its values.

    The sample is needed since a write through `.data` is not counted.
    """
    tensors = {key: tensor for key, tensor in tensors.items() if local_part(tensor).numel()}
    # All copies to the host are issued before the first is waited for.
    samples = {key: _sample(tensor).to("cpu", non_blocking=True) for key, tensor in tensors.items()}
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    writes = {key: 0 if tensor.is_inference() else tensor._version for key, tensor in tensors.items()}
    return {key: (writes[key], samples[key].numpy().tobytes()) for key in tensors}


def _sample(tensor: Tensor) -> Tensor:
    flat: Tensor = local_part(tensor.detach()).flatten()
    return flat[:: len(flat) // _SAMPLED_VALUES | 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)
