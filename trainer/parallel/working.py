"""The working copies of the weights under plain DDP: what the matmuls read, in place of the fp32 masters.

A copy is in BF16, and is refreshed once a step. Autocast would cast the master in every micro-batch. The copies of q, k
and v are rows of one matrix, so that one matmul serves all three. In fp32 those rows are the masters themselves.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from keepstep.trainer.config import Model, Precision, Train
from keepstep.trainer.model.decoder import Attention, Decoder
from keepstep.trainer.model.loss import HeadLoss
from keepstep.trainer.parallel.models import LanguageModel

_CPU_PIECE = 2**17  # values


class WorkingWeights:
    """Manages the working copies. The model uses them inside `swapped_in`, and the fp32 masters elsewhere.

    The gradient of a working copy is added to its master's gradient.
    """

    def __init__(
        self,
        model: LanguageModel,
        shape: Model,
        train: Train,
        precision: Precision,
        on_gradient: Callable[[Tensor], None],
    ) -> None:
        """`on_gradient` is called with a master weight each time that its gradient has been accumulated."""
        self.copies: dict[Tensor, Tensor] = {}  # by master
        self._dtype = torch.float32 if precision.kind == "fp32" else torch.bfloat16
        self._on_gradient = on_gradient
        self._places: list[tuple[nn.Module, str, nn.Parameter]] = []
        # Selective recomputation saves every second matmul, so fusing q, k and v would change what it saves.
        if isinstance(model, Decoder) and train.recompute != "selective":
            for block in model.blocks:
                self._join_qkv(block.self_attn)
        # A user's model may write to its weights in a forward pass.
        if self._dtype == torch.bfloat16 and not shape.custom:
            self._copy_matrices(model)
            self._copy_head(model)

    def refresh(self) -> None:
        if self.copies:
            torch._foreach_copy_(list(self.copies.values()), [master.detach() for master in self.copies])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        originals = [getattr(module, name) for module, name, _ in self._places]
        for module, name, working in self._places:
            setattr(module, name, working)
        try:
            yield
        finally:
            for (module, name, _), original in zip(self._places, originals, strict=True):
                setattr(module, name, original)

    def _join_qkv(self, attention: Attention) -> None:
        layers = attention.q_proj, attention.k_proj, attention.v_proj
        if all(type(layer) is nn.Linear and layer.weight.requires_grad for layer in layers):
            self._places.append((attention, "qkv_weight", self._stand_in([layer.weight for layer in layers])))
            if attention.q_proj.bias is not None:
                self._places.append((attention, "qkv_bias", self._stand_in([layer.bias for layer in layers])))

    def _copy_matrices(self, model: LanguageModel) -> None:
        stand_ins = {
            master: self._stand_in([master])
            for master in model.matmul_weights()
            if master.requires_grad and master not in self.copies
        }
        for module in model.modules():
            for name, master in module.named_parameters(recurse=False, remove_duplicate=False):
                if master in stand_ins:
                    self._places.append((module, name, stand_ins[master]))

    def _copy_head(self, model: LanguageModel) -> None:
        """Gives the loss a BF16 copy of the head.

        The copy is not swapped into the model: the embedding may share its master, and the loss computes the head's
        gradient in fp32.
        """
        head = model.head
        if head is not None and head.requires_grad:
            self.copies[head] = cast(HeadLoss, model.loss).head_copy = torch.zeros_like(head, dtype=self._dtype)

    def _stand_in(self, masters: Sequence[Tensor]) -> nn.Parameter:
        """A working parameter that holds the masters' rows, concatenated."""
        rows = [len(master) for master in masters]
        values = torch.zeros(sum(rows), *masters[0].shape[1:], dtype=self._dtype, device=masters[0].device)
        for master, part in zip(masters, values.split(rows), strict=True):
            if self._dtype == master.dtype:
                master.data = part
            else:
                self.copies[master] = part
        working = nn.Parameter(values)
        working.register_post_accumulate_grad_hook(partial(self._add_gradient, masters, rows))
        return working

    def _add_gradient(self, masters: Sequence[Tensor], rows: list[int], working: Tensor) -> None:
        gradient, working.grad = cast(Tensor, working.grad), None
        for master, part in zip(masters, gradient.split(rows), strict=True):
            _add(cast(Tensor, master.grad), part)
            self._on_gradient(master)


def _add(total: Tensor, part: Tensor) -> None:
    """A CPU first copies `part` to fp32. So it adds piece by piece, and each copy stays in its cache."""
    rows = max(1, _CPU_PIECE // part[0].numel()) if part.is_cpu else len(part)
    for piece, addend in zip(total.split(rows), part.split(rows), strict=True):
        piece.add_(addend)
