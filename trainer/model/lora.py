"""LoRA: freezes a model, and adds trainable low-rank updates to its linear layers."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keepstep.trainer.config import Precision
from keepstep.trainer.config.shape import Adapter, Model
from keepstep.trainer.model import nf4
from keepstep.trainer.model.keys import LARGEST, draw, mix

TENSORS = (".lora_A", ".lora_B", "_rows.delta")  # how the names of an adapter's own tensors end


def adapt(model: Any, shape: Model, adapter: Adapter, precision: Precision) -> None:
    """Adds the adapter to our decoder, before its weights are loaded."""
    if adapter.kind == "none":
        return
    # A pipeline stage may lack the embedding or the head.
    tables = {name: table for name in shape.tables if (table := getattr(model, name))}
    freeze(model, precision, but=[tables[name] for name in adapter.whole_tables(shape) if name in tables])
    replace_linears(model.blocks, list(shape.linears), adapter, Adapted)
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


def replace_linears(blocks: Iterable[nn.Module], names: list[str], adapter: Adapter, cls: type["Adapted"]) -> None:
    """Replaces each linear layer in `names` with `cls`, if LoRA trains that layer or QLoRA quantizes it."""
    for block in blocks:
        for path, layer in list(block.named_modules()):
            name = path.rpartition(".")[2]
            if name in names and type(layer) is nn.Linear and (adapter.adapts(name) or adapter.kind == "qlora"):
                block.set_submodule(path, cls(layer, adapter, name, names.index(name)))


class TokenRows(nn.Module):
    """A trainable change to some rows of a frozen embedding or head."""

    def __init__(self, tokens: list[int], dim: int, device: torch.device) -> None:
        super().__init__()
        self.delta = nn.Parameter(torch.empty(len(tokens), dim, device=device))
        self.tokens = torch.tensor(tokens, device="cpu")

    def forward(self, values: Tensor, ids: Tensor | None = None) -> Tensor:
        """Adds the change to the embeddings of `ids`. If `ids` is None, `values` is the whole table."""
        self.tokens = self.tokens.to(values.device)
        delta = self.delta.to(values.dtype)
        if ids is None:
            return values.index_add(0, self.tokens, delta)
        places = torch.searchsorted(self.tokens, ids).clamp(max=len(delta) - 1)
        return values + F.embedding(places, delta) * (self.tokens[places] == ids)[..., None]


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, adapter: Adapter, name: str, salt: int) -> None:
        super().__init__()
        self.scale, self.dropout, self.salt = adapter.alpha / adapter.rank, adapter.dropout, salt
        self.weight, self.bias, self.packed = base.weight, base.bias, adapter.kind == "qlora"
        device, self.trains = base.weight.device, adapter.adapts(name)
        if self.packed:
            codes = torch.empty(base.out_features, nf4.row_bytes(base.in_features), dtype=torch.uint8, device=device)
            self.weight = nn.Parameter(codes, requires_grad=False)
        if self.trains:
            self.lora_A = nn.Parameter(torch.empty(adapter.rank, base.in_features, device=device))
            self.lora_B = nn.Parameter(torch.empty(base.out_features, adapter.rank, device=device))

    def forward(self, x: Tensor, noise: Tensor | None) -> Tensor:
        if self.packed:
            out: Tensor = nf4.Product.apply(x, self.weight)  # type: ignore[no-untyped-call]
            out = out if self.bias is None else out + self.bias
        else:
            out = F.linear(x, self.weight, self.bias)
        if not self.trains:
            return out
        scale, keeps = self.scale, self.dropout_mask(x, noise)
        if keeps is not None:
            x, scale = x * keeps, scale / (1 - self.dropout)
        inner = F.linear(x, self.lora_A).flatten(0, -2)
        # This addition fuses into the next kernel, while `addmm` would first copy `out`.
        if torch.compiler.is_compiling():
            return out + F.linear(inner * scale, self.lora_B).view(out.shape)
        return torch.addmm(out.flatten(0, -2), inner, self.lora_B.T, alpha=scale).view(out.shape)

    def dropout_mask(self, x: Tensor, noise: Tensor | None) -> Tensor | None:
        return None if noise is None else kept(mix(noise, self.salt), x.shape[-1], self.dropout)


def kept(keys: Tensor, width: int, dropout: float) -> Tensor:
    """The dropout mask: `width` booleans for each token's key."""
    return draw(keys, width) >= int(dropout * LARGEST)
