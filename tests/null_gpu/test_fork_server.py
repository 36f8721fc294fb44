"""No import leaves the workers without a GPU, or a healthy node with the blame."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import saboteurs
from tests.harness import REPO, STEPS

pytestmark = pytest.mark.null_gpu

ASKS = """
import torch
from keepstep.worker import gpu_driver

with gpu_driver.answering_without_it():
    properties = torch.cuda.get_device_properties(1)
    answers = torch.cuda.is_available(), torch.cuda.get_device_capability(), properties.multi_processor_count
    assert not gpu_driver.is_started()
    torch.zeros(1, device="cuda:1")
    assert gpu_driver.is_started()
properties = torch.cuda.get_device_properties(1)
assert answers == (torch.cuda.is_available(), torch.cuda.get_device_capability(), properties.multi_processor_count)
assert type(properties).__name__ == "_CudaDeviceProperties"
"""

# The example, with weights that change although no kernel runs. Its state grows in its second epoch, at step 25.
TRAINER = """
import json, sys
print(json.dumps("transformers.trainer" in sys.modules), file=open("preloaded", "a"))
{example}
import transformers

class Move(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        assert torch.are_deterministic_algorithms_enabled() and model.device.type == "cuda"
        weight = model.model.norm.weight.data
        assert weight.cpu()[0] == state.global_step
        weight.copy_(weight.cpu() + 1)

trainer.add_callback(Move())
trainer.train()
"""


def test_questions_about_the_gpu_get_torchs_own_answers_without_the_driver():
    subprocess.run([sys.executable, "-c", ASKS], check=True)


@pytest.mark.slow
def test_after_an_import_that_starts_the_driver_the_workers_are_new_processes(gpu_run):
    run = gpu_run("launcher.procs_per_node=1", "checkpoint.memory.every=1")
    run.plant(saboteurs.at_start("_forkserver", "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)"))
    run.start(until=15).signal(0, signal.SIGKILL)
    run.finish()
    assert run.restarts() == [("crash", "node0")] and max(run.curve()) == STEPS
    assert "each worker is a new process" in run.output and not run.events("node_excluded")


def test_a_trainer_script_restarts_preloaded_and_keeps_its_state_when_that_has_grown(gpu_run, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    example = REPO / "examples/huggingface/pretrain.py"
    source = example.read_text().replace("__file__", repr(str(example))).replace("trainer.train()", "")
    Path("train.py").write_text(TRAINER.format(example=source))
    run = gpu_run(base=())
    run.args += ["launcher.procs_per_node=1", "train.deterministic=true", "checkpoint.memory.every=1", "--", "train.py"]
    run.plant(saboteurs.at_a_step("step == 30 and once()", "os.kill(os.getpid(), 9)"))
    run.complete()
    assert run.restarts() == [("crash", "node0")] and max(run.curve()) == 40
    assert run.resumes()[0][0] > 25 and not run.events("warning")
    assert list(map(json.loads, Path("preloaded").read_text().split())) == [True, True]
    assert "each worker is a new process" not in run.output
