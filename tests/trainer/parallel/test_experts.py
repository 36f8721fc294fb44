"""Mixtures of experts on real ranks: expert parallelism, the balancing loss and the routers' biases."""

import signal
import time
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from keepstep.errors import UserError
from keepstep.launch.cli import dispatch
from keepstep.launch.recovery import mismatches
from keepstep.trainer import restore
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.model.loss import IGNORE
from tests.harness import TEXT, keepstep
from tests.models import MIXTURES, fine_tuning
from tests.ranks import ALONE, configure, first_gradients, fresh, on_ranks, trace_only, train_each
from tests.trainer.test_corruption import detector_of, three_steps

pytestmark = pytest.mark.models

TEXTS = f"data.path={TEXT} data.seq_len=32 train.steps=10 train.global_batch=12 eval.max_samples=6"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
SLOW = pytest.mark.slow


def assert_like_one_rank(base, common, ranks, layouts, tolerance=1e-5, **options):
    (alone,) = train_each([configure(common, 1, base)], **options)
    for ours in train_each([configure(f"{common} {layout}", ranks, base) for layout in layouts], **options):
        torch.testing.assert_close(ours, alone, rtol=0, atol=tolerance)
    return alone


@pytest.mark.parametrize(
    ("family", "common", "ranks", "layouts"),
    [
        ("deepseek_v3", TEXTS, 4, ["parallel.ep=2", "parallel=fsdp parallel.ep=2 train.recompute=selective"]),
        pytest.param(
            "mixtral",
            TEXTS,
            4,
            ["parallel.ep=2 train.micro_batch=1", "parallel=hsdp parallel.shards=2 parallel.ep=4"],
            marks=SLOW,
        ),
        (
            "gpt_oss",
            "train.global_batch=8 train.micro_batch=2",
            2,
            ["parallel=fsdp parallel.ep=2 train.recompute=full", "parallel.ep=2 train.recompute=selective"],
        ),
        pytest.param(
            "qwen3_moe",
            f"{TEXTS} adapter=lora adapter.targets=[q_proj,experts] adapter.rank=3",
            2,
            ["parallel.ep=2", "parallel=fsdp parallel.ep=2"],
            marks=SLOW,
        ),
        pytest.param("qwen3_moe", TEXTS, 3, ["train.micro_batch=2", "parallel=zero3 train.micro_batch=1"], marks=SLOW),
        pytest.param("deepseek_v3", TEXTS, 2, ["", "parallel=zero3 train.recompute=full"], marks=SLOW),
        pytest.param("qwen3_moe", f"{TEXTS} loss.balance_over=sequence", 4, ["parallel.ep=4"], marks=SLOW),
        # FSDP shards the rows of a rank's one expert.
        pytest.param("gpt_oss", f"{TEXTS} train.global_batch=8", 8, ["parallel=fsdp parallel.ep=4"], marks=SLOW),
        pytest.param("qwen3_moe", TEXTS, 6, ["parallel=hsdp parallel.shards=3 parallel.ep=2"], marks=SLOW),
    ],
)
def test_a_layout_takes_the_steps_of_one_rank(tmp_path, family, common, ranks, layouts):
    assert_like_one_rank(fine_tuning(tmp_path, family), common, ranks, layouts, uneven=False)


@SLOW
def test_muon_updates_each_expert_as_on_one_rank(tmp_path):
    layouts = ["parallel.ep=2", "parallel=fsdp parallel.ep=2", "parallel.ep=4"]
    base = fine_tuning(tmp_path, "mixtral", num_local_experts=4)
    assert_like_one_rank(base, f"{TEXTS} optim=muon", 4, layouts, 2e-4, uneven=False, steps=2)  # it rounds to BF16


@SLOW
def test_bf16_and_compiled_blocks_track_fp32(tmp_path):
    base, layouts = fine_tuning(tmp_path, "qwen3_moe"), ["", "parallel.ep=2", "parallel.ep=2 train.compile=true"]
    options = {"steps": 2, "uneven": False, "prepare": trace_only}
    (alone,) = train_each([configure(TEXTS, 1, base)], **options)
    for ours in train_each([configure(f"{TEXTS} precision=bf16 {layout}", 2, base) for layout in layouts], **options):
        torch.testing.assert_close(ours[0], alone[0], rtol=0.05, atol=0)


