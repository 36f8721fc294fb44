"""Rehearses the two commands for a real GPU, so that none of its minutes is lost to a typo."""

import os
import re
import subprocess

import pytest

from tests.harness import REPO

pytestmark = [pytest.mark.null_gpu, pytest.mark.slow]

SMALL_MODEL = "model.dim=256 model.ffn_dim=1024 model.n_layers=2 model.n_heads=4 model.n_kv_heads=2"
SMALL_WORK = f"{SMALL_MODEL} model.vocab_size=512 data.seq_len=256"  # snapshots take the host's real memory


def make(target):
    variables = {"NULL_GPU_WITHOUT": "pyarrow datasets plotly wandb", "OVERRIDES": SMALL_WORK, "MAKEFLAGS": ""}
    inherited = {name: value for name, value in os.environ.items() if name != "ARGS" and "PYTEST" not in name}
    return subprocess.run(["make", target], cwd=REPO, env=inherited | variables, capture_output=True, text=True)


def test_the_tests_run_through():
    done = make("test-gpu")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_benchmarks_report_each_figure():
    done = make("bench-gpu")
    assert len(re.findall(r"^(ok|MISS) ", done.stdout, re.MULTILINE)) == 10, done.stdout + done.stderr
