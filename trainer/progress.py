"""The counters that, with the tensors, are the whole state of a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    step: int = 0
    samples: int = 0  # taken from the data
    updates: int = 0  # Adam's step count, which a branch carries over

    def after_step(self, global_batch: int) -> "Progress":
        return Progress(self.step + 1, self.samples + global_batch, self.updates + 1)