@SLOW
def test_a_rank_whose_experts_get_no_token_takes_the_same_steps(tmp_path):
    base = fine_tuning(tmp_path, "gpt_oss")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    for layer in model.model.layers:
        layer.mlp.router.bias.data[2:] = -30
    for path in tmp_path.glob("base/model*"):
        path.unlink()
    model.save_pretrained(tmp_path / "base")
    *_, state = assert_like_one_rank(base, TEXTS, 2, ["parallel.ep=2"], uneven=False)
    moments = state["exp_avg/model.layers.0.mlp.experts.down_proj"]
    assert moments[:2].any() and not moments[2:].any()


@pytest.mark.parametrize("family", [*list(MIXTURES)[2:], pytest.param("jetmoe", marks=SLOW)])
def test_micro_batches_have_the_loss_and_gradients_that_transformers_gives_the_whole_batch(tmp_path, family):
    settings = {"num_local_experts": 4, "kv_channels": 16, "aux_loss_coef": 0.1} if family == "jetmoe" else {}
    config = configure(f"{TEXTS} train.micro_batch=4", base=fine_tuning(tmp_path, family, **settings))
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.source, attn_implementation="eager")
    _, batch, loss, ours = first_gradients(config)
    tokens, targets = batch.inputs.flatten(0, 1), batch.targets.flatten(0, 1)
    their_loss = model(tokens, labels=tokens, shift_labels=targets, output_router_logits=True).loss
    their_loss.backward()
    theirs = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close((loss, ours), (their_loss.detach(), theirs), rtol=0, atol=1e-5)


def test_padding_counts_neither_in_the_balancing_loss_nor_in_the_load(tmp_path):
    config = configure("data.seq_len=96 train.global_batch=4", base=fine_tuning(tmp_path, "mixtral"))
    engine, batch, _, _ = first_gradients(config)
    tokens, targets, positions = (tensor[0] for tensor in batch.tensors[:3])
    lengths = torch.tensor([int((row != IGNORE).nonzero().max()) + 2 for row in targets])
    mask = torch.arange(96) < lengths[:, None]
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.source)
    logits = model(tokens, position_ids=positions, use_cache=False, output_router_logits=True).router_logits
    theirs = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func(logits, 4, 2, mask)
    assert not mask.all() and engine.routers.loads.sum(1).tolist() == [2 * lengths.sum()] * 2
    assert float(engine.routers.loss) / batch.tokens == pytest.approx(theirs.item(), abs=1e-6)


def test_in_bf16_each_token_is_counted(tmp_path):
    work = f"{TEXTS} data.seq_len=257 train.global_batch=5 precision=bf16"
    engine, *_ = first_gradients(configure(work, base=fine_tuning(tmp_path, "mixtral")))
    assert engine.routers.loads.sum(1).tolist() == [2 * 5 * 257] * 2


def busiest_experts_load(config):
    engine, loads = fresh(ALONE, config), []
    for batch, _ in zip(Batches(config, ALONE).training(0), range(60), strict=False):
        engine.backward(batch), engine.update(1e-3)
        loads.append(float((engine.routers.loads.amax(1) / engine.routers.loads.float().mean(1)).max()))
    return sum(loads[-10:]) / 10


def test_a_routers_bias_evens_the_load_out(tmp_path):
    base = *fine_tuning(tmp_path, "deepseek_v3")[1:], "model=transformers", "model.init=random"
    moving, still = (
        busiest_experts_load(configure(f"{TEXTS} {rate}", base=base)) for rate in ("", "optim.router_bias_rate=0")
    )
    print(f"The busiest expert has {moving:.2f} times its share, and {still:.2f} with a bias that stays.")
    assert moving < 0.75 * still


