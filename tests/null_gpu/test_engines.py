"""Each layout and precision on the stand-in, as one rank of a larger world."""

import pytest

from keepstep.trainer.config import dims
from tests.null_gpu.engine import configure, expected_syncs, steps, with_settings

pytestmark = pytest.mark.null_gpu

SHAPE = "model.dim=256 model.ffn_dim=512 model.n_heads=4 model.n_kv_heads=2 train.global_batch=64 precision=bf16"
EAGER = f"{SHAPE} train.compile=false"
GPT = "model.family=gpt2 model.n_kv_heads=4 model.tie_embeddings=true"
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("layout", "ranks", "rank", "communicators"),
    [
        ("precision=fp32", 1, 0, 0),
        ("parallel=ddp", 8, 0, 1),
        ("parallel=fsdp train.recompute=selective", 16, 9, 1),
        ("parallel=hsdp train.recompute=full", 16, 0, 3),
        ("parallel.tp=2", 2, 0, 1),
        (f"parallel=fsdp parallel.tp=2 {GPT}", 16, 0, 3),
        # A pipeline also has one for each neighbour, so that its sends and receives overlap.
        ("parallel=fsdp parallel.pp=2", 8, 0, 4),
        (f"parallel=fsdp parallel.tp=2 parallel.pp=2 parallel.schedule=interleaved {GPT}", 8, 7, 5),
        ("parallel=fsdp precision=fp8", 8, 0, 1),
        ("precision=fp8 precision.scaling=rowwise", 8, 0, 1),
        ("parallel=fsdp precision=mxfp8", 8, 0, 1),
        ("parallel=fsdp precision=nvfp4", 8, 0, 1),
        ("parallel=fsdp parallel.cp=2 optim=muon loss.z_weight=1e-4", 16, 3, 2),
        ("adapter=qlora", 1, 0, 0),
        ("adapter=lora adapter.dropout=0.1 parallel=fsdp parallel.tp=2 precision=fp8", 8, 0, 3),
        ("adapter=lora adapter.dropout=0.1 parallel=fsdp", 8, 0, 1),
    ],
)
def test_a_step_syncs_once_and_fuses_attention(layout, ranks, rank, communicators):
    found = steps(configure(f"{EAGER} {layout}", ranks), rank)
    assert (found.host_syncs, found.fuses_attention, found.communicators) == (1, True, communicators)


@pytest.mark.parametrize(("layout", "syncs"), [("", 7), ("precision=fp8", 7), ("parallel.offload_optimizer=true", 16)])
def test_zero3_has_only_the_syncs_of_deepspeed(layout, syncs):
    found = steps(configure(f"{EAGER} parallel=zero3 {layout}", 8))
    assert found.host_syncs == syncs and found.fuses_attention


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "precision=fp8", "parallel=fsdp parallel.tp=2 train.recompute=selective"])
def test_the_tuned_step_has_flex_attention_and_an_update_of_one_kernel(layout):
    found = steps(configure(f"{SHAPE} data.seq_len=512 {layout}", 4))
    assert (found.host_syncs, found.late_graphs) == (1, 0)
    assert any("flex_attention_backward" in operator for operator in found.operators)
    assert len(found.update_kernels) == (1 if "fsdp" in layout else 2)  # with a working copy, and without
    assert not found.operators & {"aten::_fused_adamw_", "aten::_foreach_mul_"}
    assert ("aten::_foreach_copy_" in found.operators) == ("fsdp" in layout)  # FSDP fills its all-gather's input so


@pytest.mark.slow
def test_compiled_qlora_keeps_no_decoded_matrix():
    work = "model=llama3-1b precision=bf16 data.seq_len=128 train.global_batch=1"
    lora, qlora = (steps(configure(f"{work} adapter={kind}", 1), packed=True) for kind in ("lora", "qlora"))
    assert qlora.peak_bytes < lora.peak_bytes - 1e9  # of the blocks' 1.9 GB


def test_fp32_with_grouped_heads_holds_no_scores():
    found = steps(configure("model=llama3-1b data.seq_len=4096 train.global_batch=2 train.compile=false", 1))
    assert found.fuses_attention and found.peak_bytes < 60e9  # the scores alone would take 69 GB


