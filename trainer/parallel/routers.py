"""Balances a mixture's routers over the step's whole batch: by the balancing loss, and by their biases."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from keepstep.checkpoint.boxes import row_share
from keepstep.checkpoint.shards import WEIGHTS, TensorShard
from keepstep.trainer.config import Config
from keepstep.trainer.config.resolved import Survey
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.external.routing import Routing, balancing_loss
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.parallel.meters import Meters
from keepstep.trainer.parallel.models import LanguageModel
from keepstep.world import World


class Routers:
    """For a dense model it does nothing. Counts are integers, so their sums are the same in every layout."""

    def __init__(self, model: LanguageModel, config: Config, world: World, meters: Meters) -> None:
        """Call it once the model's buffers are on their device."""
        self._model, self._world, self._meters = model, world, meters
        self._survey = survey = config.resolved.survey or Survey()
        self._is_per_sequence, self._bias_rate = config.loss.balance_over == "sequence", config.optim.router_bias_rate
        self._counts_here = world.rank % config.parallel.tp == 0  # a tensor group's ranks have the same tokens
        self._biases: dict[str, Tensor] = {}
        self.loads = self.loss = torch.zeros(())  # this rank's, in the last step. The loss is not weighted.
        if isinstance(model, ExternalModel) and survey.experts:
            model.on_routing = self._add_pass
            self._biases = {name: model.module.get_buffer(name) for name in survey.biases}

    def begin_step(self, batch: Batch, evaluate: Callable[[Batch], Tensor]) -> None:
        """The first backward pass needs the counts of the whole step. So later micro-batches are routed ahead."""
        self.loads = self.loss = self._later_counts = torch.zeros((), dtype=torch.long)
        self._step_tokens = batch.tokens
        self._step_counts: Tensor | None = None
        needs_counts = self._survey.balance_weight and not self._is_per_sequence and len(batch) > 1
        if needs_counts and isinstance(self._model, ExternalModel):
            with self._model.only_routing():
                evaluate(batch.without_first())

    def update_biases(self) -> None:
        """DeepSeek-V3's rule (arXiv 2412.19437): down by a fixed amount if an expert is overloaded, and else up."""
        if self._biases:
            loads = self._sum_over_ranks(self.loads)
            moves = self._bias_rate * (loads.sum(1, keepdim=True) - loads * loads.shape[1]).sign()
            for name, bias in self._biases.items():
                bias += moves[self._survey.biases[name]].view_as(bias)

    def state(self) -> list[TensorShard]:
        """Each rank has all biases, and saves its share of them."""
        shards = []
        for name, bias in self._biases.items():
            box = row_share(bias.shape, self._world.rank, self._world.size)
            shards.append(TensorShard(WEIGHTS + name, tuple(bias.shape), box, bias[box.offset[0] : box.end[0]]))
        return shards

    def plain(self) -> dict[str, bool]:
        """For the `loop` field of a checkpoint's manifest. See `Survey.biases_in`."""
        return {"router_biases": True} if self._biases else {}

    def restored(self) -> None:
        for bias, own in zip(self._biases.values(), self.state(), strict=True):
            bias[: own.box.offset[0]] = bias[own.box.end[0] :] = 0
            if self._world.size > 1:
                dist.all_reduce(bias.view(torch.int32))

    def _add_pass(self, routing: Routing) -> Tensor:
        """Returns a micro-batch's part of the weighted balancing loss, as a sum over trained tokens."""
        per_token, nothing = self._survey.experts_per_token, routing.members.new_zeros(())
        if not torch.is_grad_enabled():
            self._later_counts = self._later_counts + routing.counts(per_token).sum(0)
            return nothing
        self.loads = self.loads + routing.loads(self._survey.experts)
        if not routing.logits:
            return nothing
        if self._is_per_sequence:
            losses = balancing_loss(routing.counts(per_token), routing.probabilities(), per_token)
            loss = (losses * routing.trained).sum()
        else:
            if self._step_counts is None:
                self._step_counts = self._sum_over_ranks(self._later_counts + routing.counts(per_token).sum(0))
            loss = balancing_loss(self._step_counts, routing.probabilities().sum(0), per_token) * self._step_tokens
        self.loss = self.loss + loss.detach()
        return self._survey.balance_weight * loss

    def _sum_over_ranks(self, counts: Tensor) -> Tensor:
        self._meters.note_result(counts)
        total = counts * self._counts_here
        if self._world.size > 1:
            with self._meters.stopwatch("communication"):
                dist.all_reduce(total)
        return total