def test_a_bias_moves_against_the_load_and_is_left_out_of_a_checkpoint_that_lacks_it(tmp_path):
    config = configure(TEXTS, base=fine_tuning(tmp_path, "deepseek_v3"))
    engine, *_ = first_gradients(config)
    loads = engine.routers.loads[0].float()
    engine.update(0)
    torch.testing.assert_close(engine.model.module.get_buffer(BIAS), 1e-3 * (loads.mean() - loads).sign())
    with_biases, without = (restore._saved(config, engine.state(), loop) for loop in (engine.routers.plain(), {}))
    assert len(with_biases) == len(engine.state()) == len(without) + 2


@SLOW
def test_a_bias_that_cannot_follow_the_load_is_warned_of(tmp_path, capfd):
    sizes = {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2, "expert_ffn_hidden_size": 32, "num_layers": 1}
    latent = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "head_dim": 8}
    base = fine_tuning(tmp_path, "longcat_flash", **sizes, **latent, v_head_dim=16, num_key_value_heads=4)
    assert not configure(TEXTS, base=base).resolved.survey.biases
    assert "the routers' biases stay as they are" in capfd.readouterr().err


def as_nodes(config):
    config = replace(config, launcher=replace(config.launcher, nodes=config.ranks))
    return replace(config, resolved=replace(config.resolved, procs_per_node=1))


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        pytest.param("parallel.ep=4 train.recompute=full", 4, marks=SLOW),
        pytest.param("parallel=fsdp parallel.ep=2 train.micro_batch=1", 6, marks=SLOW),
        pytest.param("train.micro_batch=2", 3, marks=SLOW),
    ],
)
def test_a_replay_passes_a_clean_step_and_names_the_node_that_is_wrong(tmp_path, layout, ranks):
    config = as_nodes(configure(f"{TEXTS} recovery.replay_share=1 {layout}", ranks, fine_tuning(tmp_path, "mixtral")))
    reports = on_ranks(ranks, three_steps, config, 1, 0)[0]
    findings = [mismatches.judge(mismatches.by_node(report.checksums, "abcdef", 1), ranks) for report in reports]
    assert [report.step for report in reports] == [2, 3] and [list(each.wrong) for each in findings] == [["b"]] * 2


def with_faulty_experts(world, config):
    """Rank 1's experts are slow, then right, then wrong once, and then give NaN. Returns what those lead to."""
    engine, sent, batch = fresh(world, config), [], Batches(config, world).batch(0, 0)
    experts, faults = engine.model.experts[0], []
    run_own = experts.run_own
    experts.run_own = lambda *args: faults.pop()(run_own(*args)) if faults and world.rank == 1 else run_own(*args)
    faults.append(lambda rows: time.sleep(1) or rows)
    engine.meters.stopwatch.lap()
    engine.backward(batch), engine.discard()
    lap = engine.meters.stopwatch.lap()
    for step in (1, 2):
        with detector_of(config, engine, world, sent).checking(step, batch):
            engine.backward(batch)
        engine.discard()
        faults.append(lambda rows: rows * 1.01)
    faults.clear()
    faults.append(lambda rows: rows * torch.nan)
    engine.backward(batch)
    return lap, sent, engine.meters.produced_bad


def test_an_error_in_an_expert_is_traced_to_its_rank_and_its_time_is_not_the_ranks_pace(tmp_path):
    config = as_nodes(configure(f"{TEXTS} recovery.replay_share=1 parallel.ep=2", 2, fine_tuning(tmp_path, "mixtral")))
    (waiting, (report,), is_first_bad), (busy, _, is_second_bad) = on_ranks(2, with_faulty_experts, config)
    assert busy["compute"] >= 1 and max(busy["forward"], waiting["forward"]) < sum(busy.values()) - 1
    assert mismatches.judge(mismatches.by_node(report.checksums, "ab", 1), 2).involved == ["b"]
    assert (is_first_bad, is_second_bad) == (False, True)


