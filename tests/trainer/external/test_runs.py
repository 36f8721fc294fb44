"""Whole runs of models that are not our decoder: kills, changes of layout, and exports."""

import json
import shutil
import signal

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from keepstep.launch.cli import dispatch
from keepstep.launch.records import configs
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.external import building
from keepstep.trainer.model import nf4
from tests.harness import REPO, TEXT, keepstep
from tests.models import fine_tuning
from tests.ranks import ALONE

pytestmark = pytest.mark.models
TEN_STEPS = "train.steps=10", "optim.lr=1e-3", "checkpoint.memory.every=2", "recovery.hang_timeout=1h"
TEXTS = f"data.path={TEXT}", "data.seq_len=32", "eval.max_samples=6"


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


def assert_took_the_fifth_step_twice_with_the_same_bits(run):
    first, again = ((row["loss"], row["grad_norm"]) for row in run.rows() if row["step"] == 5)
    assert first == again


def train_with_transformers(run):
    """The same steps in a plain loop, one sequence at a time."""
    config, curve = configs.read(run.folder), run.curve()
    model, data, losses = load(config.model.source), Batches(config, ALONE), {}
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), eps=1e-6, weight_decay=0)
    routing = {"output_router_logits": True} if config.resolved.survey.experts else {}
    for step in curve:
        batch = data.batch(6 * (step - 1), 0)
        rows = zip(batch.inputs.flatten(0, 1).split(1), batch.targets.flatten(0, 1).split(1), strict=True)
        loss = sum(model(tokens, labels=tokens, shift_labels=targets, **routing).loss for tokens, targets in rows) / 6
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.param_groups[0]["lr"], losses[step] = curve[step]["lr"], loss.item()
        optimizer.step(), optimizer.zero_grad()
    return losses, model


@pytest.mark.parametrize(("family", "later"), [("gemma2", "parallel.tp=2"), ("mixtral", "parallel=zero3")])
@pytest.mark.slow
def test_ten_steps_on_two_layouts_with_a_kill_are_those_of_transformers(new_run, tmp_path, family, later):
    overrides = (
        *TEN_STEPS,
        *TEXTS,
        "loss.balance_over=sequence",
        "launcher.procs_per_node=2",
        "checkpoint.shared.keep_every=6",
    )
    run = new_run(*overrides, "parallel=fsdp", base=fine_tuning(tmp_path, family)).start(until=5)
    run.signal(1, signal.SIGKILL)
    run.finish()
    losses, model = train_with_transformers(run)
    assert run.resumes()[-1][1] == "memory"
    assert {step: row["loss"] for step, row in run.curve().items()} == pytest.approx(losses, rel=0, abs=1e-5)
    assert_took_the_fifth_step_twice_with_the_same_bits(run)

    keepstep("resume", run.path, "--step", 6, later)
    assert {step: row["loss"] for step, row in run.curve().items()} == pytest.approx(losses, rel=0, abs=1e-5)
    assert dispatch(["export", str(run.path), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), model.state_dict(), rtol=0, atol=2e-5)
    stored = {name for path in tmp_path.glob("base/*.safetensors") for name in load_file(path)}
    assert load_file(tmp_path / "out/model.safetensors").keys() == stored
    if family == "mixtral":
        row = run.rows()[-1]
        assert row["experts/min_load"] < 1 < row["experts/max_load"] <= 2
        assert row["experts/balance_loss"] == pytest.approx(2, rel=0.2)


@pytest.mark.slow
def test_qlora_with_dropout_repeats_its_steps_and_exports_for_peft(new_run, tmp_path):
    base = fine_tuning(tmp_path, "qwen3_moe", attention_dropout=0.2)
    overrides = "adapter=qlora", "adapter.dropout=0.1", "adapter.modules_to_save=[lm_head]", "train.recompute=full"
    layout = "parallel=fsdp", "launcher.procs_per_node=2", "eval.prompts=[hello]", "eval.max_new_tokens=2"
    run = new_run(*TEN_STEPS, *overrides, *layout, base=base).start(until=5)
    run.signal(0, signal.SIGKILL)
    run.finish()
    assert_took_the_fifth_step_twice_with_the_same_bits(run)
    assert run.events("generation")

    assert dispatch(["export", str(run.path), str(tmp_path / "adapter")]) == 0
    assert dispatch(["export", str(run.path), str(tmp_path / "merged"), "--merge"]) == 0
    merged, base_model = load(tmp_path / "merged"), load(tmp_path / "base")
    for name, weight in base_model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = nf4.dequantize(nf4.quantize(weight.data), torch.float32)
    adapted, tokens = peft.PeftModel.from_pretrained(base_model, tmp_path / "adapter"), torch.randint(323, (2, 20))
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, rtol=0, atol=1e-5)
    assert not torch.equal(merged.lm_head.weight, load(tmp_path / "base").lm_head.weight)


@pytest.mark.slow
def test_a_users_model_and_loss_are_frozen_with_the_run_and_muon_reshards(new_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("model/gru.py", "loss/focal.py"):
        shutil.copy(REPO / "examples" / path, tmp_path)
    own = "model.custom._target_=gru.build", "model.custom.width=32", "loss.custom._target_=focal.loss", "optim=muon"
    base = *TEN_STEPS, *TEXTS, "train.global_batch=6", "train.device=cpu", "checkpoint.shared.keep_every=6"
    run = new_run(*own, "launcher.procs_per_node=3", base=base).start(until=5)
    (tmp_path / "gru.py").write_text((tmp_path / "gru.py").read_text().replace("norm(x)", "norm(x.flip(1))"))
    (tmp_path / "focal.py").unlink()
    run.signal(1, signal.SIGKILL)
    curve, tensors = run.finish().curve(), run.tensors()
    assert_took_the_fifth_step_twice_with_the_same_bits(run)
    assert "momentum/blocks.0.gru.weight_hh_l0" in tensors and "exp_avg/head.weight" in tensors

    assert "depend on later tokens" in keepstep("resume", run.path, "--update-code", code=2)
    assert "never change" in keepstep("resume", run.path, "optim=adamw", code=2)
    keepstep("resume", run.path, "--step", 6, "parallel=fsdp", "launcher.procs_per_node=2")
    assert run.rows()[-1]["attempt"] == 3
    torch.testing.assert_close((run.curve(), run.tensors()), (curve, tensors), rtol=0, atol=1e-4)
    assert json.loads(keepstep("eval", run.path, "--json").splitlines()[-1])["val_loss"] == run.curve()[10]["val_loss"]
    keepstep("export", run.path, "out")
    monkeypatch.syspath_prepend(run.folder.code)
    model = building.module(configs.read(run.folder), is_real=lambda _: True)
    model.load_state_dict(load_file("out/model.safetensors"))
    assert torch.equal(model.head.weight, run.tensors()["model/head.weight"])
