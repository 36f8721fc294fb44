"""Causal attention, within each sample of a packed sequence."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from keepstep.trainer.config.shape import holds_all_scores
from keepstep.trainer.model import short_attention
from keepstep.trainer.model.attention_kernel import Kernel

_BLOCK = 128  # tokens in a block of FlexAttention's mask


@dataclass(frozen=True)
class Lengths:
    of_samples: list[int]


@lru_cache(maxsize=4)
def causal(kernel: Kernel, length: int, device: torch.device) -> Any:
    """The `isolation` argument that makes `attend` use `kernel`, for sequences that are not packed."""
    if kernel == "sdpa" or length < _BLOCK:  # a sequence this short is a generation prompt
        return None
    if kernel == "cudnn":
        return kernel
    mask = block_mask(torch.arange(length, device=device)[None])
    mask.mask_mod = _is_not_later  # this ignores the batch index, so the mask serves every sequence
    return mask


def _is_not_later(row: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return k <= q


def isolate(positions: Tensor, head_dim: int, compiled: bool) -> Any:
    """The document mask that keeps packed samples apart in `attend`, in the fastest form that the device supports."""
    if positions.is_cuda and head_dim >= 16:
        return block_mask(positions)
    if compiled or positions.is_cuda:  # a dense mask, whose shape is static
        starts, index = _sample_starts(positions), torch.arange(positions.shape[1], device=positions.device)
        return ((index >= starts[..., None]) & (index <= index[:, None]))[:, None]
    firsts = (positions.flatten() == 0).nonzero().flatten()
    return Lengths(firsts.diff(append=torch.tensor([positions.numel()])).tolist())


def block_mask(positions: Tensor) -> Any:
    """Builds FlexAttention's mask from each block's first and last token.

    `create_block_mask` would compare every pair of tokens.
    """
    from torch.nn.attention.flex_attention import BlockMask

    starts, length = _sample_starts(positions), positions.shape[1]
    firsts = torch.arange(0, length, _BLOCK, device=positions.device)
    lasts = (firsts + _BLOCK - 1).clamp(max=length - 1)
    # Both are indexed by sequence, query block and key block. Checking a block's ends is enough, because a later
    # token's sample never starts earlier.
    has_any = (firsts <= firsts[:, None]) & (lasts >= starts[:, firsts, None])
    has_all = (firsts < firsts[:, None]) & (firsts >= starts[:, lasts, None]) & (firsts[:, None] + _BLOCK <= length)
    return BlockMask.from_kv_blocks(
        *_counts_and_indices(has_any & ~has_all),
        *_counts_and_indices(has_all),
        BLOCK_SIZE=_BLOCK,
        mask_mod=lambda row, _, q, k: (k <= q) & (k >= starts[row, q]),
        seq_lengths=(length, length),
    )


def _counts_and_indices(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each query block: the number of key blocks selected, and all key block indices, the selected ones first."""
    for_all_heads = blocks[:, None].int()
    return for_all_heads.sum(-1).int(), for_all_heads.argsort(dim=-1, descending=True, stable=True).int()


def attend(q: Tensor, k: Tensor, v: Tensor, isolation: Any, scale: float | None = None) -> Tensor:
    """Causal attention. q, k and v are (sequences, tokens, heads, width).

    The type of `isolation`, from `isolate` or `causal`, picks the kernel: None or a dense mask for torch's, `Lengths`
    for torch's on each sample, "cudnn" for cuDNN's, and a `BlockMask` for FlexAttention.
    """
    if isinstance(isolation, Lengths):
        samples = zip(*(t.flatten(0, 1)[None].split(isolation.of_samples, 1) for t in (q, k, v)), strict=True)
        return torch.cat([attend(a, b, c, None, scale) for a, b, c in samples], 1).view(q.shape)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    if isolation is None or isinstance(isolation, Tensor):
        is_short = v.dtype != torch.float32 and holds_all_scores(q.shape[2], q.is_cpu)
        mixed = (short_attention.attend if is_short else _sdpa)(q, k, v, isolation, scale)
    elif isinstance(isolation, str):
        mixed = _cudnn(q.to(v.dtype), k.to(v.dtype), v, scale)
    else:
        mixed = _flex(q.to(v.dtype), k.to(v.dtype), v, isolation, scale)
    return mixed.transpose(1, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    if grouped and q.is_cuda and (v.dtype == torch.float32 or mask is not None):
        # The only fused kernel for fp32 or a mask does not support grouped-query attention, so the KV heads are
        # repeated. The unfused fallback would materialize all the scores.
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        grouped = False
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """The operator of NVIDIA's cuDNN frontend. Unlike torch's, its backward pass obeys deterministic mode."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    mixed, _ = torch.ops.cudnn.sdpa_fwd(q, k, v, scale, is_causal=True, return_lse=True)
    return cast(Tensor, mixed)


def _flex(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    flex: Any = _compiled(flex_attention) if q.is_cuda and not torch.compiler.is_compiling() else flex_attention
    return cast(Tensor, flex(q, k, v, block_mask=mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1]))


def _sample_starts(positions: Tensor) -> Tensor:
    return torch.arange(positions.shape[1], device=positions.device) - positions


_compiled = cache(torch.compile)  # uncompiled, FlexAttention would materialize all its scores
