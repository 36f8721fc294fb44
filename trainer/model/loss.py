"""Computes the loss: the output head and `token_losses`, in chunks of tokens, so that full logits are never held.

Autograd takes every gradient of `token_losses`, so a term that is added there is also trained on.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from keepstep.trainer.config import Loss
from keepstep.trainer.config.shape import loss_rows

IGNORE = -100  # a target that is not trained

# Maps logits of shape (tokens, vocabulary) and targets to each token's loss.
TokenLosses = Callable[[Tensor, Tensor], Tensor]
# Maps logits and targets to each token's loss, and the gradient of their sum with respect to the logits.
Criterion = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Statistics = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class TrainedHead(NamedTuple):
    """The tensor that receives the head's gradient, when the logits are computed from another tensor.

    That other tensor is a BF16 working copy, or a frozen head with an adapter's changed rows.
    """

    weight: Tensor
    rows: Tensor | None = None  # the head's rows that `weight` stands for, if not all


def softmax_statistics(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's cross-entropy, and its target's logit."""
    cross_entropy: Tensor = _CrossEntropy.apply(logits, targets[:, None])  # type: ignore[no-untyped-call]
    return cross_entropy, logits.gather(1, targets[:, None]).flatten()


class _CrossEntropy(torch.autograd.Function):
    """Cross-entropy whose backward pass the compiler fuses. Add other terms in `token_losses`.

    On a CPU, autograd's own backward pass makes the loss take 1.2 times as long in compiled BF16, and 1.3 in fp32.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        log_p = logits.log_softmax(-1, dtype=torch.float32)
        ctx.save_for_backward(log_p, targets)
        ctx.dtype = logits.dtype
        return -log_p.gather(1, targets).flatten()

    @staticmethod
    def backward(ctx: Any, losses_grad: Tensor) -> tuple[Tensor, None]:
        (log_p, targets), scale = ctx.saved_tensors, losses_grad[:, None]
        if log_p.is_cuda:  # a deterministic scatter sorts its indices, and the compiler cannot fuse it
            is_target = torch.arange(log_p.shape[1], device=log_p.device) == targets
            return ((log_p.exp() - is_target.float()) * scale).to(ctx.dtype), None
        logits_grad = log_p.exp().mul_(scale).to(ctx.dtype)
        # The scatter comes last, so that the compiler need not hold the rows in fp32.
        return logits_grad.scatter_(1, targets, ((log_p.gather(1, targets).exp() - 1) * scale).to(ctx.dtype)), None


def token_losses(
    logits: Tensor,
    targets: Tensor,
    z_weight: float = 0.0,
    custom: TokenLosses | None = None,
    statistics: Statistics = softmax_statistics,
) -> Tensor:
    """The loss of each token, and 0 where it is not trained. Tensor parallelism brings its own `statistics`."""
    trained, targets = targets != IGNORE, targets.clamp(min=0)
    cross_entropy, target_logit = statistics(logits, targets)
    losses = custom(logits.float(), targets) if custom else cross_entropy
    if z_weight:
        log_z = cross_entropy + target_logit
        losses = losses + z_weight * log_z.square()
    return losses * trained


def objective(settings: Loss) -> partial[Tensor]:
    """The training loss: `token_losses` with the config's z-loss and custom loss."""
    options = dict(settings.custom)
    custom = partial(pkgutil.resolve_name(str(options.pop("_target_"))), **options) if options else None
    return partial(token_losses, z_weight=settings.z_weight, custom=custom)


