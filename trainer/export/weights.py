"""Reads the weights to export: those of a checkpoint or the mean of several, with any adapter merged into its base."""

from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from keepstep.checkpoint import load
from keepstep.checkpoint.boxes import Box
from keepstep.checkpoint.reader import Reader
from keepstep.checkpoint.shards import WEIGHTS, TensorShard
from keepstep.trainer.config.shape import Adapter, Shapes
from keepstep.trainer.model import nf4, pretrained


@dataclass(frozen=True)
class Weights:
    checkpoints: list[list[Reader]]
    adapter: Adapter
    trained: Shapes  # the tensors that a checkpoint holds; all other weights are frozen
    quantized: Container[str]  # the frozen weights that QLoRA has rounded to NF4
    read_base: Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]  # yields the frozen weights that are named
    dtype: torch.dtype
    transposed: Container[str] = ()  # the experts modules whose stacks have the shape (experts, inputs, outputs)

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        tensors = {name: torch.empty(shape, dtype=self.dtype) for name, shape in shapes.items()}
        self.fill(tensors)
        return tensors

    @torch.no_grad()
    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Fills `tensors` by name. Sums are taken in fp32, one tensor at a time."""
        self._fill_with_mean({name: tensor for name, tensor in tensors.items() if name in self.trained})
        if frozen := tensors.keys() - self.trained.keys():
            for name, base in self.read_base(frozen):
                weight = torch.empty(tensors[name].shape)
                pretrained.copy_into(whole_shard(name, weight), base)
                tensors[name].copy_(self._merged(name, weight))

    def _fill_with_mean(self, tensors: dict[str, Tensor]) -> None:
        if len(self.checkpoints) == 1:
            load.fill([whole_shard(name, tensor) for name, tensor in tensors.items()], self.checkpoints[0])
            return
        for name, tensor in tensors.items():
            total = torch.zeros(tensor.shape)
            for readers in self.checkpoints:
                total += self._read_trained(name, readers)
            tensor.copy_(total.div_(len(self.checkpoints)))

    def _merged(self, name: str, weight: Tensor) -> Tensor:
        """A frozen weight as it was in training, plus the mean of the checkpoints' updates to it."""
        layer, adapter = name.removesuffix(".weight"), self.adapter
        if name in self.quantized:
            weight = nf4.dequantize(nf4.quantize(weight), torch.float32)
        factors = layer if weight.ndim < 3 else f"{name}_adapter"
        if f"{factors}.lora_A" in self.trained:
            by_outputs = weight.mT if name.rpartition(".")[0] in self.transposed else weight
            add_product = by_outputs.addmm_ if weight.ndim < 3 else by_outputs.baddbmm_
            for readers in self.checkpoints:
                a, b = (self._read_trained(f"{factors}.{factor}", readers) for factor in ("lora_A", "lora_B"))
                add_product(b, a, alpha=adapter.alpha / adapter.rank / len(self.checkpoints))
        if (rows := f"{layer}_rows.delta") in self.trained:
            delta = torch.empty(self.trained[rows])
            self._fill_with_mean({rows: delta})
            weight[list(map(int, adapter.tokens))] += delta
        return weight

    def _read_trained(self, name: str, readers: list[Reader]) -> Tensor:
        tensor = torch.empty(self.trained[name])
        load.fill([whole_shard(name, tensor)], readers)
        return tensor


def whole_shard(name: str, weight: Tensor) -> TensorShard:
    return TensorShard(WEIGHTS + name, tuple(weight.shape), Box.whole(weight.shape), weight)
