"""Describes how a config change or a branch affects training: the next learning rate, the tokens left, and the data."""

from collections.abc import Collection, Iterator
from dataclasses import asdict

from keepstep.checkpoint import manifest
from keepstep.checkpoint.manifest import Manifest
from keepstep.launch.config import schema
from keepstep.launch.records import checkpoints, rewinds
from keepstep.launch.records.parents import Parent
from keepstep.launch.setup import identity
from keepstep.run import journal
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config, length, result_settings
from keepstep.trainer.config.length import Point
from keepstep.trainer.data import order
from keepstep.trainer.data.order import Order, Position
from keepstep.trainer.optim.schedule import rate_at
from keepstep.trainer.setup import data_usage

_JUMP = 1.5  # a rate that rises by more than this factor gets a warning


def of_change(
    run: RunFolder, old: Config, new: Config, start: Position, named: Collection[str], goes_back: bool
) -> list[str]:
    lines = []
    if goes_back or identity.changes(old, new) or old.resolved.budget != new.resolved.budget:
        before, after = _next_rate(old, start.point), _next_rate(new, start.point)
        if goes_back:
            lines += _since(run, new, start.step)
            taken = rewinds.kept_rows(journal.rows_of_step(run.metrics, start.step + 1), old)
            before = taken[-1]["lr"] if taken else before
        lines += [
            f"After step {start.step:,} and {start.tokens:,} tokens:",
            f"  learning rate: {before:.3e} -> {after:.3e}",
            f"  tokens left: {_left(old, start.point)} -> {_left(new, start.point)}",
        ]
        reached = rewinds.last_step(journal.tail(run.metrics), old)
        if new.resolved.rewind != old.resolved.rewind and not goes_back and reached > start.step:
            lines.append(f"Steps {start.step + 1:,} to {reached:,} are in no shared checkpoint, and are taken again.")
        if start.step and after > _JUMP * before and old.optim.lr == new.optim.lr:
            steps = ", ".join(str(listing.step) for _, listing in checkpoints.kept(run, new)[-20:])
            lines.append(
                f"Warning: the learning rate jumps{_factor(before, after)}. "
                f"To go on from before the decay, stop and resume with --step N. The checkpoints: {steps}."
            )
        lines += _reorderings(new, start)
    stage = new.data.stage_at(start.tokens)
    replaced = {"data.weights": stage > 0, "data.path": any(each.path for each in new.data.stages[:stage])}
    for key in (key for key in replaced if replaced[key] and key in named):
        lines.append(f"Warning: {key} has no effect, since the run is in stage {stage}. Change data.stages.")
    return lines + data_usage.notes(new, start)


def of_branch(config: Config, parent: Parent, listing: Manifest) -> list[str]:
    ours, start = schema.flatten(asdict(config)), order.of_branch(listing, config)
    differences = {key: (value, ours.get(key)) for key, value in parent.settings.items() if ours.get(key) != value}
    lines = [f"Branching from {parent.name} at step {listing.step:,}, with its model, data, batch and optimizer."]
    if differences:
        lines += ["These differ from the parent's:", identity.show(differences)]
    first = _next_rate(config, Point())
    before = "unknown" if parent.lr is None else f"{parent.lr:.3e}"
    lines += [f"  learning rate: {before} -> {first:.3e}", f"  tokens left: {_left(config, Point())}"]
    if parent.lr is not None and first > _JUMP * parent.lr:
        lines.append(
            f"Warning: the learning rate jumps{_factor(parent.lr, first)}. optim.lr={parent.lr:.3g} avoids it."
        )
    return [*lines, *_reorderings(config, start), *data_usage.notes(config, start)]


def _since(run: RunFolder, config: Config, step: int) -> list[str]:
    """Lists the settings that differ from those at `step`, since going back to a step does not undo config changes."""
    then, now = result_settings(Config()) | manifest.read(checkpoints.pick(run, step)).settings, result_settings(config)
    changed = {key: (then.get(key), now.get(key)) for key in then | now if then.get(key) != now.get(key)}
    return [f"These differ from what step {step:,} was trained with:", identity.show(changed)] if changed else []


def _next_rate(config: Config, start: Point) -> float:
    """The learning rate of the step after `start`, or of the last step if the run is complete."""
    end = length.end(config, start)
    after = length.advance(config, start, to_step=min(start.step + 1, end.step))
    return rate_at(config.optim, config.resolved, config.batch_tokens, after, end)


def _left(config: Config, start: Point) -> str:
    end = length.end(config, start)
    return f"{end.tokens - start.tokens:,} in {end.step - start.step:,} steps"


def _factor(before: float, after: float) -> str:
    return f" to {after / before:,.1f} times what it was" if before else " up from 0"


def _reorderings(config: Config, start: Position) -> Iterator[str]:
    """Warns of each source that cannot continue exactly where it left off."""
    known = {key: source for key, source in start.sources().items() if source.start}
    coming = Order.of(config).mixes[config.data.stage_at(start.tokens) :]
    sources = {key: source for mix in coming for key, source in zip(mix.keys, mix.sources, strict=True)}
    for key, source in sources.items():
        label, old = source.path or "The default data", known.get(key)
        if old and old.sequences != source.sequences:
            yield (
                f"Warning: {label} now has {source.sequences:,} sequences to train on, and had {old.sequences:,}. "
                "It keeps its position, but some sequences may repeat before this epoch ends."
            )
        elif not old and any(each.path == source.path or each.data == source.data for each in known.values()):
            yield (
                f"Warning: {label} starts again in a new order, since its contents, run.seed or data.seq_len "
                "have changed. Text that has been trained on may come again."
            )
