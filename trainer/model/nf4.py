"""QLoRA's 4-bit NormalFloat (Dettmers et al., 2023): a code for each weight, and an fp32 scale for each 64.

A row packs into a row of bytes, its codes before its scales. So ranks quantize their own rows, with the same result
in any layout, and FSDP shards the bytes like any matrix. If tensor parallelism divides the rows, each part is packed
by itself, with the same values.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

BLOCK = 64
_BLOCK_BYTES = BLOCK // 2 + 4


def _levels() -> Tensor:
    """Quantiles of the normal distribution: seven below zero and eight above, scaled to end at -1 and 1."""
    tail = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(tail, 0.5, n, dtype=torch.float64)) for n in (8, 9))
    return torch.cat([-below[:-1], above.flip(0)]).div(above[0]).float()


LEVELS: list[float] = _levels().tolist()


@cache
def _levels_on(device: torch.device) -> Tensor:
    """Cached, since a copy to a GPU makes the host wait."""
    return torch.tensor(LEVELS, device=device)


def row_bytes(width: int) -> int:
    return width // BLOCK * _BLOCK_BYTES


def row_width(size: int) -> int:
    """The inverse of `row_bytes`."""
    return size // _BLOCK_BYTES * BLOCK


def quantize(weight: Tensor) -> Tensor:
    blocks, levels = weight.float().unflatten(1, (-1, BLOCK)), torch.tensor(LEVELS, device=weight.device)
    scales = blocks.abs().amax(2, keepdim=True)
    ratios = (blocks / scales.clamp(min=1e-30)).contiguous()
    codes = torch.bucketize(ratios, (levels[1:] + levels[:-1]) / 2).flatten(1).byte()
    return torch.cat([codes[:, ::2] << 4 | codes[:, 1::2], scales.flatten(1).contiguous().view(torch.uint8)], 1)


def dequantize(packed: Tensor, dtype: torch.dtype) -> Tensor:
    blocks = packed.shape[1] // _BLOCK_BYTES
    pairs, scales = packed.split([blocks * BLOCK // 2, blocks * 4], 1)
    if torch.compiler.is_compiling():
        shifts = torch.arange(4, -1, -4, device=packed.device)
        codes = pairs[..., None].int() >> shifts & 15  # this fuses into one kernel; `stack` would need a second
        levels = torch.tensor(LEVELS, device=packed.device)
    else:
        codes, levels = torch.stack([pairs >> 4, pairs & 15], 2).int(), _levels_on(packed.device)
    values = levels.index_select(0, codes.flatten()).view(-1, blocks, BLOCK)
    return torch.mul(values, scales.contiguous().view(torch.float32)[..., None]).flatten(1).to(dtype)


class Product(torch.autograd.Function):
    """`x @ weight.T` for a quantized weight. Only the packed weight is saved for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor) -> Tensor:
        ctx.save_for_backward(packed)
        return x @ dequantize(packed, x.dtype).T

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None]:
        (packed,) = ctx.saved_tensors
        if torch.compiler.is_compiling():
            # Make this dequantization appear to depend on the gradient, or the compiler would save each dequantized
            # matrix from the forward pass. The result is unchanged: a NaN gradient gives NaN with any matrix.
            packed = packed.masked_fill(out_grad.flatten()[0].isnan(), 0)
        return out_grad @ dequantize(packed, out_grad.dtype), None
