"""A step's metrics for a mixture of experts: the load-balancing loss, and how evenly the experts were chosen."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from keepstep.trainer.config.resolved import Survey
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.parallel.engine import Engine
from keepstep.world import World


class ExpertMetrics:
    def __init__(self, survey: Survey | None, tp: int, engine: Engine, world: World) -> None:
        self._model, self._survey = engine.model, survey or Survey()
        self._counts = world.rank % tp == 0  # a tensor group's ranks are alike, so only one counts
        self.own: Tensor | list[float] = []  # this rank's summed balancing loss, then each router's count by expert

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Sets `own` from the forward passes that run inside this context."""
        if not (isinstance(self._model, ExternalModel) and self._survey.experts):
            yield
            return
        passes: list[Tensor] = []
        self._model.routing = passes
        yield
        self._model.routing = None
        self.own = torch.stack(passes).sum(0) * self._counts

    def report(self, batch: Batch, sums: Sequence[float]) -> dict[str, float]:
        """The metrics, from `own` summed over the ranks. An expert with an even share of tokens has a load of 1."""
        if not sums:
            return {}
        chosen = np.reshape(sums[1:], (-1, self._survey.experts))
        loads = chosen / chosen.mean(1, keepdims=True).clip(min=1e-9)
        return {
            "experts/balance_loss": sums[0] / batch.tokens,
            "experts/max_load": float(loads.max()),
            "experts/min_load": float(loads.min()),
            "experts/idle": int((chosen == 0).sum()),
        }
