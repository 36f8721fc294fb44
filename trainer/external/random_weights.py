"""Random initial weights, from the model's own code. They depend on the seed, and never on the parallel layout.

A model of transformers is built once for each group of its weights, with memory for that group alone. The ranks take
turns to initialize a group and broadcast it. A user's own model is built whole, since its layers may be copies of one
another.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from keepstep.trainer.config import Config
from keepstep.trainer.external import building

_GROUP_VALUES = 2**28
_FEWEST_GROUPS = 8


def draw(config: Config) -> Iterator[tuple[str, Tensor]]:
    """Yields each weight's name and full tensor. In a process group this is collective: all ranks must exhaust it."""
    if config.model.custom:
        yield from building.module(config, is_real=lambda _: True).named_parameters()
        return
    made: list[nn.Parameter] = []
    names = {weight: name for name, weight in building.module(config, made=made).named_parameters()}
    groups = _groups({number: weight.numel() for number, weight in enumerate(made) if weight in names})
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    device = "cuda" if dist.is_initialized() and dist.get_backend() == "nccl" else "cpu"
    for first in range(0, len(groups), ranks):
        turn = groups[first : first + ranks]
        own = _draw_group(config, turn[rank]) if rank < len(turn) else {}
        for owner, numbers in enumerate(turn):
            for number in numbers:
                values = own.pop(number).to(device) if owner == rank else torch.empty(made[number].shape, device=device)
                if ranks > 1:
                    dist.broadcast(values, owner)
                yield names[made[number]], values


def _groups(sizes: dict[int, int]) -> list[list[int]]:
    groups: list[list[int]] = [[]]
    most, held = min(_GROUP_VALUES, sum(sizes.values()) // _FEWEST_GROUPS), 0
    for number, size in sizes.items():
        if held and held + size > most:
            groups.append([])
            held = 0
        groups[-1].append(number)
        held += size
    return groups


def _draw_group(config: Config, numbers: list[int]) -> dict[int, Tensor]:
    made: list[nn.Parameter] = []
    seed = xxhash.xxh3_64_intdigest(b"weights %d" % numbers[0], config.run.seed)
    building.module(config, set(numbers).__contains__, made, seed)
    return {number: made[number].detach().float().contiguous() for number in numbers}
