"""What a script's resume is checked by: each step's fingerprint, and the signs of a loop that has begun anew."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from keepstep import proof
from keepstep.attached.loop_watch import Knowledge, LoopWatch, counter_advice
from keepstep.proof import Fingerprint, Verdict

_CAUSES = {
    "samples": "Likely cause: the data has changed, or its order comes from state that is not attached, such as a "
    "generator of the script's own. Derive the order from session.epoch.",
    "rates": "Likely cause: the rate comes from a counter or a scheduler that is not attached, or from the clock.",
    "loss": "Likely cause: the script changes its weights after `attach`, reads a file that has changed, or has "
    "state that is not attached.",
}
_INEXACT = (
    "The cause is a kernel that is not deterministic, or state that is not attached, such as a batch that was fetched "
    "ahead. `keepstep drill` tells which."
)


class Evidence:
    def __init__(self, watch: LoopWatch) -> None:
        self._watch = watch
        self._why_too_long = ""  # on this rank
        self.is_loop_anew = self._is_data_anew = False

    def look_after_resume(self, step: int, epoch: int, knows: Knowledge) -> None:
        """After the first step of a resume, notes whether the script's loop or its iterator has begun anew."""
        self._why_too_long = self._watch.why_it_would_train_too_long(step, epoch, knows)
        self.is_loop_anew, self._is_data_anew = bool(self._why_too_long), self._watch.has_data_begun_anew(step)

    def own_numbers(
        self, rank: int, loss: float | None, drawn: Sequence[tuple[int | None, int]], rates: list[float]
    ) -> list[float]:
        """This rank's part of a step's fingerprint, to be summed over the ranks and given to `fingerprint`."""
        loss_part = [1, loss] if loss is not None and math.isfinite(loss) else [0, 0]
        samples, contents = [samples for samples, _ in drawn], [contents for _, contents in drawn]
        hashes = [proof.hash_of((rank, value)) for value in (samples, contents, rates)]
        unknown = [not drawn or None in samples, not drawn, not rates]
        return [*loss_part, self.is_loop_anew, self._is_data_anew, *hashes, *unknown]

    def fingerprint(self, sums: Sequence[float], hardware: int) -> Fingerprint:
        losses, loss_sum, loop_anew, data_anew, *rest = sums
        self.is_loop_anew, self._is_data_anew = bool(loop_anew), bool(data_anew)  # now the same on all ranks
        hashes, unknown = rest[:3], rest[3:]
        samples, batch, rates = (None if count else int(total) for total, count in zip(hashes, unknown, strict=True))
        return Fingerprint(loss_sum / losses if losses else None, samples, batch, rates, hardware)

    def verdict_on_loop(self) -> Verdict:
        return Verdict("diverged", f"The script would train too long. {self._why_too_long}".rstrip())

    def explain(self, verdict: Verdict) -> Verdict:
        """Adds the likely cause to a difference. A loop or data that has begun anew makes it a divergence."""
        if self.is_loop_anew:
            return self.verdict_on_loop()
        if self._is_data_anew and verdict.differs_in == "loss":
            text = "The script's DataLoader starts again at its first batch. Use session.batches(loader)."
            return Verdict("diverged", text)
        counters = self._watch.counters_begun_anew
        if verdict.name == "diverged":
            cause = (
                counter_advice(counters) if counters and verdict.differs_in == "rates" else _CAUSES[verdict.differs_in]
            )
        else:
            cause = _INEXACT if verdict.differs_in == "loss" else ""
        return verdict._replace(reason=f"{verdict.reason} {cause}".rstrip())


def loss_of(metrics: Mapping[str, float | None]) -> float | None:
    """The metric named `loss`, or else the first that is named like a training loss."""
    names = (name for name in metrics if "loss" in name.lower() and not any(w in name for w in ("val", "test")))
    return metrics.get("loss" if "loss" in metrics else next(names, ""))


def rates_of(optimizers: Sequence[Optimizer], objects: Mapping[str, Any]) -> list[float]:
    """The learning rates. None of them if they follow the loss, whose noise could change them, or are on a GPU."""
    if any(isinstance(obj, ReduceLROnPlateau) for obj in objects.values()):
        return []
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
    return [float(rate) for rate in rates if rate is not None and getattr(rate, "is_cpu", True)]
