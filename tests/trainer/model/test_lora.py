import itertools
import json
import signal
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from keepstep.run.folder import RunFolder
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.export.decoder import DecoderExporter
from keepstep.trainer.export.main import export
from keepstep.trainer.model import lora, nf4
from keepstep.trainer.model.loss import IGNORE
from keepstep.world import World
from tests.models import fine_tuning
from tests.ranks import configure, fresh, trace_only, train

ALONE = World(0, 1, torch.device("cpu"))


def weights_of(engine):
    return {p.name.removeprefix("model/"): p.tensor for p in engine.state() if p.name.startswith("model/")}


def samples_of(batch):
    """Each one's inputs and targets, on its own."""
    for inputs, targets, positions in zip(*(t.flatten(0, 1) for t in batch.tensors[:3]), strict=True):
        cuts = (positions == 0).nonzero().flatten()[1:]
        yield from zip(inputs.tensor_split(cuts), targets.tensor_split(cuts), strict=True)


def test_our_losses_are_pefts_from_the_same_adapter_and_batches(tmp_path):
    config = configure("adapter=lora adapter.rank=4", base=fine_tuning(tmp_path))
    engine = fresh(ALONE, config)
    DecoderExporter(RunFolder(tmp_path), config).write_adapter(tmp_path, weights_of(engine))
    theirs = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path, is_trainable=True
    )
    trained = [p for p in theirs.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, (0.9, 0.95), 1e-6, 0)
    assert (
        sum(p.numel() for p in trained)
        == config.trained_parameters
        == sum(p.tensor.numel() for p in engine.state()) / 3
    )
    for batch in itertools.islice(Batches(config, ALONE).training(0), 8):
        losses = (F.cross_entropy(theirs(x[None]).logits[0], y, reduction="sum") for x, y in samples_of(batch))
        (loss := sum(losses) / (batch.targets != IGNORE).sum()).backward()
        expected = loss, torch.nn.utils.clip_grad_norm_(trained, 1)
        torch.testing.assert_close(
            (engine.backward(batch) / batch.tokens, engine.update(0.01)), expected, rtol=0, atol=1e-4
        )
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize(
    ("family", "method", "ranks", "layout"),
    [
        ("llama", "adapter=lora adapter.dropout=0.2", 2, "train.micro_batch=1 train.recompute=full"),
        ("gpt2", "adapter=lora adapter.dropout=0.2", 3, "parallel=zero3"),
        ("qwen2", "adapter=qlora adapter.targets=[q_proj,down_proj]", 3, "parallel=fsdp"),
        pytest.param(
            "gpt2", "adapter=qlora adapter.dropout=0.2", 2, "parallel.pp=2 train.compile=true", marks=pytest.mark.slow
        ),
        ("qwen3", "adapter=none", 4, "parallel=fsdp parallel.tp=2"),
        ("gpt2", "adapter=lora adapter.dropout=0.2 adapter.rank=3", 4, "parallel=fsdp parallel.tp=2"),
    ],
)
def test_fine_tuning_takes_the_steps_of_one_rank_in_each_layout(tmp_path, family, method, ranks, layout):
    run = partial(train, steps=4, uneven=False, base=fine_tuning(tmp_path, family), prepare=trace_only)
    ours = run(f"{method} {layout}", ranks)
    torch.testing.assert_close(ours, run(method), rtol=0, atol=1e-5)
    assert all(("lora_" in name) == (method != "adapter=none") and tensor.any() for name, tensor in ours[2].items())


@pytest.mark.models
@pytest.mark.parametrize(
    ("method", "settings", "ranks", "layout"),
    [
        ("adapter=qlora adapter.targets=[q_proj,down_proj]", {"hidden_size": 128}, 2, "train.recompute=selective"),
        ("adapter=lora adapter.tokens=[2,3,300]", {}, 2, ""),
        pytest.param(
            "adapter=lora adapter.tokens=[2,3]",
            {"tie_word_embeddings": True},
            4,
            "parallel.pp=2",
            marks=pytest.mark.slow,
        ),
        pytest.param("adapter=lora adapter.modules_to_save=[lm_head]", {}, 4, "parallel.cp=2", marks=pytest.mark.slow),
        pytest.param("adapter=lora adapter.dropout=0.2", {}, 2, "train.compile=true", marks=pytest.mark.slow),
    ],
)
def test_under_tensor_parallelism_an_adapter_takes_the_steps_of_one_rank(tmp_path, method, settings, ranks, layout):
    run = partial(train, steps=3, uneven=False, base=fine_tuning(tmp_path, **settings), prepare=trace_only)
    torch.testing.assert_close(run(f"{method} parallel.tp=2 {layout}", ranks), run(method), rtol=0, atol=1e-5)


@pytest.mark.models
@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("qwen2", 4, "parallel=fsdp parallel.tp=2"),
        pytest.param("llama", 2, "precision.scaling=rowwise train.compile=true", marks=pytest.mark.slow),
        pytest.param("gemma3_text", 2, "parallel.tp=2", marks=pytest.mark.slow),
    ],
)
def test_an_adapter_on_frozen_fp8_tracks_fp32(tmp_path, family, ranks, layout):
    run = partial(train, steps=3, uneven=False, base=fine_tuning(tmp_path, family), prepare=trace_only)
    method = "adapter=lora adapter.targets=[q_proj,o_proj]"
    ours, exact = run(f"{method} precision=fp8 {layout}", ranks), run(method)
    torch.testing.assert_close(ours[0], exact[0], rtol=0.08, atol=0)
    for name in (name for name in exact[2] if name.startswith("exp_avg/")):
        assert 0.9 < F.cosine_similarity(ours[2][name].flatten(), exact[2][name].flatten(), 0) < 1


