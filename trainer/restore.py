"""The state that an attempt starts from: the run's or its parent's checkpoint, a pretrained model, or fresh weights."""

from functools import partial

from keepstep.checkpoint import load, manifest
from keepstep.checkpoint.manifest import Manifest
from keepstep.checkpoint.progress import Progress
from keepstep.checkpoint.reader import Reader
from keepstep.checkpoint.restore import fill
from keepstep.checkpoint.shards import WEIGHTS, TensorShard
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.run.storage import Waiter
from keepstep.session import WorkerContext
from trainer.config import Config
from trainer.data import order
from trainer.external import weights as external
from trainer.external.wrapper import ExternalModel
from trainer.model import pretrained
from trainer.model.init import initialize
from trainer.parallel.engine import Engine


def own_state(config: Config, engine: Engine, worker: WorkerContext) -> Progress:
    """Fills the engine from the run's newest checkpoint."""
    listing = fill(engine.state(), worker.client, worker.run.secret())
    position = worker.client.waiter.retry("reading the data", partial(order.stored, listing, config), storage.MISTAKES)
    return Progress(listing.step, listing.samples, listing.updates, listing.loop | position.plain())


def initial_state(config: Config, run: RunFolder, waiter: Waiter, shards: list[TensorShard]) -> Progress:
    """Fills the shards of a run that has no checkpoint of its own."""
    if not config.run.init_from:
        first_weights(config, shards, waiter)
        return Progress(loop=order.Position().plain())
    parent = parent_state(run, waiter, shards, config.run.init_optimizer)
    position = waiter.retry("reading the data", partial(order.of_branch, parent, config), storage.MISTAKES)
    return Progress(0, position.samples, parent.updates if config.run.init_optimizer else 0, position.plain())


def parent_state(run: RunFolder, waiter: Waiter, shards: list[TensorShard], with_optimizer: bool) -> Manifest:
    """Fills the shards from the checkpoint of run.init_from."""
    parent = waiter.retry(f"reading {run.init}", partial(manifest.read, run.init))
    load.fill(shards if with_optimizer else _weights(shards), Reader.of_folder(run.init, parent, waiter))
    return parent


def load_frozen(config: Config, engine: Engine, waiter: Waiter | None = None) -> None:
    """Loads the weights that do not train. Each attempt does, since checkpoints hold only what trains."""
    if isinstance(engine.model, ExternalModel):
        external.fill_buffers(engine.model.module, config, waiter)
        if not all(weight.requires_grad for weight in engine.model.parameters()):
            external.fill(engine.frozen(), config, waiter)
    elif config.adapter.kind != "none":
        pretrained.fill(engine.frozen(), config, waiter)


def first_weights(config: Config, pieces: list[TensorShard], waiter: Waiter | None = None) -> None:
    if config.model.is_external:
        external.fill(_weights(pieces), config, waiter)
        return
    known = config.model.tensors if config.model.source else {}  # an adapter's own tensors are not among them
    if stored := [shard for shard in _weights(pieces) if shard.name.removeprefix(WEIGHTS) in known]:
        pretrained.fill(stored, config, waiter)
    for shard in _weights(pieces):
        if shard.name.removeprefix(WEIGHTS) not in known:
            initialize(shard, config.run.seed, config.model.n_layers, config.model.init_std)


def _weights(shards: list[TensorShard]) -> list[TensorShard]:
    return [shard for shard in shards if shard.name.startswith(WEIGHTS)]
