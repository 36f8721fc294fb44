"""Chooses the kernel for causal attention. In deterministic mode torch's own choice, FlashAttention-2, is slow.

The choice depends only on the config and the GPU model, so every attempt of a run uses the same kernel.
On a CPU, attention by BF16 matrix products would be faster, but it is not used, since it rounds the scores.
"""

import importlib
from typing import Literal

import torch

from keepstep.errors import UserError
from keepstep.trainer.config import Config, dims

Kernel = Literal["sdpa", "flex", "cudnn"]

NAMES: dict[Kernel, str] = {
    "sdpa": "torch's scaled_dot_product_attention",
    "flex": "FlexAttention",
    "cudnn": "cuDNN's deterministic kernel",
}
CUDNN_MODULE = "cudnn.sdpa.fwd.torch_op"  # registers torch.ops.cudnn.sdpa_fwd

_SHORTEST = 512  # tokens. Below that, attention is too small a share of the step for its kernel to matter.
_MOST_WORKSPACE = 2**32  # bytes. cuDNN's deterministic backward pass holds a BF16 value for each score.


def choose(config: Config, device: torch.device) -> Kernel:
    """The attention kernel for sequences that are not packed."""
    heads, width = _heads_and_width(config)
    is_worth_it = config.is_deterministic and config.precision.kind != "fp32" and config.data.seq_len >= _SHORTEST
    if device.type != "cuda" or not is_worth_it or width < 16 or config.train.attention == "sdpa":
        return "sdpa"
    if config.train.attention == "cudnn" and _suits_cudnn(config, device, heads, width):
        _import_cudnn()
        return "cudnn"
    return "flex" if config.train.compiles(on_gpus=True) else "sdpa"


def _heads_and_width(config: Config) -> tuple[int, int]:
    """The number of attention heads, and their size. Both are 0 for an external model that keeps its own attention."""
    if survey := config.resolved.survey:
        return survey.heads, survey.head_size
    return config.model.n_heads, config.model.head_dim


def _suits_cudnn(config: Config, device: torch.device, heads: int, width: int) -> bool:
    own_heads = -(-heads // (config.parallel.tp * config.parallel.cp))
    workspace = 2 * dims.micro_batch(config) * own_heads * config.data.seq_len**2
    is_hopper_or_blackwell = not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return is_hopper_or_blackwell and width in (64, 128) and workspace <= _MOST_WORKSPACE


def _import_cudnn() -> None:
    try:
        importlib.import_module(CUDNN_MODULE)
    except ImportError as error:
        remedy = "Install keepstep[cudnn], or resume with train.attention=flex, which rounds differently"
        raise UserError(f"train.attention=cudnn, but {error}. {remedy}") from None
