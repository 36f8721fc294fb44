"""Fills a rank's shards of a model that is not our decoder, from its source or with random weights."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from keepstep.checkpoint.shards import TensorShard
from keepstep.errors import UserError
from keepstep.run import storage
from keepstep.trainer.config import Config
from keepstep.trainer.external import building, drawing
from keepstep.trainer.external.adapter import FACTORS
from keepstep.trainer.external.source import Source
from keepstep.trainer.model import pretrained
from keepstep.trainer.model.init import initialize


@torch.no_grad()
def fill(shards: Sequence[TensorShard], config: Config, waiter: storage.Waiter | None = None) -> None:
    """Fills the shards with their initial values.

    With a `waiter`, it waits out a storage outage. For random weights, all ranks must call it.
    """
    for shard in shards:
        if shard.name.endswith(FACTORS):
            initialize(shard, config.run.seed, n_layers=1)
    others = [shard for shard in shards if not shard.name.endswith(FACTORS)]
    pretrained.fill_from(others, partial(read, config, waiter=waiter))


def read(config: Config, names: Collection[str], waiter: storage.Waiter | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yields the initial values of these weights, in any order."""
    found: Iterable[tuple[str, Tensor]] = ()
    if not config.model.is_pretrained:
        on_gpu = dist.is_initialized() and dist.get_backend() == "nccl"
        found = drawing.draw(config, torch.device("cuda" if on_gpu else "cpu"))
    elif names:
        found = _source(config, waiter).read(names)
    missing = set(names)
    for name, whole in found:
        if name in missing:
            missing.remove(name)
            yield name, whole
    if missing:
        raise UserError(f"The weight {min(missing)} has no initial values")


@torch.no_grad()
def fill_buffers(module: nn.Module, config: Config, waiter: storage.Waiter | None = None) -> None:
    """Loads the constants that a source stores beside its weights, such as a router's biases."""
    buffers = stored_buffers(module)
    if buffers and config.model.is_pretrained:
        for name, whole in _source(config, waiter).read(buffers):
            buffers[name].copy_(whole)


def stored_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, layer in module.named_modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set
    }


def _source(config: Config, waiter: storage.Waiter | None) -> Source:
    return Source(pretrained.open_files(config, waiter), building.module(config))
