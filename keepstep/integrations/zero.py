"""Where DeepSpeed keeps the fp32 master copy of each weight. The optimizer's state is laid out in the same way."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from keepstep.checkpoint.partition import Partition


class Place(NamedTuple):
    """`size` elements of `flat`, from `offset` on, are a weight's elements from `start` on."""

    flat: Tensor  # a tensor that the inner optimizer updates
    offset: int
    size: int
    shape: tuple[int, ...]
    start: int | None  # None: every rank has the whole weight

    def within(self, flat: Tensor) -> Any:
        """The weight's part of a tensor that is laid out like `self.flat`: a live Partition, or a whole tensor."""
        values = flat.detach().view(-1)[self.offset : self.offset + self.size]
        return values.view(self.shape) if self.start is None else Partition(self.shape, self.start, values)


class Layout:
    def __init__(self, optimizer: Any) -> None:
        """`optimizer` is DeepSpeed's wrapper: of any ZeRO stage, or for BF16 or FP16 alone."""
        self._optimizer = optimizer
        self._is_stage_3 = hasattr(optimizer, "fp32_partitioned_groups_flat")
        if self._is_stage_3:
            self.places = dict(_in_stage_3(optimizer))
        elif hasattr(optimizer, "real_dp_process_group"):
            self.places = dict(_in_stages_1_and_2(optimizer))
        else:
            self.places = dict(_in_stage_0(optimizer))

    def update_working_weights(self) -> None:
        """Casts the master weights to those that the model computes with. All ranks must call it."""
        if self._is_stage_3:
            self._optimizer.checkpoint_event_prologue()  # frees what is gathered
            for weight, place in self.places.items():
                weight.ds_tensor.data.copy_(place.within(place.flat).values)
            self._optimizer.checkpoint_event_epilogue()  # gathers the small weights that always stay so
        elif hasattr(self._optimizer, "real_dp_process_group"):
            self._optimizer.update_lp_params()
        else:
            for weight, place in self.places.items():
                weight.data.copy_(place.within(place.flat))


def partition_of(weight: Any) -> Partition:
    """This rank's part of a weight that ZeRO-3 has divided, in the model's own dtype."""
    return Partition(tuple(weight.ds_shape), weight.ds_tensor.ds_numel * dist.get_rank(), weight.ds_tensor.data)


def _in_stage_3(optimizer: Any) -> Iterator[tuple[Any, Place]]:
    for weight in itertools.chain.from_iterable(optimizer.fp16_groups):
        group, offset, count = optimizer.grad_position[optimizer.get_param_id(weight)]
        flat = optimizer.fp32_partitioned_groups_flat[group]
        yield weight, Place(flat, offset, count, tuple(weight.ds_shape), count * dist.get_rank())


def _in_stages_1_and_2(optimizer: Any) -> Iterator[tuple[Any, Place]]:
    weights_by_group = optimizer.bit16_groups if hasattr(optimizer, "bit16_groups") else optimizer.bf16_groups
    for weights, group in zip(weights_by_group, optimizer.optimizer.param_groups, strict=True):
        (flat,) = group["params"]
        for weight in weights:
            if mapping := weight._hp_mapping:
                in_flat, in_weight = mapping.hp_fragment_address, mapping.lp_fragment_address
                yield weight, Place(flat, in_flat.start, in_flat.numel, tuple(weight.shape), in_weight.start)
            else:  # other ranks have all of it
                yield weight, Place(flat, 0, 0, tuple(weight.shape), 0)


def _in_stage_0(optimizer: Any) -> Iterator[tuple[Any, Place]]:
    """A group has one master tensor for each weight, or, with a fused optimizer, one for all."""
    for weights, group in zip(optimizer.fp16_groups, optimizer.optimizer.param_groups, strict=True):
        masters, offset = iter(group["params"]), 0
        flat = None
        for weight in weights:
            if flat is None or offset == flat.numel():
                flat, offset = next(masters), 0
            yield weight, Place(flat, offset, weight.numel(), tuple(weight.shape), None)
            offset += weight.numel()
