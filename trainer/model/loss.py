"""The output head and the cross-entropy, a few rows at a time, so that full logits are never held."""

from typing import Any

import torch
from torch import Tensor

IGNORE = -100  # a target that is not trained

# Logits held at once. A GPU needs large products to be busy; a CPU gains from staying near its cache.
CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**22}
_MIN_ROWS = 128


def chunked_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy of `hidden @ head.T`."""
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        hidden, head = hidden.to(dtype), head.to(dtype)
    loss: Tensor = _ChunkedLoss.apply(hidden, head, targets, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return loss


def _loss_and_slope(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss of some rows, and its gradient with respect to their logits."""
    trained, picked = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    loss = -(log_p.gather(1, picked) * trained).sum()
    slope = log_p.exp_().scatter_add_(1, picked, torch.full_like(picked, -1, dtype=torch.float32))
    return loss, slope.mul_(trained).to(logits.dtype)


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, training: bool) -> Tensor:
        rows = max(_MIN_ROWS, CHUNK_LOGITS[hidden.device.type] // len(head))
        total = torch.zeros((), device=hidden.device)
        if training:
            hidden_grad, head_grad = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
            ctx.save_for_backward(hidden_grad, head_grad)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            loss, slope = _loss_and_slope(hidden[chunk] @ head.T, targets[chunk])
            total += loss
            if training:
                hidden_grad[chunk] = slope @ head
                if head.dtype == torch.float32:
                    head_grad.addmm_(slope.T, hidden[chunk])
                else:
                    head_grad += slope.T @ hidden[chunk]
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * scale, head_grad.mul_(scale), None, None
