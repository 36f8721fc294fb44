"""The layers that take another path on a GPU, against the CPU's."""

import pytest
import torch

from keepstep.trainer.external import experts
from keepstep.trainer.model import attention, attention_kernel, block_scaled, loss, nf4
from keepstep.world import use_deterministic_kernels
from tests.gpu.values import assert_close

pytestmark = pytest.mark.gpu


@pytest.fixture
def deterministic():
    use_deterministic_kernels()
    yield
    torch.use_deterministic_algorithms(False)


def with_gradients(function, inputs, device):
    inputs = [tensor.detach().to(device).requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    out = function(*inputs)
    out.backward(torch.randn(out.shape, generator=torch.manual_seed(1)).to(out))
    return [out.detach(), *(tensor.grad for tensor in inputs if tensor.requires_grad)]


def assert_agree(on_gpu, on_cpu, inputs, tolerance):
    """The tolerance is a fraction of each result's norm."""
    pairs = zip(with_gradients(on_gpu, inputs, "cuda"), with_gradients(on_cpu, inputs, "cpu"), strict=True)
    errors = [float((ours.cpu().float() - exact).norm() / exact.float().norm()) for ours, exact in pairs]
    assert_close(errors, [0.0] * len(errors), rtol=0, atol=tolerance)


@pytest.mark.parametrize("width", [64, 8], ids=["flex", "dense mask"])
def test_packed_samples_stay_apart(width):
    positions = torch.tensor([[*range(100), *range(300), *range(112)], [*range(512)]])

    def attend(q, k, v):
        return attention.attend(q, k, v, attention.isolate(positions.to(q.device), width, compiled=False))

    inputs = [torch.randn(2, 512, heads, width).bfloat16() for heads in (4, 2, 2)]
    assert_agree(attend, attend, inputs, 0.02)


@pytest.mark.parametrize("kernel", ["flex", "cudnn"])
def test_the_deterministic_kernels_of_attention_are_right_and_repeat(kernel, deterministic):
    if kernel == "cudnn":
        pytest.importorskip(attention_kernel.CUDNN_MODULE, reason="needs keepstep[cudnn]")

    def attend(q, k, v):
        return attention.attend(q, k, v, attention.causal(kernel if q.is_cuda else "sdpa", 2048, q.device))

    inputs = [torch.randn(2, 2048, heads, 64).bfloat16() for heads in (8, 2, 2)]
    assert_agree(attend, attend, inputs, 0.02)
    first, *later = (with_gradients(attend, inputs, "cuda") for _ in range(5))
    assert_close(later, [first] * 4, rtol=0, atol=0)


def test_the_loss():
    targets = torch.randint(-1, 1000, (4, 64)).apply_(lambda token: loss.IGNORE if token < 100 else token)
    inputs = torch.randn(4, 64, 32), torch.randn(1000, 32), targets
    assert_agree(loss.chunked_loss, loss.chunked_loss, inputs, 1e-4)


@pytest.mark.parametrize("counts", [[3, 0, 18, 0], [0, 0, 0, 0]], ids=["uneven", "no token"])
def test_the_experts_matmul_gives_an_expert_with_no_token_a_zero_gradient(counts, deterministic):
    torch.manual_seed(0)
    inputs = torch.randn(sum(counts), 32).bfloat16(), torch.randn(4, 20, 32), torch.tensor(counts).cumsum(0).int()
    ours, exact = (with_gradients(experts.grouped_linear, inputs, device) for device in ("cuda", "cpu"))
    assert_close(ours, exact, rtol=0.02, atol=0.02)
    assert_close(ours[-1][1], torch.zeros(20, 32), rtol=0, atol=0)


def test_nf4():
    inputs = torch.randn(64, 128), nf4.quantize(torch.randn(256, 128))
    assert_agree(nf4.Product.apply, nf4.Product.apply, inputs, 1e-4)


def matmul_inputs():
    return torch.randn(256, 512).bfloat16(), torch.randn(384, 512).bfloat16(), torch.arange(256)


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4"])
def test_the_emulated_formats(kind):
    assert_agree(getattr(block_scaled, kind), getattr(block_scaled, kind), matmul_inputs(), 0.01)


@pytest.mark.parametrize(("kind", "tolerance"), [("mxfp8", 0.01), ("nvfp4", 0.3)])
def test_the_kernels_of_the_formats_do_what_is_emulated(kind, tolerance):
    """NVFP4's kernels draw other random numbers for their rounding."""
    if torch.cuda.get_device_capability()[0] != 10:
        pytest.skip("needs Blackwell or Rubin")
    from keepstep.trainer.model import block_kernels

    assert_agree(getattr(block_kernels, kind), getattr(block_scaled, kind), matmul_inputs(), tolerance)
