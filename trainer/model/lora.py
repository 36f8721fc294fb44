"""LoRA: freezes a model, and adds trainable low-rank updates to its linear layers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keepstep.trainer.config import Config, Precision, dims
from keepstep.trainer.model import frozen_fp8, nf4
from keepstep.trainer.model.keys import LARGEST, draw, mix
from keepstep.trainer.model.loss import TrainedHead

TENSORS = (".lora_A", ".lora_B", "_rows.delta")  # how the names of an adapter's own tensors end


def adapt(model: Any, config: Config) -> None:
    """Adds the adapter to our decoder, before its weights are loaded."""
    shape, adapter = config.model, config.adapter
    if adapter.kind == "none":
        return
    # A pipeline stage may lack the embedding or the head.
    tables = {name: table for name in shape.tables if (table := getattr(model, name))}
    freeze(model, config.precision, but=[tables[name] for name in adapter.whole_tables(shape) if name in tables])
    replace_linears(model.blocks, list(shape.linears), config, Adapted)
    for name in adapter.row_tables(shape):
        if name in tables:
            rows = TokenRows(list(map(int, adapter.tokens)), shape.dim, tables[name].weight.device)
            setattr(model, f"{name}_rows", rows)


def freeze(model: nn.Module, precision: Precision, but: Iterable[nn.Module]) -> None:
    """Freezes all weights but those of some layers. Frozen weights need no master copy: below fp32 they are bf16."""
    trained = {layer.weight for layer in but}
    for weight in set(model.parameters()) - trained:
        weight.requires_grad_(False)
        weight.data = weight.data.to(torch.float32 if precision.kind == "fp32" else torch.bfloat16)


def replace_linears(blocks: Iterable[nn.Module], names: list[str], config: Config, cls: type["Adapted"]) -> None:
    """Replaces each linear layer in `names` with `cls`, if LoRA trains that layer, or it is held in NF4 or FP8."""
    adapter, narrow = config.adapter, dims.narrow_layers(config)
    for block in blocks:
        for path, layer in list(block.named_modules()):
            name = path.rpartition(".")[2]
            is_replaced = adapter.adapts(name) or adapter.kind == "qlora" or name in narrow
            if name in names and type(layer) is nn.Linear and is_replaced:
                block.set_submodule(path, cls(layer, config, name, names.index(name)))


class TokenRows(nn.Module):
    """A trainable change to some rows of a frozen embedding or head."""

    def __init__(self, tokens: list[int], dim: int, device: torch.device) -> None:
        super().__init__()
        self.delta = nn.Parameter(torch.empty(len(tokens), dim, device=device))
        self.tokens = torch.tensor(tokens, device="cpu")
        self._own, self._first_row = slice(None), 0

    def keep_own(self, rows: range) -> None:
        """Under tensor parallelism a rank has only these rows of the head. The tokens are sorted."""
        self._own = slice(*torch.searchsorted(self.tokens, torch.tensor([rows.start, rows.stop])).tolist())
        self._first_row = rows.start

    def in_head(self) -> TrainedHead:
        """The changes to this rank's rows of the head."""
        return TrainedHead(self.delta[self._own], self.tokens[self._own] - self._first_row)

    def forward(self, values: Tensor, ids: Tensor | None = None) -> Tensor:
        """Adds the change to the embeddings of `ids`. If `ids` is None, `values` is the whole table."""
        self.tokens = self.tokens.to(values.device)
        delta = self.delta.to(values.dtype)
        if ids is None:
            return values.index_add(0, self.tokens[self._own] - self._first_row, delta[self._own])
        places = torch.searchsorted(self.tokens, ids).clamp(max=len(delta) - 1)
        return values + F.embedding(places, delta) * (self.tokens[places] == ids)[..., None]


class Adapted(nn.Module):
    """A frozen linear layer, perhaps in NF4 or FP8, and its adapter if it has one."""

    def __init__(self, base: nn.Linear, config: Config, name: str, salt: int) -> None:
        super().__init__()
        adapter, device = config.adapter, base.weight.device
        self.scale, self.dropout, self.salt = adapter.alpha / adapter.rank, adapter.dropout, salt
        self.weight, self.bias, self.in_features = base.weight, base.bias, base.in_features
        self.trains, self.packed = adapter.adapts(name), adapter.kind == "qlora"
        self.fp8_scaling = config.precision.scaling if name in dims.narrow_layers(config) else None
        # Tensor parallelism sets these three. It gives a rank its part of each weight, and perhaps of the input.
        self.own: Callable[[Tensor], Tensor] = _whole
        self.own_inputs, self.adds_bias = slice(None), base.bias is not None
        if self.packed:
            codes = torch.empty(base.out_features, nf4.row_bytes(base.in_features), dtype=torch.uint8, device=device)
            self.weight = nn.Parameter(codes, requires_grad=False)
        if self.fp8_scaling:
            self.weight = nn.Parameter(torch.empty_like(base.weight, dtype=torch.int8), requires_grad=False)
            self.weight_fp8_scale = nn.Parameter(base.weight.new_empty(base.out_features, 1), requires_grad=False)
        if self.trains:
            self.lora_A = nn.Parameter(torch.empty(adapter.rank, base.in_features, device=device))
            self.lora_B = nn.Parameter(torch.empty(base.out_features, adapter.rank, device=device))

    def forward(self, x: Tensor, noise: Tensor | None) -> Tensor:
        out = self._frozen_product(x)
        if not self.trains:
            return out
        scale, keeps = self.scale, self.dropout_mask(x, noise)
        if keeps is not None:
            x, scale = x * keeps[..., self.own_inputs], scale / (1 - self.dropout)
        inner, second = F.linear(x, self.own(self.lora_A)).flatten(0, -2), self.own(self.lora_B)
        # This addition fuses into the next kernel, while `addmm` would first copy `out`.
        if torch.compiler.is_compiling():
            return out + F.linear(inner * scale, second).view(out.shape)
        return torch.addmm(out.flatten(0, -2), inner, second.T, alpha=scale).view(out.shape)

    def dropout_mask(self, x: Tensor, noise: Tensor | None) -> Tensor | None:
        """The mask for the layer's whole input."""
        return None if noise is None else kept(mix(noise, self.salt), self.in_features, self.dropout)

    def _frozen_product(self, x: Tensor) -> Tensor:
        weight, bias = self.own(self.weight), self.own(self.bias) if self.adds_bias else None
        if self.packed:
            out: Tensor = nf4.Product.apply(x, weight)  # type: ignore[no-untyped-call]
        elif self.fp8_scaling:
            scales, by_row = self.own(self.weight_fp8_scale), self.fp8_scaling == "rowwise"
            out = frozen_fp8.Product.apply(x, weight, scales, by_row)  # type: ignore[no-untyped-call]
        else:
            return F.linear(x, weight, bias)
        return out if bias is None else out + bias


def _whole(weight: Tensor) -> Tensor:
    return weight


def kept(keys: Tensor, width: int, dropout: float) -> Tensor:
    """The dropout mask: `width` booleans for each token's key."""
    return draw(keys, width) >= int(dropout * LARGEST)
