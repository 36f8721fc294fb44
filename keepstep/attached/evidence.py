"""What a script's resume is checked by: each step's fingerprint, and signs that the loop has begun anew.

A loop that keeps its own counter or its own iterator may begin anew with a loss that looks normal. It shows in that the
counters and iterators are, after the first step of a resume, just as they were after the run's first step.
"""

import gc
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data.dataloader import _BaseDataLoaderIter

from keepstep import proof
from keepstep.attached import finding
from keepstep.proof import Fingerprint, Verdict

_CAUSES = {
    "samples": "Likely cause: the data has changed, or its order comes from state that is not attached, such as a "
    "generator of the script's own. Derive the order from session.epoch.",
    "rates": "Likely cause: the rate comes from a counter or a scheduler that is not attached, or from the clock.",
    "loss": "Likely cause: the script changes its weights after `attach`, reads a file that has changed, or has "
    "state that is not attached.",
}


class Evidence:
    def __init__(self) -> None:
        # As they were after step 1: the variables that count steps, and each DataLoader iterator's place and length.
        self._counters: dict[str, int] = {}
        self._iterators: list[list[int]] = []
        self._counters_begun_anew: list[str] = []
        self._is_loop_anew = self._is_data_anew = False

    def state_dict(self) -> dict[str, Any]:
        return {"counters": self._counters, "iterators": self._iterators}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counters, self._iterators = state["counters"], state["iterators"]

    def note_early_step(self, step: int, has_own_data: bool) -> None:
        """Notes the script's whole numbers and iterators after step 1, and after step 2 which of the numbers count."""
        numbers = _whole_numbers()
        if step == 1:
            self._counters, self._iterators = numbers, _iterators() if has_own_data else []
        else:
            self._counters = {name: first for name, first in self._counters.items() if numbers.get(name, first) > first}

    def look_after_resume(self, step: int, knows_place: bool) -> None:
        """After the first step of a resume, notes whether the script's counters or its iterator have begun anew.

        `knows_place` is True if the script could learn its restored step.
        """
        if step <= proof.STEPS:  # the counters are not known yet
            return
        numbers = _whole_numbers()
        self._counters_begun_anew = [name for name, first in self._counters.items() if numbers.get(name) == first]
        self._is_loop_anew = not knows_place and 0 < len(self._counters_begun_anew) == len(self._counters)
        # At the start of an epoch, an iterator is rightly new.
        mid_epoch = [[taken, length] for taken, length in self._iterators if (step - 1) % math.ceil(length / taken)]
        self._is_data_anew = bool(mid_epoch) and mid_epoch[0] in _iterators()

    def own_numbers(
        self, rank: int, loss: float | None, drawn: Sequence[tuple[int | None, int]], rates: Any
    ) -> list[float]:
        """This rank's part of a step's fingerprint, to be summed over the ranks and given to `fingerprint`."""
        has_loss = loss is not None and math.isfinite(loss)
        samples, contents = [samples for samples, _ in drawn], [contents for _, contents in drawn]
        hashes = [proof.hash_of((rank, value)) for value in (samples, contents, rates)]
        unknown = [not drawn or None in samples, not drawn, not rates]
        return [has_loss, (loss or 0) if has_loss else 0, self._is_loop_anew, self._is_data_anew, *hashes, *unknown]

    def fingerprint(self, sums: Sequence[float], hardware: int) -> Fingerprint:
        losses, loss_sum, loop_anew, data_anew, *rest = sums
        self._is_loop_anew, self._is_data_anew = bool(loop_anew), bool(data_anew)  # now the same on all ranks
        samples, batch, rates = (
            None if unknown else int(total) for total, unknown in zip(rest[:3], rest[3:], strict=True)
        )
        return Fingerprint(loss_sum / losses if losses else None, samples, batch, rates, hardware)

    def explain(self, verdict: Verdict) -> Verdict:
        """Adds the likely cause to a divergence, and makes one of a loop or of data that has begun anew."""
        names = self._counters_begun_anew
        attach = f"keepstep.attach(..., loop=keepstep.variables(globals(), {', '.join(map(repr, names))}))"
        counters = f"The script's {', '.join(names)} began anew. Count from session.step, or add {attach}."
        if self._is_loop_anew:
            return Verdict("diverged", f"The loop starts from its beginning, and would train too long. {counters}")
        if self._is_data_anew and verdict.differs_in == "loss":
            text = "The script's DataLoader starts again at its first batch. Use session.batches(loader)."
            return Verdict("diverged", text)
        if verdict.name != "diverged":
            return verdict
        cause = counters if names and verdict.differs_in == "rates" else _CAUSES[verdict.differs_in]
        return verdict._replace(reason=f"{verdict.reason} {cause}")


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


def _whole_numbers() -> dict[str, int]:
    return {name: value for name, value in finding.script_variables().items() if type(value) is int}


def _iterators() -> list[list[int]]:
    """The place and the length of each DataLoader iterator that is in the middle of its pass."""
    found = []
    for iterator in gc.get_objects():
        if issubclass(type(iterator), _BaseDataLoaderIter) and iterator._num_yielded:
            found.append([iterator._num_yielded, _length(iterator)])
    return sorted(place for place in found if place[0] < place[1])


def _length(iterator: Any) -> int:
    try:
        return len(iterator)
    except TypeError:  # a stream, or an endless sampler
        return sys.maxsize
