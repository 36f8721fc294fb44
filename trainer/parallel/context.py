"""Context parallelism, as in DeepSpeed-Ulysses (arXiv 2309.14509). Each rank holds a part of every sequence.

Before attention, an all-to-all gives each rank whole sequences for a subset of the heads. So all ranks do the same
amount of causal work, with the same kernels and document masks as a single rank.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from keepstep.trainer.config.dims import ParallelDims
from keepstep.trainer.model import attention
from keepstep.trainer.model.decoder import Decoder
from keepstep.world import World


def group(dims: ParallelDims, world: World) -> dist.ProcessGroup:
    return init_device_mesh(world.device.type, (dims.pp * dims.data, dims.cp, dims.tp)).get_group(1)


def split(model: Decoder, peers: dist.ProcessGroup) -> None:
    rank, ranks, own_logits_at = peers.rank(), peers.size(), model.logits_at

    def logits_at(hidden: Tensor, head: Tensor | None, places: Tensor) -> Tensor:
        length = hidden.shape[1]
        logits = own_logits_at(hidden, head, places % length) * (places // length == rank)[:, None]
        dist.all_reduce(logits, group=peers)
        return logits

    model.own_part = lambda length: slice(rank * length // ranks, (rank + 1) * length // ranks)
    model.logits_at = logits_at
    for block in model.blocks:
        block.self_attn.attend = partial(_attend, peers, ranks)


def _attend(peers: dist.ProcessGroup, ranks: int, q: Tensor, k: Tensor, v: Tensor, isolation: Any) -> Tensor:
    """`attention.attend`, for tensors of the shape (sequences, this rank's tokens, heads, width)."""
    heads, kv_heads = q.shape[2], k.shape[2]
    padding = -heads % ranks  # zero heads are added so that the heads divide among the ranks
    repeats = (heads if padding else math.lcm(kv_heads, ranks)) // kv_heads
    if repeats > 1:
        k, v = (t.repeat_interleave(repeats, 2) for t in (k, v))
    if padding:
        q, k, v = (F.pad(t, (0, 0, 0, padding)) for t in (q, k, v))
    q, k, v = (_all_to_all(peers, ranks, t, divided=2, joined=1) for t in (q, k, v))
    mixed = _all_to_all(peers, ranks, attention.attend(q, k, v, isolation), divided=1, joined=2)
    return mixed[:, :, :heads]


def _all_to_all(peers: dist.ProcessGroup, ranks: int, x: Tensor, divided: int, joined: int) -> Tensor:
    """Scatters `x` along the dimension `divided`, and concatenates what arrives along `joined`."""
    received = collectives.all_to_all_single_autograd(torch.stack(x.chunk(ranks, divided)), None, None, peers)
    return torch.cat(received.unbind(), joined)
