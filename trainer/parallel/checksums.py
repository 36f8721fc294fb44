"""Checksums of a rank's own results, before any collective mixes them with the others'. They stay on the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from keepstep.trainer.parallel.meters import Meters
from keepstep.trainer.parallel.param_shard import local

_BLOCK = 2**21  # values at a time, which bounds the memory that a checksum takes
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D


def of(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """A checksum of the tensors, which any change to a single value alters.

    It sums the values' bit patterns, each times an odd multiplier for its position, modulo 2^64.
    """
    total = torch.zeros((), dtype=torch.int64, device=device)
    for tensor in map(local, tensors):
        for block in tensor.reshape(-1).view(_INTEGERS[tensor.itemsize]).split(_BLOCK):
            total = total * _ODD + (block * _multipliers(device)[: len(block)]).sum()
    return total


@cache
def _multipliers(device: torch.device) -> Tensor:
    drawn = torch.randint(2**63 - 1, (_BLOCK,), generator=torch.Generator().manual_seed(0))
    return (drawn | 1).to(device)


class OfBackward(NamedTuple):
    stages: Tensor  # a row for each stage, with the checksums of its outputs and of its gradients
    # In order, each result that a mixture gives to other ranks within a pass, and whether it is that of experts.
    exchanged: list[tuple[Tensor, bool]]


@contextmanager
def of_backward(meters: Meters, device: torch.device) -> Iterator[OfBackward]:
    """Yields checksums that are filled in as a batch runs."""
    sums = OfBackward(torch.zeros(len(meters.stages), 2, dtype=torch.int64, device=device), [])
    handles: list[RemovableHandle] = []
    watched: dict[int, Tensor] = {}

    def add(total: Tensor, tensor: Tensor | None) -> None:
        if tensor is not None:
            total += of([tensor], device)

    def append(tensor: Tensor, of_experts: bool = True) -> None:
        sums.exchanged.append((of([tensor], device), of_experts))

    def watch_output(total: Tensor, _: nn.Module, __: object, out: Tensor) -> None:
        add(total, out)

    def watch_parameters(hook: Callable[[Tensor], None], module: nn.Module, _: object) -> None:
        apart = set() if module in meters.expert_modules else meters.expert_weights()
        for parameter in module.parameters():  # FSDP exposes the unsharded parameters only during the pass
            if id(parameter) not in watched and parameter.requires_grad and parameter not in apart:
                watched[id(parameter)] = parameter
                handles.append(parameter.register_hook(hook))

    for stage, (outputs, gradients) in zip(meters.stages, sums.stages, strict=True):
        handles.append(stage.register_forward_hook(partial(watch_output, outputs)))
        for module in (stage, *stage.blocks):
            handles.append(module.register_forward_pre_hook(partial(watch_parameters, partial(add, gradients))))
    for module in meters.expert_modules:  # their gradients come from the shares of the whole group
        handles.append(module.register_forward_pre_hook(partial(watch_parameters, append)))
    meters.on_result = append
    try:
        yield sums
    finally:
        meters.on_result = None
        for handle in handles:
            handle.remove()
