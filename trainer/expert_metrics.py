"""A step's metrics for a mixture of experts: the load-balancing loss, and how evenly the experts were chosen."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from keepstep.trainer.config.resolved import Survey
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.parallel.routers import Routers
from keepstep.world import World


class ExpertMetrics:
    def __init__(self, survey: Survey | None, tp: int, routers: Routers, world: World) -> None:
        self._routers, self._survey = routers, survey or Survey()
        self._counts = world.rank % tp == 0  # a tensor group's ranks are alike, so only one counts

    def own(self) -> Tensor | list[float]:
        """This rank's summed balancing loss in the last step, and then each layer's count by expert."""
        if not self._survey.experts:
            return []
        loads = self._routers.loads.flatten().double()
        return torch.cat([loads.new_zeros(1) + self._routers.loss, loads]) * self._counts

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
