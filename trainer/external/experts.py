"""Runs transformers' standard experts module: tokens are sorted by expert, and each projection is one grouped matmul.

It replaces the module's own `forward`, which knows neither autocast, adapters nor expert parallelism.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keepstep.trainer.config import Adapter

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_ALIGNMENT = 8  # a grouped matmul needs rows in multiples of 16 bytes


def standard_modules(model: nn.Module) -> dict[str, Any]:
    """The modules, by path, that transformers has marked with `use_experts_implementation`."""
    marks = {"has_gate", "has_bias", "is_transposed"}
    return {path: layer for path, layer in model.named_modules() if marks <= vars(layer).keys()}


def has_only_stacks(module: Any) -> bool:
    """Whether each parameter of a standard module is a projection or its bias, with one entry for each expert."""
    return all(
        name.removesuffix("_bias") in _PROJECTIONS and len(weight) == module.num_experts
        for name, weight in module.named_parameters()
    )


class Experts:
    """One layer's experts. A *row* is a token's hidden state on its way to one of its experts."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.projections = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        self.chosen = torch.empty(0)  # each token's experts in the last forward pass
        # Takes rows that are sorted by expert, and where each expert's rows end. Expert parallelism replaces it.
        self.run: Callable[[Tensor, Tensor], Tensor] = self.run_own
        self._activation = module._apply_gate if module.has_gate else module.act_fn
        self._combine = _weighted_sum
        module.forward = torch.compiler.disable(self._forward)

    def compile(self) -> None:
        """Compiles the steps between the matmuls. The number of rows differs from pass to pass."""
        self._activation = torch.compile(self._activation, dynamic=True)
        self._combine = torch.compile(self._combine, dynamic=True)

    def adapt(self, adapter: Adapter) -> None:
        for name in self.projections:
            count, outputs, inputs = self._by_outputs(getattr(self.module, name)).shape
            self.module.add_module(f"{name}_adapter", Factors(count, inputs, outputs, adapter))

    def run_own(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Runs the experts that this rank holds."""
        up, down = self.projections
        ends = ends.int()
        return self._project(down, self._activation(self._project(up, rows, ends)), ends)

    def _forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        self.chosen, device = chosen, hidden.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden.dtype
        experts, order = chosen.flatten().sort(stable=True)
        inverse = order.argsort()
        ends = torch.searchsorted(experts, torch.arange(self.module.num_experts, device=device), right=True)
        rows = self.run(reordered(hidden.to(dtype), order, inverse), ends)
        if getattr(self.module, "has_post_expert_norm", False):
            rows = self.module._apply_post_expert_norm(rows, experts)
        by_token = reordered(rows, inverse, order).unflatten(0, chosen.shape)
        return self._combine(by_token, weights).to(hidden.dtype)

    def _project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        out = grouped_linear(rows, self._by_outputs(_local(getattr(self.module, name))), ends)
        if self.module.has_bias:
            # As a matmul with a one-hot matrix, whose backward pass is deterministic and sums in fp32.
            experts = torch.searchsorted(ends, torch.arange(len(rows), device=rows.device), right=True)
            one_hot = experts[:, None] == torch.arange(len(ends), device=rows.device)
            out = torch.addmm(out, one_hot.to(out.dtype), _local(getattr(self.module, f"{name}_bias")).to(out.dtype))
        if factors := getattr(self.module, f"{name}_adapter", None):
            inner = grouped_linear(rows, _local(factors.lora_A), ends) * factors.scale
            out = out + grouped_linear(inner, _local(factors.lora_B), ends)
        return out

    def _by_outputs(self, stack: Tensor) -> Tensor:
        """A stack in the shape (experts, outputs, inputs)."""
        return stack.mT if self.module.is_transposed else stack


class Factors(nn.Module):
    """LoRA's two matrices for each expert of one projection."""

    def __init__(self, experts: int, inputs: int, outputs: int, adapter: Adapter) -> None:
        super().__init__()
        self.scale = adapter.alpha / adapter.rank
        self.lora_A = nn.Parameter(torch.empty(experts, adapter.rank, inputs, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(experts, outputs, adapter.rank, device="meta"))


def reordered(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """The rows in an `order` whose argsort is `inverse`. If `order` is k times as long, each is first repeated."""
    return _Reorder.apply(rows, order, inverse)  # type: ignore[no-untyped-call,no-any-return]


class _Reorder(torch.autograd.Function):
    """Gathers in both directions. Autograd would scatter the gradient, which is slow when it must be deterministic."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.repeats = len(order) // len(rows) if len(rows) else 1
        return rows.index_select(0, order // ctx.repeats)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradient.index_select(0, ctx.saved_tensors[0])
        return gradient.unflatten(0, (-1, ctx.repeats)).sum(1) if ctx.repeats > 1 else gradient, None, None


def _weighted_sum(by_token: Tensor, weights: Tensor) -> Tensor:
    return (by_token * weights[..., None].to(by_token.dtype)).sum(1)


def grouped_linear(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    _, outputs, inputs = stack.shape
    stack = stack.to(rows.dtype)
    if inputs % _ALIGNMENT == outputs % _ALIGNMENT == 0:
        return F.grouped_mm(rows, stack.mT, offs=ends)
    more_inputs, more_outputs = -inputs % _ALIGNMENT, -outputs % _ALIGNMENT
    padded = F.pad(rows, (0, more_inputs)), F.pad(stack, (0, more_inputs, 0, more_outputs))
    return grouped_linear(*padded, ends)[:, :outputs]


def _local(weight: Any) -> Tensor:
    """This rank's experts, of a stack that expert parallelism has made a DTensor."""
    return weight.to_local() if hasattr(weight, "to_local") else weight  # type: ignore[no-any-return]