def check_custom(settings: Loss, vocab: int) -> None:
    """Raises ValueError unless a user's loss gives each token a differentiable loss of its own."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(6, vocab, generator=generator).requires_grad_()
    targets = torch.randint(vocab, (6,), generator=generator)
    custom = objective(settings).keywords["custom"]
    losses = custom(logits, targets)
    if getattr(losses, "shape", None) != targets.shape:
        raise ValueError('it must return one loss for each token, as reduction="none" does')
    if not losses.requires_grad:
        raise ValueError("its result has no gradient")
    if not torch.allclose(losses[:2], custom(logits[:2], targets[:2]), rtol=1e-4, atol=1e-6):
        raise ValueError("a token's loss depends on other tokens, or on chance, so the layout would change the result")


def loss_and_gradient(logits: Tensor, targets: Tensor, losses_of: TokenLosses = token_losses) -> tuple[Tensor, Tensor]:
    """The loss of each token in a chunk, and the gradient of their sum with respect to the logits."""
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        losses = losses_of(logits, targets)
        (logits_grad,) = torch.autograd.grad(losses.sum(), logits)
    return losses.detach(), logits_grad


class HeadLoss:
    """A model's summed loss. With gradients on it is the training objective, and without them plain cross-entropy."""

    def __init__(self, training: TokenLosses = token_losses, evaluation: TokenLosses = token_losses) -> None:
        self.training, self.evaluation = training, evaluation
        self.head_copy: Tensor | None = None  # the head's BF16 copy, if an engine keeps one (see `parallel.working`)
        self._is_compiled = False

    def wrap(self, wrapper: Callable[[TokenLosses], TokenLosses]) -> None:
        self.training, self.evaluation = wrapper(self.training), wrapper(self.evaluation)

    def compile(self) -> None:
        self.wrap(partial(torch.compile, dynamic=False))
        self._is_compiled = True

    def __call__(
        self,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        by_sequence: list[Tensor] | None = None,
        width: int | None = None,
        trained: TrainedHead | None = None,
    ) -> Tensor:
        if self.head_copy is not None and torch.is_autocast_enabled(head.device.type):
            head, trained = self.head_copy, TrainedHead(head)
        criterion = partial(loss_and_gradient, losses_of=self._current())
        return chunked_loss(hidden, head, targets, criterion, width, self._is_compiled, by_sequence, trained)

    def of_logits(self, logits: Tensor, targets: Tensor, by_sequence: list[Tensor] | None = None) -> Tensor:
        """The summed loss from full logits, for a model whose head cannot be run separately."""
        losses = self._current()(logits.flatten(0, 1), targets.flatten()).view_as(targets).sum(1)
        if by_sequence is not None:
            by_sequence.append(losses.detach())
        return losses.sum()

    def _current(self) -> TokenLosses:
        return self.training if torch.is_grad_enabled() else self.evaluation


def chunked_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    criterion: Criterion = loss_and_gradient,
    width: int | None = None,
    static: bool = False,
    by_sequence: list[Tensor] | None = None,
    trained: TrainedHead | None = None,
) -> Tensor:
    """The summed loss of the logits `hidden @ head.T`. Chunks are sized for a vocabulary of `width`.

    With `static`, the chunks' shapes do not depend on the targets, as torch.compile needs. If `by_sequence` is given, a
    tensor with each sequence's summed loss is appended to it.
    """
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        hidden, head = hidden.to(dtype), head.to(dtype)
    rows = loss_rows(width or len(head), device == "cpu")
    sequences, kept = len(targets), None
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    # Masked tokens are dropped, except on a GPU, where counting them would force a sync with the host.
    if device == "cpu" and not static and (targets == IGNORE).any():
        kept = targets != IGNORE
        hidden, targets = hidden[kept], targets[kept]
    losses = None if by_sequence is None else torch.empty(len(targets), device=hidden.device)
    trained = trained or TrainedHead(head)
    args = hidden, *trained, head.detach(), targets, criterion, rows, torch.is_grad_enabled(), losses
    loss: Tensor = _ChunkedLoss.apply(*args)  # type: ignore[no-untyped-call]
    if by_sequence is not None and losses is not None:
        if kept is not None:
            losses = torch.zeros(len(kept)).masked_scatter(kept, losses)
        by_sequence.append(losses.view(sequences, -1).sum(1))
    return loss


def logits_at(hidden: Tensor, head: Tensor | None, places: Tensor) -> Tensor:
    """The logits at one place in each sequence. With no `head`, `hidden` holds logits."""
    picked = hidden[torch.arange(len(places)), places]
    return picked if head is None else F.linear(picked, head)


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor,
        trained_rows: Tensor | None,
        head: Tensor,
        targets: Tensor,
        criterion: Criterion,
        rows: int,
        training: bool,
        losses: Tensor | None,
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        hidden_grad = torch.empty_like(hidden) if training else None
        head_grad = torch.zeros_like(trained, dtype=torch.float32) if training and ctx.needs_input_grad[1] else None
        ctx.save_for_backward(hidden_grad, head_grad)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            loss, logits_grad = criterion(hidden[chunk] @ head.T, targets[chunk])
            total += loss.sum()
            if losses is not None:
                losses[chunk] = loss
            if hidden_grad is not None:
                torch.mm(logits_grad, head, out=hidden_grad[chunk])
            if head_grad is not None:
                columns = logits_grad if trained_rows is None else logits_grad[:, trained_rows]
                _add_matmul(head_grad, columns.T, hidden[chunk])
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * scale, None if head_grad is None else head_grad.mul_(scale), *[None] * 7


def _add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda and torch.version.cuda and torch.cuda.get_device_capability(a.device) >= (8, 0):
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)  # the BF16 product is never written out
    else:
        total += a @ b
