"""Applies the attention kernel, activation checkpointing and torch.compile to the model's blocks, for every engine."""

import inspect
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from keepstep.trainer.config import Config, Precision
from keepstep.trainer.model import attention_kernel
from keepstep.trainer.model.decoder import Decoder
from keepstep.trainer.model.loss import HeadLoss
from keepstep.trainer.parallel.models import LanguageModel

_HOOKS = "respect_saved_tensors_hooks"
_MATMULS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", "aten::_scaled_mm_v2")
_ATTENTION = ("aten::_scaled_dot_product", "flex_attention", "cudnn::sdpa_fwd")
_REDUCE_SCATTER = "_c10d_functional::reduce_scatter"
# Raise this when a keepstep function in `_TORCHAO_CALLS` changes, or cached graphs keep its old code.
_CALLS_VERSION = 1
_TORCHAO_CALLS = (
    "keepstep.trainer.model.block_kernels.mxfp8",
    "keepstep.trainer.model.block_kernels.nvfp4",
    "keepstep.trainer.parallel.fp8.matmul",
    "torchao.float8.config.CastConfig",
    "torchao.float8.config.Float8GemmConfig",
    "torchao.float8.config.Float8LinearConfig",
    "torchao.float8.float8_training_tensor.LinearMMConfig",
    "torchao.float8.float8_training_tensor.ScaledMMConfig",
)


def tune(model: LanguageModel, config: Config, device: torch.device) -> None:
    """Sets the attention kernel, and applies activation checkpointing and torch.compile to each block.

    It wraps `forward` and not the module, so that the hooks that gather the block's weights stay outside the wrapper.
    """
    train, options = config.train, dict[str, Any]()
    model.compiled = compiled = train.compiles(device.type == "cuda")
    model.attention_kernel = attention_kernel.choose(config, device)
    if train.recompute == "selective":
        options["context_fn"] = _save_selected
        if not compiled and _HOOKS in inspect.signature(checkpoint).parameters:
            # ZeRO-3's hooks only handle weights, and this policy saves none. torch 2.16 needs this to be explicit.
            options[_HOOKS] = False
    elif compiled and config.parallel.tp > 1 and device.type == "cpu":
        # On a CPU, torch 2.13 cannot compile a DTensor block that recomputes attention.
        options["context_fn"] = _save_attention
    if compiled:
        _allow_caching(config.precision)
    # Under tensor parallelism our decoder has another loss, left uncompiled.
    if compiled and isinstance(model.loss, HeadLoss):
        model.loss.compile()
    if compiled and not isinstance(model, Decoder) and train.recompute != "selective":  # its policy must see each op
        for layer in model.experts:
            layer.compile()
    # External models may draw random numbers, cause graph breaks, and run each packed sample as a separate sequence,
    # which makes shapes dynamic.
    options["preserve_rng_state"] = not isinstance(model, Decoder)
    fullgraph, dynamic = isinstance(model, Decoder), not isinstance(model, Decoder) and model.unpacks
    for block in model.blocks:
        if train.recompute != "none":
            block.forward = _recomputed(block.forward, options)
        if compiled:
            block.forward = torch.compile(block.forward, fullgraph=fullgraph, dynamic=dynamic)


def hide_from_policy(module: nn.Module) -> None:
    """Makes selective recomputation always recompute a part of a block. Call it once FSDP has sharded that part.

    The policy needs the same operators in both passes, and FSDP's hooks run other ones.
    """
    hiding = ExitStack()

    def hide(*_: object) -> None:
        hiding.enter_context(_disable_current_modes())

    module.register_forward_pre_hook(hide, prepend=True)
    module.register_forward_hook(lambda *_: hiding.close(), always_call=True)


def _allow_caching(precision: Precision) -> None:
    """Lets AOTAutograd cache our graphs, so that a restart need not trace them again.

    It caches no graph that calls an opaque function, unless it is given a cache key for that function. Ours are the
    recomputation policies and torchao's matmuls.
    """
    from torch._functorch import config as functorch

    # These are NF4's and the emulated formats' autograd functions. They are traced, so their code is part of the key.
    functorch.autograd_cache_allow_custom_autograd_functions = True
    for policy in (_save_selected, _save_attention):
        policy.cache_hash = repr((policy.__name__, _MATMULS, _ATTENTION, _REDUCE_SCATTER))  # type: ignore[attr-defined]
    if precision.is_narrow:
        import torchao
        from torch._inductor import config as inductor

        key = f"{_CALLS_VERSION}, torchao {torchao.__version__}"
        inductor.unsafe_marked_cacheable_functions = dict.fromkeys(_TORCHAO_CALLS, key)


def _recomputed(forward: Callable[..., Tensor], options: dict[str, Any]) -> Callable[..., Tensor]:
    def recomputed(*args: Any, **kwargs: Any) -> Tensor:
        out: Tensor = checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)
        return out

    return recomputed


def _save_selected() -> Any:
    """The selective policy: saves attention, tensor parallelism's reduce-scatters, and every second matmul."""
    matmuls = {False: itertools.count(), True: itertools.count()}

    def kept(name: str, recomputing: bool) -> bool:
        return name.startswith((*_ATTENTION, _REDUCE_SCATTER)) or (
            name in _MATMULS and next(matmuls[recomputing]) % 2 == 0
        )

    return _saving(kept)


def _save_attention() -> Any:
    return _saving(lambda name, _: name.startswith(_ATTENTION))


def _saving(kept: Callable[[str, bool], bool]) -> Any:
    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keep = kept(op.name(), context.is_recompute)
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
