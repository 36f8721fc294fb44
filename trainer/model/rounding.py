"""Rounds matrices as the block-scaled formats do, in plain arithmetic that any device has.

MXFP8 is that of the Open Compute Project, with its scales rounded up (arXiv 2506.08027). NVFP4 is NVIDIA's (arXiv
2509.25149). Blocks lie along the last dimension, the one that a matmul sums over. BF16 holds the results exactly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_EXPONENT_BITS, _MANTISSA_BITS = 0x7F800000, 0x007FFFFF  # masks for an fp32 value
_TINY = torch.finfo(torch.float32).tiny


class Format(NamedTuple):
    mantissa_bits: int
    smallest_normal: float
    largest: float


E4M3 = Format(3, 2**-6, 448)
E2M1 = Format(1, 1, 6)


def to_format(x: Tensor, format: Format, uniform: Tensor | None = None) -> Tensor:
    """Rounds fp32 to the nearest value of `format`, with ties to even.

    Given `uniform`, random numbers in [0, 1), it rounds stochastically instead.
    """
    power_below = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    spacing: Tensor = power_below.clamp(min=format.smallest_normal) / 2**format.mantissa_bits
    steps = (x / spacing).round() if uniform is None else (x / spacing + uniform).floor()
    return (steps * spacing).clamp(-format.largest, format.largest)


def mxfp8(matrix: Tensor) -> Tensor:
    """Rounds to MXFP8: E4M3 values, with a power-of-two scale for each block of 32."""
    blocks = matrix.float().reshape(len(matrix), -1, 32)
    least_scales = (blocks.abs().amax(2, keepdim=True) / E4M3.largest).clamp(min=_TINY)
    scales = ((least_scales.view(torch.int32) + _MANTISSA_BITS) & _EXPONENT_BITS).view(torch.float32)
    return (to_format(blocks / scales, E4M3) * scales).flatten(1).bfloat16()


def nvfp4(matrix: Tensor, block_rows: int = 1, uniform: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Rounds to NVFP4: E2M1 values, with an E4M3 scale for each block of `block_rows` x 16.

    Returns the values times their block scales, and the fp32 scale of the whole matrix.
    """
    shape = len(matrix) // block_rows, block_rows, -1, 16
    blocks = matrix.float().reshape(shape)
    peaks = blocks.abs().amax((1, 3), keepdim=True)
    matrix_scale = (peaks.max() / (E2M1.largest * E4M3.largest)).clamp(min=_TINY)
    scales = to_format(peaks / E2M1.largest / matrix_scale, E4M3)
    scaled = blocks / (scales * matrix_scale).clamp(min=_TINY)
    values = to_format(scaled * (scales > 0), E2M1, None if uniform is None else uniform.reshape(shape))
    return (values * scales).reshape(matrix.shape).bfloat16(), matrix_scale
