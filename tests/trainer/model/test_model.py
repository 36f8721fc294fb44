import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from keepstep.launch.submit import compose
from keepstep.trainer.model import init, loss, norm
from keepstep.trainer.model.decoder import Decoder
from tests.keepstep.checkpoint.states import by_rows

PUBLISHED = {  # the totals on each model's page at the Hugging Face hub, less its stored buffers
    "gpt2-124m": 124_439_808,
    "gpt3-175b": 174_604_259_328,  # the paper rounds it to 174,600 million
    "llama2-7b": 6_738_415_616,
    "llama2-70b": 68_976_648_192,
    "llama3-1b": 1_235_814_400,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3-405b": 405_853_388_800,
}


@pytest.mark.parametrize("preset", PUBLISHED)
def test_a_preset_has_its_published_size(preset):
    shape = compose.compose([f"model={preset}"])[0][0].model
    with torch.device("meta"):
        assert sum(p.numel() for p in Decoder(shape).parameters()) == shape.parameters == PUBLISHED[preset]


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_the_chunked_loss_is_the_plain_one_without_its_logits(monkeypatch):
    monkeypatch.setattr(loss, "loss_rows", lambda *_: 128)
    torch.manual_seed(0)
    inputs = torch.randn(1000, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets = torch.randint(50, (1000,)).masked_fill(torch.rand(1000) < 0.3, loss.IGNORE)
    with Largest() as largest:
        ours = loss.chunked_loss(*inputs, targets) / 7
        gradients = torch.autograd.grad(ours, inputs)
    plain = F.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="sum") / 7
    torch.testing.assert_close((ours, gradients), (plain, torch.autograd.grad(plain, inputs)))
    assert largest.values <= 1000 * 8


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(("dtype", "weights"), [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, None)])
def test_the_norm_is_that_of_torch(dtype, weights):
    torch.manual_seed(0)
    layer, x = norm.RMSNorm(16, 1e-5, dtype=weights), torch.randn(3, 5, 16, dtype=dtype)
    x[0, 0], x[0, 1] = 0, x[0, 1] / 1000
    layer.weight.data.normal_()
    inputs, slope = (x.requires_grad_(), layer.weight), torch.randn_like(x)
    outputs = layer(x), F.rms_norm(x, (16,), layer.weight, 1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(*((out, torch.autograd.grad(out, inputs, slope)) for out in outputs))


def test_initial_weights_depend_on_the_seed_and_not_the_layout(monkeypatch):
    monkeypatch.setattr(init, "_BLOCK", 100)

    def weights(ranks, seed):
        state = {"w": torch.zeros(101, 30)}
        for (shard,) in by_rows(state, ranks):
            init.initialize(shard, seed, 2)
        return state["w"]

    assert torch.equal(weights(1, 0), weights(7, 0)) and not torch.equal(weights(1, 0), weights(1, 1))
    assert weights(1, 0).std() == pytest.approx(0.02, rel=0.05)
