"""A frozen matrix in FP8, under an adapter. It is cast once, when it is loaded.

Its codes are held as int8, which FSDP gathers as they are. Each row has a scale that is a power of two, so the scale
is exact in BF16 and applying it rounds nothing. The scale comes from the whole row, so it is the same in any layout.
"""

from typing import Any

import torch
from torch import Tensor

SCALE = "_fp8_scale"  # the suffix that turns a weight's name into that of its scales

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and a column of scales."""
    codes, scales = _cast(weight, _E4M3, by_row=True)
    return codes.view(torch.int8), scales


class Product(torch.autograd.Function):
    """`x @ weight.T`, with both matmuls in FP8. With `by_row`, each token has a scale of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, by_row: bool) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.by_row = by_row
        x_codes, x_scales = _cast(x.flatten(0, -2), _E4M3, by_row)
        out = _matmul(x_codes, codes.view(_E4M3).T, is_forward=True)
        return (out * x_scales.to(out.dtype) * scales.T).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        # The formats are those of torchao's two recipes. The weight's scales lie along the sum, so they come first.
        grad_codes, grad_scales = _cast(out_grad.flatten(0, -2) * scales.T, _E4M3 if ctx.by_row else _E5M2, ctx.by_row)
        by_columns = codes.T.contiguous().T
        x_grad = _matmul(grad_codes, by_columns.view(_E4M3), is_forward=False)
        return (x_grad * grad_scales.to(x_grad.dtype)).view(*out_grad.shape[:-1], -1), None, None, None


def _cast(matrix: Tensor, dtype: torch.dtype, by_row: bool) -> tuple[Tensor, Tensor]:
    values, most = matrix.float(), torch.finfo(dtype).max
    largest = values.abs().amax(1 if by_row else (0, 1), keepdim=True).clamp(min=1e-30)
    scales = (largest / most).log2().ceil().exp2()
    return (values / scales).clamp(-most, most).to(dtype), scales


def _matmul(a: Tensor, b: Tensor, is_forward: bool) -> Tensor:
    if not a.is_cuda:  # BF16 holds every FP8 value
        return a.bfloat16() @ b.bfloat16()
    one = torch.ones((), device=a.device)
    return torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=is_forward)
