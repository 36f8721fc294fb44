"""Tensor parallelism for a layer with an adapter. The layer computes on plain tensors, as NF4 and FP8 need.

Of the adapter's two matrices, one is divided like the frozen weight. The other is replicated, and each rank computes a
part of its gradient.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from keepstep.trainer.model.lora import Adapted

_BY_OUTPUTS = {"weight": Shard(0), "weight_fp8_scale": Shard(0), "bias": Shard(0), "lora_B": Shard(0)}
_BY_INPUTS = {"weight": Shard(1), "lora_A": Shard(1)}
FEATURES = Shard(-1)


def split(layer: Adapted, mesh: DeviceMesh, by_inputs: bool, given: Placement, wanted: Placement) -> None:
    """Divides the layer by its inputs or its outputs. `given` is how its input is laid out, and `wanted` its output."""
    for name, weight in list(layer.named_parameters()):
        placement = (_BY_INPUTS if by_inputs else _BY_OUTPUTS).get(name, Replicate())
        divided = distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None)
        layer.register_parameter(name, nn.Parameter(divided, weight.requires_grad))
    layer.own = _own
    if by_inputs:
        rank, width = mesh.get_local_rank(), layer.in_features // mesh.size()
        layer.own_inputs = slice(rank * width, (rank + 1) * width)
        layer.adds_bias &= rank == 0
    # Hooks, since torch.compile would compile each block again for a `forward` of its own.
    layer.register_forward_pre_hook(partial(_own_input, mesh, given, FEATURES if by_inputs else Replicate()))
    layer.register_forward_hook(partial(_joined_output, mesh, Partial() if by_inputs else FEATURES, wanted))


def _own_input(mesh: DeviceMesh, given: Placement, wanted: Placement, _: nn.Module, args: Any) -> tuple[Any, ...]:
    x, *others = args
    whole = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [given], run_check=False)
    return _own(whole.redistribute(mesh, [wanted])), *others


def _joined_output(mesh: DeviceMesh, given: Placement, wanted: Placement, _: nn.Module, __: Any, out: Tensor) -> Tensor:
    return DTensor.from_local(out, mesh, [given], run_check=False).redistribute(mesh, [wanted]).to_local()


def _own(tensor: Any) -> Tensor:
    (placement,) = tensor.placements
    local: Tensor = tensor.to_local(grad_placements=[Partial() if placement.is_replicate() else placement])
    return local
