"""The weights that a run starts from, for every kind of model: pretrained or random, and the same in every layout."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor, nn

from keepstep.checkpoint.shards import WEIGHTS, TensorShard
from keepstep.errors import UserError
from keepstep.run.storage import Waiter
from keepstep.trainer.config import Config
from keepstep.trainer.external import building, random_weights
from keepstep.trainer.external.source import Source
from keepstep.trainer.model import frozen_fp8, lora, pretrained
from keepstep.trainer.model.init import initialize


@torch.no_grad()
def fill(shards: Iterable[TensorShard], config: Config, waiter: Waiter | None = None) -> None:
    """Fills the shards with their initial values. With a `waiter`, it waits out a storage outage.

    For an external model with random weights, all ranks must call it.
    """
    model, has_adapter = config.model, config.adapter.kind != "none"
    is_new_decoder = not (model.is_external or model.source)
    to_read = defaultdict(list)
    for shard in shards:
        if is_new_decoder or (has_adapter and shard.name.endswith(lora.TENSORS)):
            initialize(shard, config.run.seed, model.n_layers, model.init_std)
        elif shard.box.volume:
            to_read[shard.name.removeprefix(WEIGHTS).removesuffix(frozen_fp8.SCALE)].append(shard)
    for name, whole in read(config, to_read.keys(), waiter):
        for shard in to_read[name]:
            pretrained.copy_into(shard, whole)


def read(config: Config, names: Collection[str], waiter: Waiter | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yields these weights whole, in any order."""
    missing = set(names)
    for name, whole in _available(config, names, waiter):
        if name in missing:
            missing.remove(name)
            yield name, whole
    if missing:
        raise UserError(f"The weight {min(missing)} has no initial values")


def _available(config: Config, names: Collection[str], waiter: Waiter | None) -> Iterator[tuple[str, Tensor]]:
    """Yields the named tensors that the source has. An external model without pretrained weights draws all its own."""
    model = config.model
    if model.is_external and not model.is_pretrained:
        yield from random_weights.draw(config)
    elif names:
        files = pretrained.open_files(model, config.resolved.source_folder, waiter)
        if model.is_external:
            yield from Source(files, building.module(config)).read(names)
        else:
            yield from pretrained.read(files, model, names)


@torch.no_grad()
def fill_buffers(module: nn.Module, config: Config, waiter: Waiter | None = None) -> None:
    """Loads the constants that an external model's source stores beside its weights, such as a router's biases."""
    if config.model.is_pretrained:
        buffers = stored_buffers(module)
        for name, whole in _available(config, buffers, waiter):
            buffers[name].copy_(whole)


def stored_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, layer in module.named_modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set
    }
