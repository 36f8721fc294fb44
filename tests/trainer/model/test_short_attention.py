"""The accuracy of BF16 attention on a CPU's short sequences."""

import pytest
import torch
import torch.nn.functional as F

from keepstep.trainer.model import attention


def errors(attend, mask, spread):
    """The error of the output and of each gradient, as a share of its norm. Large scores would show BF16's rounding."""
    torch.manual_seed(0)
    q, k, v, gradient = (torch.randn(2, heads, 96, 32).bfloat16() for heads in (4, 2, 2, 4))
    results = []
    for function, dtype in ((attend, torch.bfloat16), (fused, torch.float64)):
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (spread * q, spread * k, v.clone())]
        out = function(*inputs, mask, 0.2)
        results.append([out.detach(), *torch.autograd.grad(out, inputs, gradient.to(dtype))])
    return torch.stack([(rounded - exact).norm() / exact.norm() for rounded, exact in zip(*results, strict=True)])


def fused(q, k, v, mask, scale):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)


@pytest.mark.parametrize("spread", [1, 4])
@pytest.mark.parametrize("packing", ["none", "lengths", "dense mask"])
def test_it_is_about_as_accurate_as_the_fused_kernel(packing, spread):
    positions = torch.stack([torch.arange(96) % 40, torch.arange(96)])
    mask = None if packing == "none" else attention.isolate(positions, 32, compiled=True)
    isolation = attention.isolate(positions, 32, compiled=False) if packing == "lengths" else mask

    @torch.autocast("cpu", torch.bfloat16)
    def short(q, k, v, _, scale):
        return attention.attend(*(t.transpose(1, 2) for t in (q, k, v)), isolation, scale).transpose(1, 2)

    ours, theirs = (errors(attend, mask, spread) for attend in (short, fused))
    assert (ours < 2 * theirs).all() and ours.max() < 0.01