@pytest.mark.parametrize(
    ("family", "overrides", "ranks", "said"),
    [
        ("mixtral", "parallel.ep=3", 6, "does not divide the 4 experts. Try parallel.ep=2"),
        ("qwen3_moe", "parallel.ep=4", 6, "does not divide the 6 ranks. Try parallel.ep=2"),
        ("olmo2", "parallel.ep=2", 2, "this model is dense. Try parallel.ep=1"),
        ("llama", "parallel.ep=2", 2, "this model is dense. Try parallel.ep=1"),
        ("mixtral", "parallel.ep=2 parallel=zero3", 2, "Try parallel=fsdp"),
        ("olmo2", "adapter=lora adapter.targets=[experts]", 1, "adapter.targets must be"),
    ],
)
def test_what_cannot_be_divided_is_refused_with_a_value_that_works(tmp_path, family, overrides, ranks, said):
    with pytest.raises(UserError, match=said):
        configure(f"{TEXTS} {overrides}", ranks, fine_tuning(tmp_path, family))


RUN = *TEXTS.split(), "optim.lr=1e-3", "checkpoint.memory.every=2", "recovery.hang_timeout=1h"


@SLOW
def test_a_kill_changes_no_bit_and_the_run_goes_on_undivided_and_exports_its_biases(new_run, tmp_path):
    layout = "launcher.procs_per_node=2", "parallel.ep=2", "checkpoint.shared.keep_every=6"
    run = new_run(*RUN, *layout, base=fine_tuning(tmp_path, "deepseek_v3")).start(until=5)
    run.signal(1, signal.SIGKILL)
    divided = run.finish().curve()
    first, again = (row["fingerprint"] for row in run.rows() if row["step"] == 5)
    assert first == again and run.status()["last_resume"] == "exact"

    keepstep("resume", run.path, "--step", 6, "parallel.ep=1", "launcher.procs_per_node=3", "parallel=fsdp")
    torch.testing.assert_close(run.curve(), divided, rtol=0, atol=1e-5)
    assert dispatch(["export", str(run.path), str(tmp_path / "out"), "--dtype", "bfloat16"]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").get_buffer(BIAS)
    assert exported.any() and torch.equal(exported, run.tensors()[f"model/{BIAS}"])


@SLOW
def test_expert_groups_shrink_when_a_node_is_lost(new_run, tmp_path):
    base, nodes = fine_tuning(tmp_path, "qwen3_moe"), ("launcher.nodes=4", "launcher.min_nodes=2", "parallel.ep=4")
    whole = new_run(*RUN, base=base).complete()
    run = new_run(*RUN, *nodes, "checkpoint.shared.every=2", base=base).start(until=5)
    run.saved("shared", 4)
    run.agents()["node3"].kill()
    assert [event["ranks"] for event in run.finish().events("resume")] == [3]
    torch.testing.assert_close(run.curve(), whole.curve(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt_oss", "[all,experts]"),
        *(pytest.param(*case, marks=SLOW) for case in [("deepseek_v3", "[all,experts]"), ("mixtral", "[experts]")]),
    ],
)
def test_peft_loads_the_experts_adapter_with_the_logits_of_the_merged_model(new_run, tmp_path, family, targets):
    adapter = "adapter=lora", f"adapter.targets={targets}", "adapter.rank=4", "adapter.dropout=0.1", "optim.lr=1e-2"
    run = new_run(*RUN, *adapter, "launcher.procs_per_node=2", "parallel.ep=2", base=fine_tuning(tmp_path, family))
    assert "adapter.dropout has no effect on the experts' adapters" in run.complete().output
    for name, flags in {"adapter": [], "merged": ["--merge"]}.items():
        assert dispatch(["export", str(run.path), str(tmp_path / name), *flags]) == 0
    base, merged = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("base", "merged"))
    tokens = torch.arange(40)[None]
    before, adapted = base(tokens).logits, peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(tokens).logits
    torch.testing.assert_close(adapted, merged(tokens).logits, rtol=0, atol=1e-5)
    factors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert (adapted - before).abs().max() > 0.01 and all(factor.any() for factor in factors.values())
