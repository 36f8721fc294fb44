"""Whole runs on a real GPU, which several ranks share. The most important come first."""

import functools
import signal

import pytest
import torch

from keepstep.launch.records import configs
from tests import null_gpu, saboteurs
from tests.gpu.values import assert_close
from tests.harness import REPO, SMALL, STEPS, TEXT, Run, keepstep
from tests.models import fine_tuning

pytestmark = pytest.mark.gpu

SHAPE = *SMALL, "model.dim=256", "model.ffn_dim=512", "data.seq_len=64"  # the kernels need multiples of 128
ON_A_GPU = "train.device=cuda", "launcher.share_gpus=true", "checkpoint.memory.every=1"
ON_GPUS = *SHAPE, *ON_A_GPU, "train.compile=false", "launcher.procs_per_node=2"
COUNTS_TOKENS = pytest.mark.skipif(null_gpu.IS_ACTIVE, reason="the stand-in cannot count each expert's tokens")


def series(run, key="loss"):
    return torch.tensor([row[key] for row in run.curve().values()])


@functools.cache
def on_cpu(folder):
    return Run(folder / "on-cpu", base=SHAPE).complete()


def assert_a_kill_changes_no_bit(new_run, *overrides, base):
    """Returns the undisturbed run."""
    straight, run = (new_run(*overrides, base=base) for _ in range(2))
    straight.start()
    run.start(until=4).signal(0, signal.SIGKILL)
    run.finish()
    assert not straight.end().restarts()
    assert [(event["tier"], event["device"]) for event in run.events("resume")] == [("memory", "cuda")]
    assert_close((run.curve(), run.tensors()), (straight.curve(), straight.tensors()), rtol=0, atol=0)
    return straight


def test_with_default_settings_a_kill_changes_no_bit(new_run):
    """On sequences so long, attention's usual kernels sum in any order."""
    shape = "model.dim=512", "model.n_heads=8", "model.n_kv_heads=2", "data.seq_len=2048", "train.global_batch=2"
    work = f"data.path={TEXT}", "data.val_fraction=0", "train.steps=12", "recovery.hang_timeout=1h"
    run = assert_a_kill_changes_no_bit(new_run, *shape, *work, "launcher.procs_per_node=1", base=ON_A_GPU)
    assert configs.read(run.folder).precision.kind == "bf16" and run.events("attention")


def test_a_model_of_transformers_is_killed_and_keeps_its_bits(new_run, tmp_path):
    work = "train.steps=8", "recovery.hang_timeout=1h", "launcher.procs_per_node=1"
    assert_a_kill_changes_no_bit(new_run, *ON_A_GPU, *work, base=fine_tuning(tmp_path, "olmo2"))


def test_the_drill_of_the_trainer_example_passes(tmp_path):
    keys = "launcher.procs_per_node=1", "train.deterministic=true", "recovery.hang_timeout=20s"
    said = keepstep("drill", *keys, "--", REPO / "examples/huggingface/pretrain.py", cwd=tmp_path)
    assert "All attached objects match" in said


@pytest.mark.parametrize(
    ("layout", "tolerance"),
    [
        ("parallel=ddp launcher.procs_per_node=3 recovery.replay_share=0.25", 0.02),
        ("parallel=fsdp precision=fp8 train.compile=true train.recompute=selective", 0.05),
        ("parallel=zero3", 0.02),
        ("parallel.tp=2", 0.02),
        ("parallel.pp=2", 0.02),
        ("parallel.cp=2", 0.02),
    ],
)
def test_in_each_layout_a_kill_changes_no_bit_and_the_loss_is_that_of_a_cpu(new_run, common, layout, tolerance):
    run = assert_a_kill_changes_no_bit(new_run, *layout.split(), base=ON_GPUS)
    assert_close(series(run), series(on_cpu(common)), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("family", "work", "layout"),
    [
        ("qwen3_moe", "", "parallel=fsdp"),
        pytest.param("qwen3_moe", "", "parallel.ep=2", marks=COUNTS_TOKENS),
        pytest.param("gpt_oss", "", "parallel=fsdp parallel.ep=2", marks=COUNTS_TOKENS),
        ("llama", "adapter=lora", "parallel.tp=2 precision=fp8 precision.min_width=16"),
    ],
)
def test_a_mixture_or_an_adapter_keeps_its_bits_and_has_the_loss_of_a_cpu(new_run, tmp_path, family, work, layout):
    base = *fine_tuning(tmp_path, family), *work.split(), "train.steps=8", "recovery.hang_timeout=1h"
    on_gpus = *ON_A_GPU, "train.compile=false", "launcher.procs_per_node=2", *layout.split()
    run = assert_a_kill_changes_no_bit(new_run, *on_gpus, base=base)
    assert_close(series(run), series(new_run(base=base).complete()), rtol=0.05, atol=0)


def test_healthy_gpus_pass_the_check(tmp_path):
    assert "GPUs are healthy" in keepstep("check", "train.device=cuda", cwd=tmp_path)


def test_healthy_gpus_pass_the_test_that_follows_an_error(new_run):
    run = new_run(base=ON_GPUS)
    run.plant(saboteurs.at_a_step("(step, rank) == (6, 0) and once()", "raise RuntimeError('CUDA unknown error')"))
    run.complete()
    assert "Those that failed: {}" in run.output
    assert not run.events("node_excluded") and max(run.curve()) == STEPS


def test_in_fp32_the_loss_is_that_of_a_cpu(new_run, common):
    """The first comparison that fails tells whether the forward pass, the backward pass or the update differs."""
    run, reference = new_run("precision=fp32", base=ON_GPUS).complete(), on_cpu(common)
    assert not run.restarts(), run.output
    for key in ("loss", "grad_norm"):
        assert_close(series(run, key)[0], series(reference, key)[0], rtol=1e-4, atol=0)
    assert_close(series(run), series(reference), rtol=0.002, atol=0)


@pytest.mark.parametrize(("kind", "tolerance"), [("mxfp8", 0.05), ("nvfp4", 0.1)])
def test_in_a_block_scaled_format_the_loss_is_near_that_of_a_cpu(new_run, common, kind, tolerance):
    run = new_run("parallel=fsdp", f"precision={kind}", base=ON_GPUS).complete()
    assert not run.restarts()
    assert_close(series(run), series(on_cpu(common)), rtol=tolerance, atol=0)
