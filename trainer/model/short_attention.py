"""BF16 attention on a CPU, for sequences so short that all scores can be held. torch's fused kernel is half as fast.

As in a fused kernel, the scores and their softmax are in fp32, and the other matmuls in BF16.
"""

from typing import Any

import torch
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """q, k and v are (sequences, heads, tokens, width). `mask` says which keys a query sees, and None is causal."""
    _, heads, length, width = q.shape
    if mask is None:
        mask = torch.ones(length, length, dtype=torch.bool).tril()
    if k.shape[1] != heads:
        k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
    q, k = (t.to(v.dtype).contiguous() for t in (q, k))
    scale = width**-0.5 if scale is None else scale
    probabilities: Tensor = _Probabilities.apply(q, k, mask, scale)  # type: ignore[no-untyped-call]
    return probabilities @ v


class _Probabilities(torch.autograd.Function):
    """Autograd would keep the probabilities in fp32 too, and take the scores' gradients in fp32 matmuls."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, mask: Tensor, scale: float) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            scores = q.float() @ k.float().mT
            torch.add(torch.where(mask, 0.0, -torch.inf), scores, alpha=scale, out=scores)
            probabilities = scores.softmax(-1).to(q.dtype)
        ctx.save_for_backward(q, k, probabilities)
        ctx.scale = scale
        return probabilities

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        q, k, probabilities = ctx.saved_tensors
        of_scores = torch._softmax_backward_data(gradient, probabilities, -1, probabilities.dtype)
        return of_scores @ k * ctx.scale, of_scores.mT @ q * ctx.scale, None, None
