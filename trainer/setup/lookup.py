"""Finds the sequences that a run has trained on, or will train on, at a given step."""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

from keepstep.errors import UserError
from keepstep.launch.records import claims, configs, rewinds
from keepstep.run import journal
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config, result_settings
from keepstep.trainer.data import examples, order, samples, tokenizer
from keepstep.trainer.data.order import Order, Phase
from keepstep.trainer.setup import changing


@dataclass(frozen=True)
class Sequence:
    source: str
    index: int
    text: str


def sequences(run: RunFolder, step: int, skipped: bool) -> list[Sequence]:
    """The sequences of a step, in order. With `skipped`, the sequences of the batches that the step skipped instead."""
    config = configs.read_as(Config, run)
    if config.script_name:
        raise UserError(f"{run.path} runs {config.script_name}, which reads its own data.")
    if step > config.steps:
        raise UserError(f"The last step of {run.path} is {config.steps}.")
    skips = _skips(run, config)
    phase, batch = _batch(run, config, step, skips)
    first = batch.start
    while first - len(batch) in skips:
        first -= len(batch)
    if skipped and first == batch.start:
        raise UserError(f"Step {step} has skipped no batch.")
    if not skipped and first < batch.start:
        print(f"Note: step {step} skipped a batch before this one. --skipped shows that.", file=sys.stderr)
    return _read(config, phase, range(first, batch.start) if skipped else batch)


def _skips(run: RunFolder, config: Config) -> set[int]:
    """The first sample of each batch that the run skips."""
    last, rewind = next(claims.newest_first(run), claims.Claim()), config.resolved.rewind
    return {s for s in last.recovery.skipped if not (rewind and last.number <= rewind.attempt and s >= rewind.samples)}


def _batch(run: RunFolder, config: Config, step: int, skips: set[int]) -> tuple[Phase, range]:
    rows = journal.rows_of_step(run.metrics, step)[-1:]
    if step > rewinds.last_step(journal.tail(run.metrics), config):
        rows = []  # any rows for this step predate a rewind of the run
    if rows and "global_batch" not in rows[0]:
        return _of_first_release(run, config, rows[0])
    saved = changing.position(run, config)
    if step > saved.step:
        draw = next(itertools.islice(Order.of(config).draws(saved, skips), step - saved.step - 1, None))
        return draw.after.phases[-1], draw.samples
    if not rows:
        raise UserError(f"{run.metrics} lacks step {step}, so its samples are not known.")
    batch = range(rows[0]["samples"] - rows[0]["global_batch"], rows[0]["samples"])
    return saved.phase_of(batch.start), batch


def _of_first_release(run: RunFolder, config: Config, row: JsonDict) -> tuple[Phase, range]:
    """The phase and samples of a step that release 0.1.0 trained.

    They depend on the settings at that time, so config changes logged since then are undone first.
    """
    settings = result_settings(config)
    for event in reversed(journal.Follower(run.events).rows()):
        if event["kind"] == "config_changed" and event["time"] > row["time"]:
            settings |= {key: old for key, (old, _) in event["changes"].items()}
    return order.unphased(settings, config), range(row["samples"] - settings["train.global_batch"], row["samples"])


def _read(config: Config, phase: Phase, chosen: range) -> list[Sequence]:
    cache, found = Path(config.resolved.cache_dir), list(map(phase.find, chosen))
    opened = {source.data: samples.whole(cache / source.data, phase.seq_len) for source, _ in found}
    decoders = {data: tokenizer.decoder(config.data.tokenizer, cache / data / "tokenizer") for data in opened}
    shown = []
    for source, index in found:
        ids = opened[source.data].read(index)
        if opened[source.data].tokens.packed:
            ids = examples.without_padding(ids)
        shown.append(Sequence(source.path or "the default data", index, decoders[source.data](ids.tolist())))
    return shown
