"""A run's length. A length given in tokens or epochs is a *budget*, which stays fixed if the batch size changes.

A resolved config always has `train.steps`. Its budget, and its warm-up in tokens, are under `resolved`.
"""

import math
import sys
from collections.abc import Collection
from dataclasses import replace

from keepstep.trainer.config import Config, length
from keepstep.trainer.config.length import Point
from keepstep.trainer.data import samples
from keepstep.trainer.data.order import Order

LENGTH_KEYS = frozenset({"train.steps", "train.tokens", "train.epochs"})
_DEFAULT_STEPS = 200


def with_length(config: Config) -> Config:
    """Fills in the steps, the warm-up and the budget, for a run that starts at step 0."""
    train, sequences = config.train, _epoch(config)
    epochs = train.epochs
    if config.model.is_pretrained and not (train.steps or train.tokens or epochs):  # fine-tuning defaults to one epoch
        epochs = 1.0
    budget = math.ceil(epochs * sequences) * config.data.seq_len if epochs else train.tokens
    if train.tokens and (passes := train.tokens / (sequences * config.data.seq_len)) >= 2:
        print(f"Note: train.tokens={train.tokens} is {passes:,.1f} times the data.", file=sys.stderr)
    steps = length.advance(config, Point(), to_tokens=budget).step if budget else train.steps or _DEFAULT_STEPS

    warmup, is_default = config.optim.warmup_steps, config.resolved.has_default_warmup
    if warmup is None:
        warmup, is_default = default_warmup(steps), True
    elif warmup > steps:
        print(f"Warning: the run's {steps} steps end within optim.warmup_steps={warmup}.", file=sys.stderr)
    warmup_tokens = length.advance(config, Point(), to_step=warmup).tokens if budget else 0
    resolved = replace(config.resolved, has_default_warmup=is_default)
    return replace(
        config,
        train=replace(train, steps=steps, tokens=None, epochs=None),
        optim=replace(config.optim, warmup_steps=warmup),
        resolved=replace(resolved, budget=budget, budget_epochs=epochs, warmup_tokens=warmup_tokens),
    )


def _epoch(config: Config) -> int:
    """The number of sequences in one epoch, over all sources that have a non-zero weight in any stage."""
    used = {source.data for mix in Order.of(config).mixes for source in mix.sources if source.weight}
    sources = zip(samples.sources_of(config), samples.split(config)[0].sources, strict=True)
    return sum(len(sequences) for (_, name), sequences in sources if name in used)


def with_given_warmup(config: Config) -> Config:
    """Records that the user set `optim.warmup_steps`. If that is null, `with_length` still applies the default."""
    return replace(config, resolved=replace(config.resolved, has_default_warmup=False))


def default_warmup(steps: int) -> int:
    return min(2000, steps // 10)


def restored(config: Config, named: Collection[str]) -> Config:
    """Puts a stored config's length back in the tokens or epochs that the user gave, to be resolved again.

    Does nothing if the command sets a new length. `named` has the keys that the command sets.
    """
    resolved = config.resolved
    if not resolved.budget or LENGTH_KEYS.intersection(named):
        return config
    tokens = None if resolved.budget_epochs else resolved.budget
    return replace(config, train=replace(config.train, steps=None, tokens=tokens, epochs=resolved.budget_epochs))


def continued(config: Config, frozen: Config, point: Point) -> Config:
    """Recomputes a token budget's step count and warm-up, for a run that resumes at `point`.

    The run got there under the stored config `frozen`, which may have had other batch sizes.
    """
    if not config.resolved.budget or not point.step:
        return config
    warmup = config.optim.warmup_steps or 0
    if frozen.resolved.budget and warmup == frozen.optim.warmup_steps:
        warmup_tokens = frozen.resolved.warmup_tokens
    elif warmup > point.step:
        warmup_tokens = length.advance(config, point, to_step=warmup).tokens
    else:
        warmup_tokens = point.tokens * warmup // point.step
    train = replace(config.train, steps=length.end(config, point).step)
    return replace(config, train=train, resolved=replace(config.resolved, warmup_tokens=warmup_tokens))


def with_stored_budget(frozen: Config, config: Config) -> Config:
    """`config` with the budget and warm-up tokens of `frozen`, the run's stored config.

    The two already have the same steps. Only `keepstep resume` may change a run's budget.
    """
    budget, epochs, warmup = frozen.resolved.budget, frozen.resolved.budget_epochs, frozen.resolved.warmup_tokens
    return replace(config, resolved=replace(config.resolved, budget=budget, budget_epochs=epochs, warmup_tokens=warmup))
