"""RMSNorm. On a GPU it is torch's fused kernel. On a CPU, torch's takes twice the time and memory of this one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cuda or torch.compiler.is_compiling() or type(x) is not Tensor:  # a DTensor needs torch's rules
        return F.rms_norm(x, weight.shape, weight, eps)
    out: Tensor = _Normalize.apply(x.float(), weight, eps)  # type: ignore[no-untyped-call]
    return out.type_as(x)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return torch.mul(unit, weight)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        """The output does not depend on the norm of x, so the component along x is removed from the gradient."""
        unit, scale, weight = ctx.saved_tensors
        products = out_grad * unit
        with torch.autocast("cpu", enabled=False):
            along = (products @ weight.float())[..., None] / unit.shape[-1]
        x_grad = (out_grad * weight).addcmul_(unit, along, value=-1).mul_(scale)
        return x_grad, products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None