def test_with_fp8_the_frozen_matrices_take_a_byte_for_a_weight_and_the_adapter_stays_in_fp32(tmp_path):
    config = configure("adapter=lora adapter.targets=[q_proj] precision=fp8", base=fine_tuning(tmp_path))
    block = fresh(ALONE, config).model.blocks[0]
    stored = AutoModelForCausalLM.from_pretrained(tmp_path / "base").model.layers[0].mlp.down_proj.weight
    layer = block.mlp.down_proj
    values = layer.weight.view(torch.float8_e4m3fn).float() * layer.weight_fp8_scale
    torch.testing.assert_close(values, stored, rtol=2**-4, atol=1e-5)
    assert layer.weight.itemsize == 1 and block.self_attn.q_proj.lora_A.dtype == torch.float32


def test_dropout_drops_its_share_independently():
    keys = lora.mix(torch.arange(2000), 0)
    masks = torch.stack([lora.kept(lora.mix(keys, salt), 512, 0.25) for salt in (0, 1)]).float()
    assert masks.mean() == pytest.approx(0.75, abs=0.003)
    assert masks.mean(1).std() == pytest.approx((0.1875 / 2000) ** 0.5, rel=0.15)
    assert masks.mean(2).std() == pytest.approx((0.1875 / 512) ** 0.5, rel=0.15)
    for a, b in ((masks[0], masks[1]), (masks[:, 1:], masks[:, :-1]), (masks[..., 1:], masks[..., :-1])):
        assert (a * b).mean() == pytest.approx(0.75**2, abs=0.003)


def test_nf4_has_the_published_levels_and_takes_four_and_a_half_bits():
    assert nf4.LEVELS[::5] == pytest.approx([-1, -0.18477343, 0.24611230, 1], abs=1e-6)  # QLoRA, appendix E
    weight = torch.randn(16, 128, generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor(3), 0)
    packed = nf4.quantize(weight)
    restored = nf4.dequantize(packed, torch.float32)
    assert packed.nbytes * 8 == 4.5 * weight.numel() and (restored - weight).norm() < 0.1 * weight.norm()
    assert torch.equal(nf4.quantize(restored), packed)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("gpt2", "adapter=lora parallel=zero3", marks=pytest.mark.slow),
        ("llama", "adapter=qlora parallel=fsdp precision=bf16"),
        pytest.param("llama", "adapter=lora parallel.tp=2 precision=fp8", marks=pytest.mark.slow),
    ],
)
def test_an_adapter_survives_a_kill_bit_for_bit_and_exports_with_our_logits(new_run, tmp_path, family, layout):
    base = *fine_tuning(tmp_path, family), "train.steps=6", "optim.lr=0.01", "adapter.dropout=0.1", "eval.every=0"
    run = new_run(*layout.split(), "launcher.procs_per_node=2", "checkpoint.memory.every=2", base=base)
    run.start("checkpoint.shared.every=never", "checkpoint.shared.keep_every=4", until=5).saved("shared", 4)
    run.signal(1, signal.SIGKILL)
    run.finish()
    first, again = ([(row["loss"], row["grad_norm"]) for row in run.rows() if row["attempt"] == n] for n in (1, 2))
    ((step, _),) = run.resumes()
    assert step and first[step:5] == again[: 5 - step]

    engine = fresh(ALONE, configure(layout.split()[0], base=base))
    for name, tensor in weights_of(engine).items():
        tensor.copy_(run.tensors()[f"model/{name}"])
    for name in ("adapter", "merged"):
        export(run.folder, run.checkpoints()[6], tmp_path / name, "float32", merge=name == "merged")
    ids, load = torch.randint(323, (1, 40)), AutoModelForCausalLM.from_pretrained
    ours = engine.model(ids)
    torch.testing.assert_close(load(tmp_path / "merged")(ids).logits, ours, rtol=0, atol=1e-5)
    adapted = PeftModel.from_pretrained(load(tmp_path / "base").eval(), tmp_path / "adapter")(ids).logits
    gap, moved = ((adapted - other).norm() for other in (ours, load(tmp_path / "base")(ids).logits))
    assert gap < (0.5 if "qlora" in layout else 1e-5) * moved  # here PEFT has the base that was not quantized
    export(run.folder, run.checkpoints()[4], tmp_path / "earlier", "float32", merge=True)
    export(run.folder, run.checkpoints()[6], tmp_path / "mean", "float32", True, [run.checkpoints()[4]])
    first, last, mean = (load(tmp_path / name).state_dict() for name in ("earlier", "merged", "mean"))
    torch.testing.assert_close(mean, {name: (first[name] + last[name]) / 2 for name in last}, rtol=0, atol=1e-6)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    stops = json.loads((tmp_path / "merged/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(stops) == ["</s>", "<|end|>"] and "<|start|>" in tokenizer.chat_template
