"""Each example runs as its README gives it, and leaves what the README says."""

import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from keepstep import load_checkpoint
from tests.examples import follow
from tests.harness import whole_rows

pytestmark = pytest.mark.examples


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs an example, changes into its folder, and returns what it printed."""

    def run(name):
        printed = follow(name, tmp_path)
        monkeypatch.chdir(tmp_path / name)
        return printed

    return run


def events(run, kind):
    return [event for event in whole_rows(Path("runs", run, "events.jsonl")) if event["kind"] == kind]


def learned(run, steps, loss_below):
    """Checks that a run has finished these steps, and that its loss has fallen below a bound. Returns their rows."""
    by_step = {row["step"]: row for row in whole_rows(Path("runs", run, "metrics.jsonl"))}
    assert events(run, "finished") and list(by_step) == list(range(1, steps + 1))
    assert by_step[steps]["loss"] < loss_below < by_step[1]["loss"]
    return list(by_step.values())


def assert_is_mean(export, *checkpoints):
    """Checks that an export has the mean of these checkpoints' weights. Names may differ by transformers' prefix."""
    exported = {name.removeprefix("model."): weight for name, weight in load_file(export).items()}
    states = [load_checkpoint(checkpoint)["model"] for checkpoint in checkpoints]
    mean = {name.removeprefix("model."): sum(state[name] for state in states) / len(states) for name in states[0]}
    torch.testing.assert_close(exported, mean, rtol=1e-6, atol=1e-7)


def test_pretrain_is_extended_reported_exported_and_planned(example):
    printed = example("pretrain")
    assert "40 of 40" in printed and "keepstep run model=llama3-8b" in printed
    learned("first", steps=40, loss_below=3.7)
    assert [event["step"] for event in events("first", "resume") + events("first", "config_changed")] == [30, 30]
    assert "<dd>40 of 40</dd>" in Path("report.html").read_text()
    assert_is_mean("model/model.safetensors", "runs/first")


@pytest.mark.slow
def test_campaign_ramps_changes_its_mix_survives_a_kill_and_averages_a_branch(example):
    assert "averaged with steps" in example("campaign")
    rows = learned("main", steps=206, loss_below=3)
    assert [(row["global_batch"], row["stage"]) for row in (rows[0], rows[-1])] == [(8, 0), (16, 1)]
    assert len(events("main", "restart")) == 1
    annealed = whole_rows(Path("runs/annealed/metrics.jsonl"))
    assert annealed[0]["loss"] < 3 and (annealed[-1]["step"], annealed[-1]["lr"]) == (30, 0)
    assert {key for row in annealed for key in row if key.startswith("loss/")} == {"loss/code"}
    assert_is_mean("model/model.safetensors", *(f"runs/annealed/checkpoints/step-{step:08d}" for step in (10, 20, 30)))


@pytest.mark.slow
def test_finetune_learns_its_answer(example):
    printed = example("finetune")
    assert printed.rstrip().endswith("I am Pilot, the help desk of the Heron cluster.<|im_end|>")


@pytest.mark.slow
def test_sweep_trains_each_rate_and_compares_them(example):
    printed = example("sweep")
    for rate in (0.0003, 0.001, 0.003):
        name = f"optim.lr={rate}"
        rows = learned(f"rates/{name}", steps=30, loss_below=4.7)
        assert max(row["lr"] for row in rows) == pytest.approx(rate)
        assert name in printed and name in Path("rates.html").read_text()


@pytest.mark.slow
def test_optimizer_resumes_with_lions_state(example):
    assert "step 30" in example("optimizer")
    learned("lion", steps=30, loss_below=4.7)
    assert [event["step"] for event in events("lion", "resume")] == [20]
    assert load_checkpoint("runs/lion").keys() == {"model", "momentum"}


@pytest.mark.slow
def test_transformers_trains_and_exports_a_mixture(example):
    assert "experts/max_load" in example("transformers")
    rows = learned("mixture", steps=20, loss_below=5)
    assert all(row["experts/min_load"] <= 1 <= row["experts/max_load"] for row in rows)
    exported, trained = load_file("exported/model.safetensors"), load_checkpoint("runs/mixture")["model"]
    assert sum(map(torch.numel, exported.values())) == sum(map(torch.numel, trained.values()))
    assert torch.equal(exported["lm_head.weight"], trained["lm_head.weight"])


@pytest.mark.slow
def test_model_trains_and_exports_the_users_module(example):
    assert "model.safetensors" in example("model")
    learned("gru", steps=20, loss_below=5)
    assert load_file("exported/model.safetensors")["blocks.0.gru.weight_hh_l0"].shape == (3 * 64, 64)
    assert_is_mean("exported/model.safetensors", "runs/gru")


@pytest.mark.slow
def test_loss_trains_with_the_users_function(example):
    assert "step 20" in example("loss")
    rows = learned("focal", steps=20, loss_below=4)
    assert rows[-1]["val_loss"] < 4.2
    loss = yaml.safe_load(Path("runs/focal/config.yaml").read_text())["loss"]
    assert (loss["custom"], loss["z_weight"]) == ({"_target_": "focal.loss", "gamma": 2}, 1e-4)


@pytest.mark.slow
def test_groups_trains_with_muon_and_with_a_wider_model(example):
    assert "step 10" in example("groups")
    learned("muon", steps=20, loss_below=3.5)
    learned("wide", steps=10, loss_below=4.6)
    state = load_checkpoint("runs/muon")
    assert "layers.0.self_attn.q_norm.weight" in state["exp_avg"]
    assert "layers.0.self_attn.q_proj.weight" in state["model"].keys() - state["exp_avg"].keys()
    assert load_checkpoint("runs/wide")["model"]["embed_tokens.weight"].shape[1] == 256


def test_script_learns_and_saves_its_own_checkpoint(example):
    printed = example("script")
    assert float(printed.rpartition("step 100  loss")[2].split()[0]) < 1
    assert torch.load("checkpoint.pt")["step"] == 100 and events("script", "finished")


def test_attach_learns_and_saves_the_scripts_state(example):
    assert "3.bias" in example("attach")
    learned("attached", steps=96, loss_below=1)
    optimizer = load_checkpoint("runs/attached")["optimizer"]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {96}


@pytest.mark.slow
def test_huggingface_trains_with_trainer_trl_and_accelerate(example):
    assert "adapter_model.safetensors" in example("huggingface")
    assert learned("pretrain", steps=40, loss_below=3.5)[-1]["val_loss"] < 3.7
    assert_is_mean("weights/model.safetensors", "runs/pretrain")

    saved, adapter = load_checkpoint("runs/dpo")["model"], load_file("adapter/adapter_model.safetensors")
    torch.testing.assert_close({name.replace(".default", ""): weight for name, weight in saved.items()}, adapter)
    assert all(weight.any() for weight in adapter.values())  # each lora_B starts at zero

    learned("loop", steps=48, loss_below=1.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lightning", "deepspeed"])
def test_a_framework_learns_and_its_model_is_exported(example, name):
    example(name)
    learned("sum", steps=48, loss_below=2)
    assert sum(map(torch.numel, load_file("weights/model.safetensors").values())) == 8 * 32 + 32 + 32 + 1


def test_kubernetes_prints_a_job_with_the_clusters_settings(example):
    job = yaml.safe_load(example("kubernetes"))["spec"]
    assert (job["completionMode"], job["parallelism"]) == ("Indexed", 3)  # two nodes and a spare
    (container,) = job["template"]["spec"]["containers"]
    assert container["image"] == "registry.example.com/keepstep:latest"
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert {"name": "shared", "mountPath": "/shared"} in container["volumeMounts"]


def test_site_plans_and_prints_a_script_with_the_sites_settings(example):
    printed = example("site")
    assert "16 x h100, in 2 nodes, and 1 spare" in printed
    for option in ("partition=gpu", "account=ml", "gpus-per-node=h100:8", "nodes=3", "time=720", "exclusive"):
        assert f"#SBATCH --{option}\n" in printed


@pytest.mark.slow
def test_the_scores_of_lm_evaluation_harness_reach_the_report(tmp_path, monkeypatch):
    (packages,) = Path(sys.prefix).glob("lm-eval/lib/*/site-packages")  # from `make .venv/lm-eval`
    monkeypatch.setenv("PYTHONPATH", str(packages))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "Recorded the scores of step 20" in follow("evaluate", tmp_path)
    assert "<td>toy/acc</td><td>20</td>" in (tmp_path / "evaluate/scored.html").read_text()
