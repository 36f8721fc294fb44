"""The narrower formats against fp32."""

import functools
from types import SimpleNamespace

import pytest
import torch

from keepstep.errors import UserError
from keepstep.trainer.model.block_scaled import BlockScaledLinear
from tests.ranks import configure, fresh, on_ranks, train

WIDE = "model.dim=64 model.ffn_dim=128 model.n_layers=2 train.global_batch=8"
long_run = functools.cache(functools.partial(train, steps=200, uneven=False))
short_run = functools.cache(functools.partial(train, steps=3))


@pytest.mark.parametrize(
    ("precision", "bound"), [("bf16", 0.01), ("fp8", 0.03), ("fp8 precision.scaling=rowwise", 0.03)]
)
@pytest.mark.slow
def test_low_precision_tracks_fp32_over_200_steps(precision, bound):
    (curve, held_out, state), exact = long_run(f"{WIDE} precision={precision}"), long_run(WIDE)
    gaps = (curve - exact[0])[:, 0].view(-1, 10).mean(1).abs()
    print(f"worst of ten steps {gaps.max():.4f}, held out {held_out - exact[1]:.4f}")
    assert 0 < gaps.max() < bound and abs(held_out - exact[1]) < 2 * bound
    assert curve[-10:, 0].mean() < 2.6 and {tensor.dtype for tensor in state.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(2, "parallel=zero3 train.recompute=full", marks=pytest.mark.slow),
        (2, "parallel.tp=2 precision.scaling=rowwise"),
        (4, "parallel=fsdp parallel.pp=2 train.recompute=selective train.micro_batch=2"),
    ],
)
def test_fp8_works_in_each_layout(ranks, layout):
    ours, exact = (train(f"{WIDE} {how}", n, steps=3) for how, n in ((f"precision=fp8 {layout}", ranks), ("", 1)))
    torch.testing.assert_close(ours[0][:, 0], exact[0][:, 0], rtol=0, atol=0.02)
    torch.testing.assert_close(ours[0][:, 1], exact[0][:, 1], rtol=0.1, atol=0)


def _kinds(world, config):
    linears = {n: m for n, m in fresh(world, config).model.named_modules() if isinstance(m, torch.nn.Linear)}
    return {n.split(".")[-1]: (type(m).__name__, type(m.weight._local_tensor).__name__) for n, m in linears.items()}


def test_fp8_gathers_in_fp8_and_leaves_the_head_and_narrow_layers_alone():
    kinds = on_ranks(2, _kinds, configure(f"{WIDE} precision=fp8 parallel=fsdp", 2))[0]
    assert {kinds.pop(name) for name in ("lm_head", "k_proj", "v_proj")} == {("Linear", "Tensor")}
    assert set(kinds.values()) == {("Float8Linear", "WeightWithDynamicFloat8CastTensor")}


def _on_an_old_gpu(_, config):
    from keepstep.trainer.parallel import fp8

    torch.cuda.get_device_properties = lambda _: SimpleNamespace(name="A100", major=8, minor=0)
    with pytest.raises(UserError) as refusal:
        fp8.convert(None, config, torch.device("cuda"))
    return str(refusal.value)


def test_a_gpu_without_fp8_is_refused():
    assert "A100 has no FP8" in on_ranks(1, _on_an_old_gpu, configure(f"{WIDE} precision=fp8"))[0]


@pytest.mark.slow
def test_both_engines_move_bf16_weights_alike_at_a_tiny_rate():
    def weights(overrides, ranks, steps):
        state = train(f"{WIDE} {overrides}", ranks, steps, rate=1e-6)[2]
        return torch.cat([state[name].flatten() for name in sorted(state) if name.startswith("model/")])

    start = weights("", 1, 0)
    fsdp, zero3 = (weights(f"precision=bf16 parallel={kind}", 2, 20) - start for kind in ("fsdp", "zero3"))
    assert fsdp.abs().median() > 1e-6 and (fsdp - zero3).norm() < 0.02 * fsdp.norm()


@pytest.mark.parametrize(("kind", "bound"), [("mxfp8", 0.02), ("nvfp4", 0.05)])
@pytest.mark.parametrize("layout", ["parallel=fsdp train.recompute=selective", "parallel=zero3", "parallel.pp=2"])
def test_the_block_scaled_formats_work_in_each_layout(kind, bound, layout):
    ours, exact = train(f"{WIDE} precision={kind} {layout}", 2, steps=3)[0], short_run(WIDE)[0]
    torch.testing.assert_close(ours[:, 0], exact[:, 0], rtol=0, atol=bound)
    torch.testing.assert_close(ours[:, 1], exact[:, 1], rtol=0.1, atol=0)


def _block_scaled_layers(world, config):
    return [name for name, layer in fresh(world, config).model.named_modules() if isinstance(layer, BlockScaledLinear)]


@pytest.mark.parametrize(
    ("overrides", "blocks"),
    [
        ("precision=mxfp8", "0123"),
        ("precision=nvfp4", "012"),
        ("precision=nvfp4 precision.first_bf16_blocks=2 precision.last_bf16_blocks=0", "23"),
    ],
)
def test_which_layers_are_block_scaled(overrides, blocks):
    (names,) = on_ranks(1, _block_scaled_layers, configure(f"{WIDE} model.n_layers=4 {overrides}"))
    assert [name.split(".")[1] for name in names] == [block for block in blocks for _ in range(7)]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("precision=mxfp8 parallel.tp=2", "takes no tensor parallelism"),
        ("precision=mxfp8 model.dim=48 model.ffn_dim=48 model.n_heads=2 model.n_kv_heads=1", "multiples of 32"),
        ("precision=nvfp4 model.n_layers=1", "all 1 blocks would stay in BF16"),
    ],
)
def test_a_block_scaled_format_that_cannot_be_obeyed_is_refused(overrides, said):
    with pytest.raises(UserError, match=said):
        configure(f"{WIDE} {overrides}", 2)
