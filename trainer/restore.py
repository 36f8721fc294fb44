"""The state that an attempt starts from: the run's or its parent's checkpoint, a pretrained model, or fresh weights."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from keepstep.checkpoint import ahead, load, manifest
from keepstep.checkpoint.manifest import Manifest
from keepstep.checkpoint.progress import Progress
from keepstep.checkpoint.reader import Reader
from keepstep.checkpoint.restore import open_for, report
from keepstep.checkpoint.shards import WEIGHTS, TensorShard
from keepstep.checkpoint.slot import MappedSlot
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.run.storage import Waiter
from keepstep.session import WorkerContext
from keepstep.trainer import initial_weights
from keepstep.trainer.config import Config
from keepstep.trainer.config.resolved import Survey
from keepstep.trainer.data import order
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.parallel.engine import Engine


class OwnState:
    """Fills the engine from the run's newest checkpoint."""

    def __init__(self, config: Config, engine: Engine, data: Batches, worker: WorkerContext) -> None:
        self._config, self._engine, self._data, self._worker = config, engine, data, worker
        self.slot: MappedSlot | None = None  # the memory snapshot that was pinned while loading, if any

    def load(self) -> Progress:
        config, client = self._config, self._worker.client
        listing, readers = open_for(self._engine.state(), client, self._worker.run.secret())
        if compiles_before_loading(config, self._worker.world.device):
            self._compile_while_preparing(readers)
        load.fill(_saved(config, self._engine.state(), listing.loop), readers)
        report(readers, client)
        position = client.waiter.retry("reading the data", partial(order.stored, listing, config), storage.MISTAKES)
        return Progress(listing.step, listing.samples, listing.updates, listing.loop | position.plain())

    def _compile_while_preparing(self, readers: list[Reader]) -> None:
        """Triggers compilation with a pass over a padding batch, while a thread prepares the snapshot for loading.

        The weights are still zero at this point. All ranks must call it.
        """
        client, device = self._worker.client, self._worker.world.device
        warn = partial(client.event, "warning")
        with ThreadPoolExecutor(1) as thread:
            preparing = thread.submit(ahead.prepare, readers[0], device, warn) if len(readers) == 1 else None
            client.mark("compile")
            self._engine.backward(self._data.padding())
            self._engine.discard()
            self.slot = preparing.result() if preparing else None


def compiles_before_loading(config: Config, device: torch.device) -> bool:
    """Whether to compile while the checkpoint is being prepared for loading.

    Not on a CPU, where the two would compete for cores. Not in a pipeline, which can only run whole steps. Not with a
    user's model or loss, which may fail on weights that are all zero.
    """
    has_own_code = config.model.custom or config.loss.custom
    return device.type == "cuda" and config.train.compiles(True) and config.parallel.pp == 1 and not has_own_code


def initial_state(config: Config, run: RunFolder, waiter: Waiter, shards: list[TensorShard]) -> Progress:
    """Fills the shards of a run that has no checkpoint of its own."""
    if not config.run.init_from:
        first_weights(config, shards, waiter)
        return Progress(loop=order.Position().plain())
    parent = parent_state(config, run, waiter, shards, config.run.init_optimizer)
    position = waiter.retry("reading the data", partial(order.of_branch, parent, config), storage.MISTAKES)
    return Progress(0, position.samples, parent.updates if config.run.init_optimizer else 0, position.plain())


def parent_state(
    config: Config, run: RunFolder, waiter: Waiter, shards: list[TensorShard], with_optimizer: bool
) -> Manifest:
    """Fills the shards from the checkpoint of run.init_from."""
    parent = waiter.retry(f"reading {run.init}", partial(manifest.read, run.init))
    shards = _saved(config, shards, parent.loop)
    load.fill(shards if with_optimizer else _weights(shards), Reader.of_folder(run.init, parent, waiter))
    return parent


def load_frozen(config: Config, engine: Engine, waiter: Waiter | None = None) -> None:
    """Loads the weights that do not train. Every attempt must, since checkpoints hold only the trained weights."""
    if isinstance(engine.model, ExternalModel):
        initial_weights.fill_buffers(engine.model.module, config, waiter)
    if not all(weight.requires_grad for weight in engine.model.parameters()):
        initial_weights.fill(engine.frozen(), config, waiter)


def first_weights(config: Config, shards: list[TensorShard], waiter: Waiter | None = None) -> None:
    initial_weights.fill(_weights(_saved(config, shards, {})), config, waiter)


def _saved(config: Config, shards: list[TensorShard], loop: dict[str, Any]) -> list[TensorShard]:
    """Leaves out the routers' biases, unless a checkpoint has them. `load_frozen` has given them their first values."""
    survey = config.resolved.survey or Survey()
    absent = {WEIGHTS + name for name in survey.biases.keys() - set(survey.biases_in(loop))}
    return [shard for shard in shards if shard.name not in absent]


def _weights(shards: list[TensorShard]) -> list[TensorShard]:
    return [shard for shard in shards if shard.name.startswith(WEIGHTS)]
