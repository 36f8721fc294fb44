"""Runs a transformers model's RMSNorm layers as ours. Uncompiled, theirs take six operators, and save two copies."""

import inspect
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keepstep.trainer.model.norm import rms_norm


def install(module: nn.Module) -> None:
    for layer in module.modules():
        if is_plain_rms_norm(layer):
            layer.forward = MethodType(_normalize, layer)  # with a partial, each block would be compiled anew


def is_plain_rms_norm(layer: Any) -> bool:
    """Tries the layer, since the name is also used for norms with a gate, with groups, or with a shifted weight."""
    if not hasattr(layer, "variance_epsilon") or len(inspect.signature(layer.forward).parameters) != 1:
        return False
    if [(name, weight.ndim) for name, weight in layer.named_parameters()] != [("weight", 1)]:
        return False
    generator, width = torch.Generator().manual_seed(0), len(layer.weight)
    weight, *rows = torch.randn(3, width, generator=generator, device="cpu")
    x = torch.stack([rows[0] + 1, rows[1] * layer.variance_epsilon**0.5])[None]  # the second row shows the epsilon
    theirs = torch.func.functional_call(layer, {"weight": weight}, x)
    return torch.allclose(theirs, F.rms_norm(x, [width], weight, layer.variance_epsilon), atol=1e-5)


def _normalize(layer: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, layer.weight, layer.variance_epsilon)