def test_heads_too_narrow_for_flex_attention_are_fused_too():
    assert steps(configure(f"{EAGER} model.n_heads=32", 1), packed=True).fuses_attention


@pytest.mark.slow
def test_the_mask_of_32k_packed_tokens_takes_next_to_no_memory():
    config = configure(f"{EAGER} data.seq_len=32768 train.global_batch=1", 1)
    packed, plain = steps(config, packed=True), steps(config)
    assert packed.peak_bytes - plain.peak_bytes < 2**28
    assert (packed.host_syncs, packed.late_graphs) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "ranks", "model"),
    [
        ("parallel=fsdp precision=fp8 train.recompute=selective", 8, "h100"),
        pytest.param("parallel=ddp", 8, "h100", marks=SLOW),
        pytest.param("parallel=fsdp precision=fp8", 8, "h100", marks=SLOW),
        pytest.param(
            "parallel=fsdp precision=fp8 precision.scaling=rowwise train.recompute=full", 8, "h100", marks=SLOW
        ),
        pytest.param("parallel=fsdp parallel.tp=2 precision=fp8 train.recompute=selective", 8, "h100", marks=SLOW),
        pytest.param("parallel=zero3", 8, "h100", marks=SLOW),
        pytest.param("adapter=qlora adapter.dropout=0.1", 1, "h100", marks=SLOW),
        pytest.param(
            "adapter=lora parallel=fsdp parallel.tp=2 precision=fp8 train.recompute=full", 8, "h100", marks=SLOW
        ),
        pytest.param("parallel=fsdp precision=mxfp8", 8, "h100", marks=SLOW),
        pytest.param("parallel=fsdp precision=nvfp4", 8, "h100", marks=SLOW),
        pytest.param("parallel=fsdp precision=mxfp8", 8, "b200", marks=SLOW),
        pytest.param("parallel=fsdp precision=nvfp4 train.recompute=selective", 8, "b200", marks=SLOW),
    ],
)
def test_only_the_first_step_compiles_and_a_restart_finds_it_all_cached(layout, ranks, model):
    config = configure(f"{SHAPE} {layout}", ranks)
    first, restarted = (steps(config, NULL_GPU_MODEL=model) for _ in range(2))
    assert (first.late_graphs, first.fuses_attention) == (0, True)
    assert first.host_syncs == expected_syncs(config)
    assert restarted.graph_cache["autograd_cache_hit"] == restarted.graph_cache["total"]
    if config.precision.is_narrow:
        has_kernels = config.precision.kind == "fp8" or model == "b200"
        assert any("_scaled_mm" in operator for operator in first.operators) == has_kernels


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mixtral", "parallel=fsdp optim=muon train.compile=false"),
        ("mixtral", "parallel=fsdp parallel.ep=4 train.recompute=full train.compile=false"),
        pytest.param("qwen3_moe", "parallel.ep=8 train.micro_batch=4", marks=SLOW),
        pytest.param("qwen3_moe", "parallel=ddp", marks=SLOW),
        pytest.param("gemma2", "parallel=ddp train.compile=false", marks=SLOW),
        pytest.param("olmo2", "parallel=ddp data.seq_len=512", marks=SLOW),
        pytest.param("olmo2", "parallel=zero3 train.compile=false", marks=SLOW),
        pytest.param("gemma3_text", "parallel=fsdp parallel.tp=2 precision=fp8 train.recompute=selective", marks=SLOW),
    ],
)
def test_a_model_of_transformers_steps_and_compiles_only_once(family, layout):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"model_type": family, "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
    config = configure(f"model=transformers model.init=random train.global_batch=64 precision=bf16 {layout}", 8)
    config = with_settings(config, sizes)
    found = steps(config)
    assert found.late_graphs == 0 and found.fuses_attention == (family != "gemma2")
    masks = 2 if family == "gemma2" else 0  # for each of its own, transformers looks whether a pass has packed samples
    assert found.host_syncs == expected_syncs(config) + masks * dims.passes(config, dims.ParallelDims.of(config).data)
