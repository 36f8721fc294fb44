"""Evaluates the model on each held-out set, and keeps track of the best step."""

from collections.abc import Mapping
from typing import Any

import torch

from keepstep.session import Session, WorkerContext
from keepstep.trainer import generation
from keepstep.trainer.config import Config
from keepstep.trainer.data import held_out
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.parallel.engine import Engine
from keepstep.world import World


class Evaluator:
    def __init__(self, config: Config, engine: Engine, data: Batches, worker: WorkerContext) -> None:
        self._config, self._engine, self._data, self._worker = config, engine, data, worker

    def is_due(self, step: int, last_step: int) -> bool:
        every = self._config.eval.every
        return step == last_step or bool(step and every and step % every == 0)

    def evaluate(self, step: int) -> dict[str, float]:
        """Returns the held-out losses, and logs the generated replies to eval.prompts as events."""
        losses = self.losses()
        if self._config.resolved.prompts:
            generation.report(self._config, self._engine, self._worker, step)
        return losses

    def losses(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for metric in self._data.sets:
            found |= evaluate(self._engine, self._data, self._worker.world, metric)
        return found

    def target_met(self, metrics: Mapping[str, float]) -> float | None:
        """The held-out loss, if it has reached `eval.target_loss`."""
        loss, target = metrics.get("val_loss"), self._config.eval.target_loss
        return loss if loss is not None and target and loss <= target else None


def evaluate(engine: Engine, data: Batches, world: World, metric: str = "val_loss") -> dict[str, float]:
    """The mean loss over one held-out set, under its `metric`, or nothing if the set is empty."""
    total, tokens = torch.zeros((), dtype=torch.float64, device=world.device), 0
    for batch in data.held_out(metric):
        total += engine.evaluate(batch)
        tokens += batch.tokens
    return {metric: world.sum_over_ranks(total)[0] / tokens} if tokens else {}


class BestStep:
    """Saves a checkpoint whenever the metric named by `checkpoint.shared.keep_best` reaches a new low.

    The leader keeps the latest of these checkpoints.
    """

    def __init__(self, config: Config, session: Session) -> None:
        self._metric, self._session = config.checkpoint.shared.keep_best or "", session
        best = session.progress.loop.get("best")
        self._measure = {"metric": self._metric, "on": held_out.fingerprint(config, self._metric)}
        self._best: dict[str, Any] | None = best if best and self._measure.items() <= best.items() else None
        if self._best and self._best["step"] == session.step:  # the last attempt may have died while saving it
            session.checkpoints.save_now(session.progress)

    def consider(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._metric in metrics and (not self._best or metrics[self._metric] < self._best["value"]):
            self._best = self._measure | {"value": metrics[self._metric], "step": step}
            self._session.keep_this_step()

    def plain(self) -> dict[str, Any]:
        """The best step so far, as plain data for the `loop` field of a checkpoint's manifest."""
        return {"best": self._best} if self._best else {}
