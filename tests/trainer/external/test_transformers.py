"""Models of transformers against transformers' own loss and gradients, and in each layout against one rank."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers

from keepstep.errors import UserError
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.external import building
from keepstep.trainer.model.loss import IGNORE
from keepstep.trainer.parallel.native import NativeEngine
from keepstep.trainer.restore import first_weights
from keepstep.trainer.setup.resolve import resolve
from tests.harness import TEXT
from tests.models import FAMILIES, YARN, fine_tuning
from tests.ranks import ALONE, configure, first_gradients, fresh, on_ranks, trace_only, train_each

pytestmark = pytest.mark.models

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
TEXTS = f"data.path={TEXT} data.seq_len=32 train.steps=10"


def reference(config):
    return transformers.AutoModelForCausalLM.from_pretrained(config.model.source, attn_implementation="eager")


def sample_by_sample(model, batch):
    total = 0
    for tokens, targets, positions in zip(*(t.flatten(0, 1) for t in batch.tensors[:3]), strict=True):
        starts = (positions == 0).nonzero().flatten()[1:]
        for sample, wanted in zip(tokens.tensor_split(starts), targets.tensor_split(starts), strict=True):
            if (wanted != IGNORE).any():
                total += F.cross_entropy(model(sample[None]).logits[0], wanted, reduction="sum")
    return total / batch.tokens


def assert_same(loss, ours, their_loss, model):
    their_loss.backward()
    theirs = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close((loss, ours), (their_loss.detach(), theirs), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"), [*((name, {}) for name in FAMILIES), ("qwen2", {"rope_parameters": YARN})]
)
def test_a_family_has_the_loss_and_gradients_of_transformers(tmp_path, capsys, family, settings):
    base = fine_tuning(tmp_path, family, **settings)
    config = configure(TEXTS, base=base)
    assert "It trains as model=transformers." in capsys.readouterr().err
    survey, model = config.resolved.survey, reference(config)
    assert survey.isolates and survey.logit_scale == 1 and survey.parameters == model.num_parameters()

    _, batch, loss, ours = first_gradients(config)
    tokens, targets = batch.inputs[0], batch.targets[0]
    routing = {"output_router_logits": True} if survey.experts else {}
    assert_same(loss, ours, model(tokens, labels=tokens, shift_labels=targets, **routing).loss, model)
    assert bool(survey.balance_weight) == ("moe" in family or family == "mixtral")


@pytest.mark.parametrize(
    ("family", "settings", "isolates", "scale"),
    [
        ("gemma2", {}, True, 1),
        ("qwen3_moe", {"router_aux_loss_coef": 0.0}, True, 1),
        ("granite", {"logits_scaling": 8.0}, True, 0.125),
        ("phi", {}, True, None),  # its head has a bias
        ("mamba", {}, False, 1),  # its state would carry over
    ],
)
def test_packed_samples_train_as_they_do_apart(tmp_path, family, settings, isolates, scale):
    config = configure("data.seq_len=96 train.global_batch=2", base=fine_tuning(tmp_path, family, **settings))
    assert (config.resolved.survey.isolates, config.resolved.survey.logit_scale) == (isolates, scale)
    _, batch, loss, ours = first_gradients(config)
    assert ((batch.positions == 0).sum(-1) > 1).any()
    assert_same(loss, ours, sample_by_sample(model := reference(config), batch), model)


@pytest.mark.parametrize(
    ("family", "settings", "heads"),
    [
        ("olmo2", {}, 4),
        ("phi3", {"sliding_window": 32}, 4),  # as long as a sequence
        ("phi3", {"sliding_window": 31}, 0),  # and longer than the tokens of the trial
        ("olmo2", {"attention_dropout": 0.1}, 0),
        ("gemma2", {"sliding_window": 32}, 0),  # it caps its scores
    ],
)
def test_only_plain_causal_attention_is_replaced_by_ours(tmp_path, family, settings, heads):
    assert configure(TEXTS, base=fine_tuning(tmp_path, family, **settings)).resolved.survey.heads == heads


def test_a_vision_tower_stays_frozen_however_large_it_is(tmp_path, capfd):
    base = fine_tuning(tmp_path)
    text = {"vocab_size": 323, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    vision = {"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
    settings = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(settings).save_pretrained(tmp_path / "base")
    (tmp_path / "base/model.safetensors.index.json").unlink(missing_ok=True)
    engine, _, _, ours = first_gradients(configure(TEXTS, base=base))
    assert "text never reaches model.vision_tower" in capfd.readouterr().err
    assert all((gradient is None) != ("language_model" in name) for name, gradient in ours.items())
    assert engine.model.blocks == list(engine.model.module.model.language_model.layers)


def test_a_run_from_random_weights_keeps_its_config_when_the_source_changes(tmp_path):
    config = configure(f"model=transformers model.init=random {TEXTS}", base=fine_tuning(tmp_path, "olmo2")[1:])
    shutil.rmtree(tmp_path / "base")
    assert resolve(config, reread_data=False) == config


def test_a_mixture_that_is_recomputed_says_that_it_is_not_compiled(tmp_path, capfd):
    base = fine_tuning(tmp_path, "mixtral")
    for recompute in ("none", "full"):
        configure(f"{TEXTS} train.compile=true train.recompute={recompute}", base=base)
        assert ("blocks are not compiled" in capfd.readouterr().err) == (recompute == "full")


def _layouts(base, common, layouts, ranks, **options):
    alone = train_each([configure(common, 1, base)], **options)
    return alone[0], train_each([configure(f"{common} {layout}", ranks, base) for layout in layouts], **options)


@pytest.mark.parametrize(
    ("family", "common", "ranks", "layouts"),
    [
        (
            "gemma3_text",
            "train.global_batch=8",
            4,
            ["parallel=hsdp parallel.shards=2 train.recompute=full", "parallel=fsdp parallel.tp=2"],
        ),
        ("phi3", "adapter=lora", 2, ["parallel=fsdp", "parallel=zero3", "parallel.tp=2"]),
        ("gemma3_text", "adapter=lora adapter.dropout=0.1", 2, ["parallel.tp=2"]),
    ],
)
def test_a_layout_takes_the_steps_of_one_rank(tmp_path, family, common, ranks, layouts):
    base = fine_tuning(tmp_path, family)
    alone, others = _layouts(base, common, layouts, ranks, uneven=False)
    for ours in others:
        torch.testing.assert_close(ours, alone, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_other_precisions_and_compiled_blocks_track_fp32(tmp_path):
    layouts = ["precision=bf16 train.compile=true train.recompute=full", "precision=fp8 parallel=fsdp"]
    layouts += ["precision=bf16 parallel=zero3", "parallel.tp=2 optim=muon"]
    base = fine_tuning(tmp_path, "olmo2")
    alone, others = _layouts(base, "", layouts, 2, steps=1, uneven=False, prepare=trace_only)
    for ours in others:
        torch.testing.assert_close(ours[0], alone[0], rtol=0.03, atol=0)
    assert not torch.equal(others[1][0], others[0][0])


def test_random_weights_are_drawn_as_transformers_does_and_never_all_at_once(tmp_path, monkeypatch):
    base = fine_tuning(tmp_path, "gemma2", initializer_range=0.1)[1:]
    for path in tmp_path.glob("base/*.safetensors*"):
        path.unlink()
    config, held, build = configure(f"model=transformers model.init=random {TEXTS}", base=base), [], building.module

    def measuring(*args, **options):
        module = build(*args, **options)
        held.append(sum(weight.numel() for weight in module.parameters() if not weight.is_meta))
        return module

    monkeypatch.setattr(building, "module", measuring)
    engine = NativeEngine(config, ALONE)
    first_weights(config, engine.state())
    weights = engine.model.weights()
    assert 0 < max(held) < config.parameters / 4 and config.optim.lr == 1e-3
    assert not weights["model.norm.weight"].any() and not weights["model.embed_tokens.weight"][0].any()
    first, second = (weights[f"model.layers.{number}.mlp.up_proj.weight"] for number in (0, 1))
    assert first.std().item() == pytest.approx(0.1, rel=0.05) and not torch.equal(first, second)


@pytest.mark.parametrize(
    ("family", "settings", "overrides", "said"),
    [
        ("olmo2", {}, "parallel.pp=2", "takes no parallel.pp"),
        ("olmo2", {}, "parallel.cp=2", "takes no parallel.cp"),
        ("olmo2", {}, "precision=mxfp8", "only for keepstep's decoder"),
        ("olmo2", {}, "model.n_layers=1", "Change the source's config.json"),
        ("olmo2", {}, "adapter=lora adapter.targets=[qkv]", "some of this model's q_proj"),
        ("olmo2", {}, "adapter=lora data.added_tokens=[NEW]", "modules_to_save"),
        (
            "olmo2",
            {},
            "optim.groups=[{match:embed}]",
            r"nothing that trains: model.embed_tokens.weight, model.layers.\*",
        ),
        ("olmo2", {"num_hidden_layers": 3}, "", "lacks the weight model.layers.2"),
        ("olmo2", {"intermediate_size": 64}, "", "has the shape"),
        ("olmo2", {"tie_word_embeddings": True}, "", "lm_head differs from its model.embed_tokens. Set that to false"),
        ("olmo2", {"is_causal": False}, "", "depend on later tokens"),
        ("olmo2", {"quantization_config": {"bits": 4}}, "", "quantized weights cannot train"),
        ("olmo2", {"model_type": "t5"}, "", "not a causal language model"),
        ("olmo2", {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}, "", "model.trust_remote_code=true"),
        ("olmo2", {"max_position_embeddings": 20, "rope_parameters": DYNAMIC}, "", "dynamic RoPE"),
        ("olmo2", {"layerdrop": 0.1}, "", "all ranks must run all blocks"),
        ("gemma2", {}, "parallel.tp=4", "does not divide the 2 heads"),
        ("mamba", {}, "parallel.tp=4", "brings no plan"),
    ],
)
def test_what_a_model_cannot_do_is_refused_at_launch(tmp_path, family, settings, overrides, said):
    base, path = fine_tuning(tmp_path, family), tmp_path / "base/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(UserError, match=said):
        configure(f"{TEXTS} {overrides}", 4, base)


def _count_graphs(world, config):
    trace_only()
    fresh(world, config).backward(Batches(config, world).batch(0, 0))
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("family", ["olmo2", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_further_blocks_share_the_compiled_graphs(tmp_path, family):
    """Past eight graphs, torch would leave the other blocks uncompiled, with no error."""
    counts = []
    for layers in (2, 4):
        base = fine_tuning(tmp_path / str(layers), family, num_hidden_layers=layers)
        counts += on_ranks(1, _count_graphs, configure(f"{TEXTS} train.compile=true", base=base))
    assert counts[0] == counts[1] > 0


def test_a_family_of_mixtures_trains_with_no_router(tmp_path):
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    config = configure(TEXTS, base=fine_tuning(tmp_path, "jamba", num_experts=1, num_experts_per_tok=1, **layers))
    model, (_, batch, loss, ours) = reference(config), first_gradients(config)
    tokens, targets = batch.inputs[0], batch.targets[0]
    assert_same(loss, ours, model(tokens, labels=tokens, shift_labels=targets).loss, model)
