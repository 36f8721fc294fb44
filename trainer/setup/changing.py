"""Applies a config change to an existing run: finds where it resumes, and refuses a change that cannot take effect."""

from collections.abc import Collection
from dataclasses import replace

from keepstep.checkpoint.manifest import Manifest
from keepstep.errors import UserError
from keepstep.launch.records import checkpoints, rewinds
from keepstep.launch.setup import identity
from keepstep.run import journal
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import ORDER_KEYS, Config
from keepstep.trainer.config.length import Point
from keepstep.trainer.data import order
from keepstep.trainer.data.order import Position
from keepstep.trainer.setup import budget

_SAMPLING_KEYS = (*ORDER_KEYS, "data.stages", "train.global_batch", "train.batch_ramp")


def point(run: RunFolder, config: Config) -> Point:
    """The step and token count of the run's newest checkpoint, or zero if it has none."""
    listing = _newest(run, config)
    return Point(listing.step, order.tokens_of(listing)) if listing else Point()


def position(run: RunFolder, config: Config) -> Position:
    """The data position of the run's newest checkpoint, or else the position at which the run starts."""
    if listing := _newest(run, config):
        return order.stored(listing, config)
    if config.run.init_from and (parent := checkpoints.of_parent(run)):
        return order.of_branch(parent, config)
    return Position()


def applied(run: RunFolder, frozen: Config, config: Config, goes_back: bool) -> tuple[Config, Position]:
    """The new config with its step count adjusted for this run, and the data position from which it applies."""
    reached = rewinds.last_step(journal.tail(run.metrics), config)
    # The launch cannot see the newer snapshots that the nodes may hold. When the sample order changes, the run goes
    # back to its newest shared checkpoint, so that it trains on the samples that the launch announces.
    if reached and any(key in _SAMPLING_KEYS for key in identity.changes(frozen, config)):
        config = rewinds.going_back(run, config, _newest(run, config), is_asked=False)
        reached = rewinds.last_step([], config)
    start = position(run, config)
    config = budget.continued(config, frozen, start.point)
    limit, remedy = config.resolved.budget, "To go back to an earlier checkpoint, add --step N."
    if limit and limit != frozen.resolved.budget and limit <= start.tokens - start.batch * config.data.seq_len:
        raise UserError(f"The run would end at {limit:,} tokens, but it has trained {start.tokens:,}. {remedy}")
    if config.steps < reached:
        raise UserError(f"train.steps={config.steps}, but the run is at step {reached}. {remedy}")
    if goes_back and config.steps <= start.step:
        raise UserError(f"The run would end at step {start.step}. `keepstep export --step` takes that checkpoint.")
    return config, start


def forget_named_data(config: Config, named: Collection[str]) -> Config:
    """Drops the fingerprints of the stages and held-out sets that the command names, so that they are read again."""
    paths = [path for name, path in config.eval.sets.items() if f"eval.sets.{name}" in named]
    if "data.stages" in named:
        paths += [path for stage in config.data.stages for path in stage.path]
    other = {path: name for path, name in config.resolved.other_data.items() if path not in paths}
    return replace(config, resolved=replace(config.resolved, other_data=other))


def _newest(run: RunFolder, config: Config) -> Manifest | None:
    kept = checkpoints.kept(run, config)
    return kept[-1][1] if kept else None
