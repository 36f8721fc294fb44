"""Other projects' trainers, each at its own versions, run as examples/tools gives them. See `make test-tools`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.harness import REPO
from tests.scripts.frameworks import ARGS, assert_same_outputs, torchrun, verdicts, with_kills
from tests.scripts.project import torch_bytes

pytestmark = pytest.mark.tools

EXAMPLE = REPO / "examples/tools"
VENV = Path(os.environ.get("KEEPSTEP_TOOL_VENVS", sys.prefix))  # holds those of the tools


@pytest.fixture
def use_venv(tmp_path, monkeypatch):
    """Changes into a copy of the example. After a call, the harness starts that tool's Python."""
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "tools"))
    monkeypatch.setenv("AXOLOTL_DO_NOT_TRACK", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")

    def use(tool):
        if tool != "trl":  # which is in the tests' own
            python = VENV / tool / "bin/python"
            assert python.exists(), f"Run: make .venv/{tool}"
            monkeypatch.setattr(sys, "executable", str(python))

    return use


def command_in_readme(tool):
    (command,) = re.findall(rf"(?m)^keepstep run .*run.dir=runs/{tool} -- (.*)", (EXAMPLE / "README.md").read_text())
    return shlex.split(command)


def killed_run(new_run, command, steps):
    run = new_run()
    run.args = [f"run.dir={run.path}", "train.device=cpu", *ARGS, *command]
    with_kills(run, steps).complete()
    assert len(run.restarts()) == len(steps) and verdicts(run) == {"exact"} and not run.events("warning")
    return run


@pytest.mark.parametrize(
    ("tool", "stock", "weights"),
    [
        ("trl", "-m trl.scripts.sft --config trl.yaml", "model"),
        ("llamafactory", "-m llamafactory.launcher llamafactory.yaml", "adapter_model"),
        ("axolotl", "-m axolotl.cli.train axolotl.yaml", "adapter_model"),
    ],
    ids=["trl", "llamafactory", "axolotl"],
)
def test_a_tool_ends_as_under_torchrun_after_kills_in_mid_epoch(use_venv, new_run, monkeypatch, tool, stock, weights):
    use_venv(tool)
    subprocess.run([sys.executable, "prepare.py"], check=True, timeout=600)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    torchrun(*stock.split())
    Path("trained").rename("stock")

    run = killed_run(new_run, command_in_readme(tool), (4, 10))  # an epoch has 6 steps
    ours, theirs = (load_file(f"{folder}/{weights}.safetensors") for folder in ("trained", "stock"))
    assert torch_bytes(ours) == torch_bytes(theirs)
    assert all(weight.any() for weight in ours.values())  # each lora_B starts at zero
    assert list(run.curve()) == list(range(1, 19))


def test_trl_starts_no_torchrun_and_says_that_its_number_of_processes_has_no_effect(use_venv, new_run):
    subprocess.run([sys.executable, "prepare.py"], check=True, timeout=600)
    run = new_run()
    run.args = [f"run.dir={run.path}", "train.device=cpu", *ARGS, *command_in_readme("trl"), "--nproc_per_node", "4"]
    (warning,) = run.complete().events("warning")
    assert "processes of `trl` (4) has no effect" in warning["text"] and list(run.curve()) == list(range(1, 19))


def test_the_oldest_transformers_ends_as_under_torchrun_after_kills(use_venv, new_run):
    use_venv("llamafactory")
    check = "from importlib.metadata import version; assert version('transformers') == '5.6.0'"
    subprocess.run([sys.executable, "-c", check], check=True)
    shutil.copy(REPO / "tests/scripts/tiny_llm.py", ".")
    torchrun("tiny_llm.py", "trainer", "stock")
    killed_run(new_run, ["tiny_llm.py", "trainer", "killed"], (4, 5, 11, 13))
    assert_same_outputs("killed", "stock")
