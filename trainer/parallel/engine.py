"""The interface between an engine and its users: the training loop and the checkpoints."""

from typing import Protocol

from torch import Tensor

from keepstep.checkpoint.shards import TensorShard
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.parallel.meters import Meters
from keepstep.trainer.parallel.models import LanguageModel
from keepstep.trainer.parallel.routers import Routers


class Engine(Protocol):
    """A model and its optimizer, spread over the ranks. All methods but `state`, `weights` and `frozen` are collective.

    Losses and norms stay on the device: no method waits for a GPU.
    """

    meters: Meters
    routers: Routers
    model: LanguageModel  # in a pipeline, this rank's last stage

    def backward(self, batch: Batch) -> Tensor:
        """Computes the gradient of the mean loss over `batch.tokens`. Returns this rank's summed loss."""

    def update(self, lr: float) -> Tensor:
        """Clips the gradient and steps the optimizer: the only write to the state. Returns the unclipped norm."""

    def discard(self) -> Tensor:
        """Drops the gradient, in place of an update. Returns its norm."""

    def evaluate(self, batch: Batch) -> Tensor:
        """This rank's summed loss, with no gradient."""

    def state(self) -> list[TensorShard]:
        """This rank's share of the weights and the optimizer. Over the ranks, each value appears once."""

    def weights(self, of_experts: bool = False) -> list[Tensor]:
        """This rank's local tensors of the trained weights: those that expert parallelism divides, or the others.

        Unlike `state`, it includes parts that a replica saves.
        """

    def frozen(self) -> list[TensorShard]:
        """This rank's shards of the frozen weights. They must be filled before the first step."""

    def restored(self, updates: int) -> None:
        """Called after `state` was filled, with the number of optimizer steps that it has seen."""
