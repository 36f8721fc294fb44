"""Compares the steps that a resumed run takes again with the record of their first time. Pure.

Each step has a *fingerprint*, which is the same on all ranks. So all ranks reach the same verdict, with no collective.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

import xxhash

from keepstep.run.files import JsonDict

VERDICTS = ("exact", "inexact", "diverged", "unchecked")
STEPS = 2  # the first step after a resume shows the weights and the data, and the second the optimizer

_LEAST_NOISE = 0.02  # as a share of the loss
_NOISE_FACTOR = 4  # the noise is this multiple of the loss's largest recent change from one step to the next
# A resume has diverged if one step's loss is off by this multiple of the noise, or both are off by more than the noise.
_GROSS_FACTOR = 5
_FEWEST_LOSSES = 10  # with fewer, the noise is not known


class Fingerprint(NamedTuple):
    """None stands for what is not known. All but `loss` are hashes, summed over the ranks."""

    loss: float | None  # the mean of the ranks
    samples: int | None  # which samples were drawn
    batch: int | None  # the contents of the batches
    rates: int | None  # the learning rates
    hardware: int


class Verdict(NamedTuple):
    name: Literal["exact", "inexact", "diverged", "unchecked"]
    reason: str
    differs_in: Literal["samples", "rates", "loss", "batch", ""] = ""


@dataclass(frozen=True)
class Expected:
    """What the leader tells the workers of the steps after their checkpoint."""

    setup: list[object] = field(default_factory=list)  # recorded with each fingerprint. See `leader.checkpoints.proof`.
    fingerprints: list[JsonDict] = field(default_factory=list)  # of the steps that are to be taken again, in order
    losses: list[float] = field(default_factory=list)  # of the latest steps, for the noise
    # A match would prove that a restart loses no state: the record is from the process that saved the checkpoint, and
    # not from another restart, which would have lost the same state.
    can_prove: bool = False
    needs_proof: bool = False  # the workload is a script, and none of its resumes has given that proof yet
    stops: bool = True  # at a divergence


def hash_of(value: object) -> int:
    """A hash that is so small that its sum over all ranks is exact as a float."""
    return xxhash.xxh32_intdigest(repr(value).encode())


def noise(losses: list[float]) -> float | None:
    """How far a step's loss can move through harmless causes, such as another augmentation of the same samples."""
    if len(losses) < _FEWEST_LOSSES:
        return None
    largest_change = max(abs(after - before) for before, after in pairwise(losses))
    return max(_NOISE_FACTOR * largest_change, _LEAST_NOISE * abs(losses[-1]))


def judge(first_step: int, pairs: list[tuple[Fingerprint, Fingerprint]], noise: float | None) -> Verdict:
    """The verdict on the steps from `first_step` on. Each pair has a step's recorded fingerprint and its new one."""
    if pairs[0][0].hardware != pairs[0][1].hardware:
        return Verdict("unchecked", "The hardware is not that of the recorded steps.")
    numbered = [(step, then, now) for step, (then, now) in enumerate(pairs, first_step)]
    for step, then, now in numbered:
        if _differ(then.samples, now.samples):
            return Verdict("diverged", f"Step {step} has other samples than it had before the restart.", "samples")
        if _differ(then.rates, now.rates):
            return Verdict("diverged", f"Step {step} has another learning rate than before the restart.", "rates")
    changed = [(step, then, now) for step, then, now in numbered if _differ(then.loss, now.loss)]
    if noise is not None and _is_beyond(noise, pairs[:STEPS]):
        return Verdict("diverged", f"{_loss_change(*changed[0])} That is far beyond its noise.", "loss")
    for step, then, now in numbered:
        if _differ(then.batch, now.batch):
            text = f"The batch of step {step} has other contents than before the restart, as from a generator that"
            return Verdict("inexact", f"{text} is not saved. The loss is within its noise.", "batch")
        if _differ(then.loss, now.loss):
            return Verdict("inexact", f"{_loss_change(step, then, now)} That is within its noise.", "loss")
    if all(None in (then.loss, now.loss) for then, now in pairs):
        return Verdict("unchecked", "The steps report no loss to compare.")
    steps = f"Steps {first_step} to {first_step + len(pairs) - 1} have" if len(pairs) > 1 else f"Step {first_step} has"
    return Verdict("exact", f"{steps} the same bits as before the restart.")


def _differ(then: float | None, now: float | None) -> bool:
    return then is not None and now is not None and then != now


def _is_beyond(noise: float, pairs: list[tuple[Fingerprint, Fingerprint]]) -> bool:
    gaps = [abs(then.loss - now.loss) for then, now in pairs if then.loss is not None and now.loss is not None]
    return any(gap > _GROSS_FACTOR * noise for gap in gaps) or sum(gap > noise for gap in gaps) == STEPS


def _loss_change(step: int, then: Fingerprint, now: Fingerprint) -> str:
    return f"The loss of step {step} is {now.loss:.9g}, and was {then.loss:.9g} before the restart."


class Comparison:
    """Follows one attempt's steps."""

    def __init__(self, expected: Expected, resumed_step: int) -> None:
        self._expected, self._first_step = expected, resumed_step + 1
        self._recorded = [Fingerprint(*map(plain.get, Fingerprint._fields)) for plain in expected.fingerprints]  # type: ignore[arg-type]
        self._pairs: list[tuple[Fingerprint, Fingerprint]] = []
        self._noise = noise(expected.losses)
        self._verdict: Verdict | None = None

    @property
    def is_pending(self) -> bool:
        """Whether a script's state is still in doubt, and so must not be saved."""
        return self._expected.needs_proof and bool(self._recorded) and self._verdict is None

    @property
    def has_proved(self) -> bool:
        has_matched = self._verdict is not None and self._verdict.name in ("exact", "inexact")
        return has_matched and self._expected.can_prove

    @property
    def needs_proof(self) -> bool:
        return self._expected.needs_proof and not self.has_proved

    def take(self, fingerprint: Fingerprint) -> Verdict | None:
        """Returns a verdict after the first steps, and again if a later step makes it worse."""
        if len(self._pairs) == len(self._recorded) or (self._verdict and self._verdict.name == "diverged"):
            return None
        self._pairs.append((self._recorded[len(self._pairs)], fingerprint))
        verdict = judge(self._first_step, self._pairs, self._noise)
        is_early = len(self._pairs) < min(STEPS, len(self._recorded)) and verdict.name != "diverged"
        if is_early or (self._verdict and self._verdict.name == verdict.name):
            return None
        self._verdict = verdict
        return verdict
