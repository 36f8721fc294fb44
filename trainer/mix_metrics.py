"""A step's metrics about its data: the tokens so far, the batch size, the stage, and the loss of each source."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from keepstep.session import WorkerContext
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.data.order import Position
from keepstep.trainer.parallel.engine import Engine


class MixMetrics:
    def __init__(self, names: dict[str, str], has_stages: bool, tp: int, engine: Engine, worker: WorkerContext) -> None:
        self._names, self._has_stages = names, has_stages  # `names` has each source's short name, by its fingerprint
        self._model, self._world, self._client = engine.model, worker.world, worker.client
        # The ranks of a tensor group all have the same losses, and only a pipeline's last stage has any.
        self._counts = engine.model.last and worker.world.rank % tp == 0
        self.own_losses: Tensor | list[float] = []  # this rank's summed loss from each source, if there are several

    @contextmanager
    def measuring(self, batch: Batch) -> Iterator[None]:
        """Sets `own_losses` from the forward passes that run inside this context."""
        if len(self._names) == 1:
            yield
            return
        losses: list[Tensor] = []
        self._model.sequence_losses = losses
        yield
        self._model.sequence_losses = None
        self.own_losses = [0.0] * len(self._names)
        if self._counts and batch.row_sources:
            is_from = torch.tensor([[row == data for row in batch.row_sources] for data in self._names])
            own = torch.cat(losses)[: len(batch.row_sources)]  # the rest are padding
            self.own_losses = (is_from.to(own.device, non_blocking=True) * own).sum(1)

    def report(self, batch: Batch, sums: Sequence[float]) -> dict[str, float]:
        """The metrics, from `own_losses` summed over the ranks. Also logs an event when a data stage begins."""
        assert batch.draw
        row: dict[str, float] = {"tokens": batch.draw.after.tokens, "global_batch": len(batch.samples)}
        if self._has_stages:
            row["stage"] = batch.draw.after.stage
            if batch.draw.begins_stage and self._world.rank == 0:
                self._announce_stage(batch.draw.after)
        for (data, name), total in zip(self._names.items(), sums, strict=False):
            if tokens := batch.source_tokens.get(data):
                row[f"loss/{name}"] = total / tokens
        return row

    def _announce_stage(self, after: Position) -> None:
        sources = after.phases[-1].sources
        total = sum(source.weight for source in sources)
        shares = ", ".join(f"{self._names[source.data]} {source.weight / total:.0%}" for source in sources)
        text = f"Stage {after.stage} begins at step {after.step}: {shares}."
        self._client.event("stage", text, step=after.step, stage=after.stage)
