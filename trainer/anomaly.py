"""Detects a loss or gradient that is not finite, or a loss spike, and finds whether a node or the data caused it."""

import math
from collections import deque

from torch import Tensor

from keepstep.protocol import messages
from keepstep.protocol.client import AlreadyReported
from keepstep.session import WorkerContext
from keepstep.trainer.config.dims import ParallelDims
from keepstep.trainer.data.batches import Batch, Batches
from keepstep.trainer.model.loss import IGNORE
from keepstep.trainer.parallel.engine import Engine
from keepstep.utils.stopwatch import Lap

_HISTORY = range(10, 51)  # a spike is measured against the last 50 losses, once there are at least 10
_PACE_STEPS = 5


class Anomaly(AlreadyReported):
    """A step had a non-finite value or a loss spike. All ranks raise this together, after rank 0 has reported it."""


class AnomalyDetector:
    def __init__(
        self, spike: float, dims: ParallelDims, procs_per_node: int, engine: Engine, worker: WorkerContext
    ) -> None:
        self._engine, self._world, self._client = engine, worker.world, worker.client
        self._spike_rise, self._dims = spike, dims
        self._losses = deque[float](worker.start.losses, _HISTORY[-1])
        self._suspect = worker.start.suspect  # the first sample of the batch that ended the last attempt
        self._accepted = worker.start.accepted
        # A share is one data-parallel rank's part of a batch. Shifting the shares by this many data-parallel ranks
        # moves each to another node, or to another GPU if the run has one node.
        shares_on_a_node = max(1, procs_per_node // (dims.tp * dims.cp))
        self._shift = shares_on_a_node if worker.start.nodes > 1 else 1
        self._fastest = math.inf
        if self._suspect is not None:
            engine.meters.watch_gradients()

    def check(self, step: int, batch: Batch, own_loss: Tensor, loss: float, grad_norm: float, lap: Lap) -> None:
        """Raises Anomaly for a bad step. Also reports this rank's speed, by which the leader finds slow nodes."""
        if not math.isfinite(loss + grad_norm) or loss > self._ceiling(batch):
            self._report(step, batch, math.isfinite(loss + grad_norm), [self._bad_ranks(batch, own_loss)])
        self._losses.append(loss)
        if self._suspect is not None and batch.samples.start >= self._suspect:
            self._suspect = None
            self._engine.meters.stop_watching_gradients()
        self._fastest = min(self._fastest, self._engine.meters.pace(lap))
        if step % _PACE_STEPS == 0:  # the fastest of a few steps, so that a hiccup does not count
            self._client.send(messages.ComputePace(step, self._fastest))
            self._fastest = math.inf

    def retry_if_suspect(self, step: int, batch: Batch, data: Batches) -> None:
        """If this batch ended the last attempt, runs it once with no update, and raises Anomaly if it fails again.

        To find the cause, it then runs the batch with each rank's share on another node: bad data fails wherever its
        share goes, and a bad node fails on any share. With a single data-parallel replica the shares cannot move, so it
        runs the next batch instead.
        """
        if batch.samples.start != self._suspect:
            return
        own_loss, own_norm = self._try(batch)
        loss, norm = self._world.sum_over_ranks(own_loss, own_norm)
        finite = math.isfinite(loss + norm)
        if not finite or loss / batch.tokens > self._ceiling(batch):
            here, movable = self._bad_ranks(batch, own_loss), self._dims.data >= 2 * self._shift
            other = data.again(batch, self._shift) if movable else data.following(batch, self._shift)
            there = self._bad_ranks(other, self._try(other)[0])
            # If the next batch is fine, the data is at fault. Listing all ranks means that no single node is.
            self._report(step, batch, finite, [here, there if there or movable else list(range(self._world.size))])
        self._client.mark("step")

    def _try(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self._client.mark("compile")
        self._engine.meters.forget()
        return self._engine.backward(batch), self._engine.discard()

    def _ceiling(self, batch: Batch) -> float:
        if not self._spike_rise or len(self._losses) not in _HISTORY or batch.samples.start in self._accepted:
            return math.inf
        return max(self._losses) + self._spike_rise

    def _bad_ranks(self, batch: Batch, own_loss: Tensor) -> list[int]:
        """The ranks whose own values were bad before any reduction."""
        targets = batch.targets.chunk(self._dims.cp, -1)[self._dims.context_rank(self._world.rank)]
        loss = float(own_loss) / max(1, int((targets != IGNORE).sum()))
        meters = self._engine.meters
        is_own_loss = self._dims.pp == 1 and not meters.received_bad  # else another stage or expert may be at fault
        bad = meters.produced_bad or (is_own_loss and not loss < self._ceiling(batch))
        flags = self._world.sum_over_ranks([bad and rank == self._world.rank for rank in range(self._world.size)])
        return [rank for rank, flag in enumerate(flags) if flag]

    def _report(self, step: int, batch: Batch, spike: bool, trials: list[list[int]]) -> None:
        if self._world.rank == 0:
            self._client.send(messages.AnomalyFound(step, batch.samples.start, spike, trials, len(batch.samples)))
        raise Anomaly
