"""Finds a loop that a restart has begun anew, which can leave the samples and the loss looking normal.

It shows in that the script's counters or its iterator are, after the first step of a resume, just as they were after
the run's first step.
"""

import gc
import math
import sys
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from keepstep import proof
from keepstep.attached import finding, loop_source


class Knowledge(NamedTuple):
    """What the script could have learnt of its restored place."""

    step: bool
    epoch: bool


class LoopWatch:
    def __init__(self) -> None:
        # As after step 1: the variables with whole numbers, and each DataLoader iterator's place and length.
        self._numbers: dict[str, int] = {}
        self._iterators: list[list[int]] = []
        self._counters: list[str] = []  # those of the variables that had grown after step 2
        self._limits: dict[str, float] = {}  # of the counters that end the loop
        self.counters_begun_anew: list[str] = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "numbers": self._numbers,
            "iterators": self._iterators,
            "counters": self._counters,
            "limits": self._limits,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._numbers, self._iterators = state["numbers"], state["iterators"]
        self._counters, self._limits = state["counters"], state["limits"]

    def note_early_step(self, step: int, has_own_data: bool) -> None:
        """Notes the script's numbers and iterators after step 1, and after step 2 which of the numbers count."""
        numbers = _whole_numbers()
        if step == 1:
            self._numbers, self._iterators = numbers, _iterators() if has_own_data else []
        else:
            self._counters = [name for name, first in self._numbers.items() if numbers.get(name, first) > first]
            limits = loop_source.loop_ends().limits
            self._limits = {name: limits[name] for name in self._counters if name in limits}

    def why_it_would_train_too_long(self, step: int, epoch: int, knows: Knowledge) -> str:
        """Call it after the first step of a resume. Returns "" if the loop has gone on from its place."""
        if step <= proof.STEPS:  # the counters are not known yet
            return ""
        unchanged = {name for name, value in _whole_numbers().items() if self._numbers.get(name) == value}
        anew = self.counters_begun_anew = [name for name in self._counters if name in unchanged]
        ends = loop_source.loop_ends()
        # A limit that has shrunk is the number of steps that remain.
        limited = [name for name in anew if ends.limits.get(name, 0) >= self._limits.get(name, math.inf)]
        if limited or (anew and anew == self._counters and not knows.step):
            return counter_advice(limited or anew)
        names = [name for name in ends.ranges if name in unchanged]
        if names and epoch > 0 and not knows.epoch and not ends.has_test:
            return f"Its loop over {names[0]} began anew. Write `for {names[0]} in range(session.epoch, N)`."
        return ""

    def has_data_begun_anew(self, step: int) -> bool:
        """Call it after the first step of a resume. At the start of an epoch, an iterator is rightly new."""
        mid_epoch = [[taken, length] for taken, length in self._iterators if (step - 1) % math.ceil(length / taken)]
        return bool(mid_epoch) and mid_epoch[0] in _iterators()


def counter_advice(names: list[str]) -> str:
    return (
        f"The script's {', '.join(names)} began anew. After `attach`, set {names[0]} from session.step. "
        "keepstep.variables saves other variables that a step needs."
    )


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
