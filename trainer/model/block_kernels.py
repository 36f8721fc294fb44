"""torchao's matmuls in MXFP8 and NVFP4. Importing them starts the GPU's driver, so the fork server must not.

Each is wrapped in a plain function here, because AOTAutograd's cache can identify such a function by name, and cannot
identify torchao's autograd functions.
"""

from typing import cast

import torch
from torch import Tensor
from torch._inductor.lowering import lowerings
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.moe_training.nvfp4_training.nvfp4_linear import nvfp4_mm_triton
from torchao.prototype.mx_formats import config
from torchao.quantization.quantize_.common import KernelPreference

from keepstep.trainer.model.block_scaled import SIGNS

# torch 2.13's lowering of this matmul refuses NVFP4's scales. With it removed, the compiler calls the ATen kernel.
lowerings.pop(torch.ops.aten._scaled_mm_v2.default, None)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def mxfp8(rows: Tensor, weight: Tensor, _: Tensor) -> Tensor:
    formats = (torch.float8_e4m3fn,) * 3  # the formats of the input, the weight and the gradient
    # torchao's wheel has its CUDA cast for only one version of Python.
    casts = config.MXFP8Dim0CastKernelChoice.TRITON, config.MXFP8Dim1CastKernelChoice.TRITON
    options = *formats, 32, KernelPreference.AUTO, *casts, config.ScaleCalculationMode.RCEIL, False
    return cast(Tensor, mx_mm.apply(rows, weight, *options))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def nvfp4(rows: Tensor, weight: Tensor, row_keys: Tensor) -> Tensor:
    """An NVFP4 matmul. Its stochastic rounding uses a key, and also torch's generator, which is seeded each step."""
    return cast(Tensor, nvfp4_mm_triton.apply(rows, weight, None, row_keys[:1], SIGNS))
