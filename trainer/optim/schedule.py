"""The learning rate, as a function of the step, or of the tokens if the run's length is a token budget."""

import math

from keepstep.trainer.config import Optim, Resolved
from keepstep.trainer.config.length import Point


def rate_at(optim: Optim, resolved: Resolved, batch_tokens: int, point: Point, end: Point) -> float:
    """The learning rate of the step that ends at `point`. `batch_tokens` is the size of a full batch."""
    if not resolved.budget:
        return learning_rate(optim, point.step, end.step)
    # Tokens are counted in full batches, so a run with a constant batch gets bitwise the same rates as by steps.
    return _rate(optim, point.tokens / batch_tokens, resolved.warmup_tokens / batch_tokens, end.tokens / batch_tokens)


def learning_rate(optim: Optim, step: int, steps: int) -> float:
    """The learning rate at `step`, counted from 1, in a run of `steps`."""
    return _rate(optim, step, optim.warmup_steps or 0, steps)


def _rate(optim: Optim, step: float, warmup: float, steps: float) -> float:
    if step <= warmup:
        return optim.lr * step / warmup
    if optim.schedule == "constant":
        return optim.lr
    if optim.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    elif optim.schedule == "linear":
        height = (steps - step) / (steps - warmup)
    else:
        decay = min(steps - warmup, round(steps * optim.decay_fraction))
        height = min(1, (steps - step) / decay) if decay else 1
    return optim.lr * (optim.min_lr_fraction + (1 - optim.min_lr_fraction) * height)
