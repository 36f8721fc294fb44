"""The whole launcher on the stand-in, from the agent to the export."""

import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from keepstep.checkpoint import manifest
from keepstep.checkpoint.boxes import Box
from keepstep.checkpoint.shards import TensorShard
from keepstep.launch.records import configs
from keepstep.trainer.model.init import initialize
from tests import null_gpu, saboteurs
from tests.harness import REPO, STEPS, TEXT, keepstep, whole_rows
from tests.models import fine_tuning

pytestmark = pytest.mark.null_gpu

COUNT = f"""
sys.path.append({str(REPO)!r})

@faults.at("step_begin")
def count(session):
    import json
    from tests import null_gpu
    row = {{"step": session.step, "attempt": session.worker.start.attempt, **null_gpu.counters()}}
    with open(RUN.parent / f"counters-{{session.world.rank}}.jsonl", "a") as file:
        print(json.dumps(row), file=file)
"""

SCRIPT = """
import os, torch, keepstep
import transformers.modeling_utils
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.AdamW(model.parameters())
session = keepstep.attach(model=model, optimizer=optimizer)
for step in range(session.step, 8):
    model(torch.ones(4, 8, device="cuda")).sum().backward()
    optimizer.step()
    session.end_step(loss=1.0)
session.finish()
"""


def warnings(run):
    return [event["text"] for event in run.events("warning")]


def test_the_stand_in_refuses_a_child_of_a_process_that_has_used_it():
    """So a run that works has a fork server that never did."""
    source = "import ctypes, os\nstart = ctypes.CDLL(None).cuInit\nstart(0)\nos.fork() or print(start(0))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "3\n"


def test_a_killed_run_resumes_from_pinned_snapshots_and_exports(gpu_run, tmp_path):
    run = gpu_run("parallel=fsdp", "precision=fp8", "launcher.procs_per_node=2", "checkpoint.memory.every=1")
    run.plant(COUNT)
    run.start(until=15).signal(1, signal.SIGKILL)
    run.finish()
    assert run.restarts() == [("crash", "node0")] and not warnings(run)
    assert [(event["tier"], event["device"]) for event in run.events("resume")] == [("memory", "cuda")]

    rows = [row for row in whole_rows(run.home / "counters-1.jsonl") if row["attempt"] == 1]
    pairs = itertools.pairwise(rows[1:10])  # no evaluation is among them
    assert {after["host_syncs"] - before["host_syncs"] for before, after in pairs} == {1}
    assert rows[-1]["communicators"] == 1
    snapshot = configs.read(run.folder).checkpoint_bytes / 2
    assert rows[-1]["pinned_bytes"] > snapshot > rows[-1]["unpinned_bytes"]

    # No kernel has changed the weights, so the first ones must have come through every copy.
    keepstep("export", run.path, tmp_path / "model")
    exported = safetensors.torch.load_file(tmp_path / "model/model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    shape = tuple(exported.shape)
    first = TensorShard("model/layers.1.mlp.up_proj.weight", shape, Box.whole(shape), torch.empty(shape))
    initialize(first, seed=0, n_layers=2)
    assert torch.equal(exported, first.tensor)


def test_a_script_is_forked_from_a_server_that_has_not_touched_the_driver(gpu_run, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("train.py").write_text(SCRIPT)
    run = gpu_run(base=())
    run.args += ["launcher.procs_per_node=2", "checkpoint.memory.every=1", "--", "train.py"]
    run.plant(saboteurs.at_a_step("(step, rank) == (6, 1) and once()", "os.kill(os.getpid(), 9)"))
    run.complete()
    assert run.restarts() == [("crash", "node0")] and max(run.curve()) == 8
    assert [event["device"] for event in run.events("resume")] == ["cuda"]


def test_a_run_in_fp32_whose_memory_cannot_be_pinned_warns_of_both_and_saves(gpu_run):
    for gpu in (0, 1):
        null_gpu.plant(gpu, pinning_error=1)
    run = gpu_run("precision=fp32", "launcher.procs_per_node=2").complete()
    fp32, unpinned = warnings(run)
    assert "Try precision=bf16" in fp32 and "could not be pinned" in unpinned
    assert STEPS in run.checkpoints() and not run.restarts()


@pytest.mark.slow
def test_training_and_snapshots_go_on_while_later_slots_are_pinned(gpu_run):
    """Only one slot is ever pinned, since the next takes an hour."""
    run = gpu_run("launcher.procs_per_node=1", "checkpoint.memory.every=0.001s")
    run.plant(f"""
        @faults.at("process_start")
        def slow_pinning(role):
            if role == "_forkserver":
                from keepstep.checkpoint.slot import MappedSlot
                pin, pinned = MappedSlot.pin, []
                MappedSlot.pin = lambda *args: (time.sleep(3600 * len(pinned)), pinned.append(pin(*args)))

        @faults.at("step_begin")
        def await_first_slot(session):
            while session.step == {STEPS // 2} and not session.checkpoints._snapshots.is_ready(0):
                time.sleep(0.01)
    """)
    run.start(until=STEPS - 1)
    run.wait(lambda: run.state().get("snapshot"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "parallel=zero3 launcher.procs_per_node=2",
        "parallel=fsdp parallel.tp=2 launcher.procs_per_node=4 eval.prompts=[To] eval.max_new_tokens=2",
        "parallel=hsdp launcher.nodes=2 launcher.procs_per_node=2 precision=nvfp4",
        "parallel.pp=3 model.n_layers=3 model.tie_embeddings=true launcher.procs_per_node=3",
        "parallel=fsdp launcher.procs_per_node=2 train.compile=true precision=mxfp8",
    ],
)
def test_each_layout_is_killed_and_finishes(gpu_run, layout):
    run = gpu_run(*layout.split(), "checkpoint.memory.every=1")
    run.start(until=15).signal(0, signal.SIGKILL)
    run.finish()
    assert [kind for kind, *_ in run.restarts()] == ["crash"] and max(run.curve()) == STEPS
    assert [tier for _, tier in run.resumes()] == ["memory"]


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_the_others_write_their_flight_records(gpu_run):
    run = gpu_run("launcher.procs_per_node=2", "recovery.hang_timeout=20s")
    run.plant(saboteurs.at_a_step("(step, rank) == (6, 1) and once()", "time.sleep(3600)"))
    (restart,) = run.complete().events("restart")
    assert restart["cause"].startswith("Rank 1 on node0 is stuck")
    assert json.loads((run.folder.logs / "nccl-attempt-1-rank-00000.json").read_text())["entries"]


@pytest.mark.slow
def test_steps_are_replayed_only_with_deterministic_kernels(gpu_run):
    run = gpu_run(
        "launcher.procs_per_node=2", "train.steps=4", "train.deterministic=false", "recovery.replay_share=0.5"
    )
    run.complete()
    assert "needs train.deterministic=true" in run.events("unchecked")[0]["text"]
    assert "trusted" not in manifest.read(run.checkpoints()[4]).loop
    keepstep("resume", run.path, "train.steps=8", "train.deterministic=null")
    assert len(run.events("unchecked")) == 1 and manifest.read(run.checkpoints()[8]).loop["trusted"] == 8


def killed_once(run, step):
    run.start(until=step).signal(0, signal.SIGKILL)
    run.finish()
    assert run.restarts() == [("crash", "node0")] and not warnings(run)
    assert [(event["tier"], event["device"]) for event in run.events("resume")] == [("memory", "cuda")]
    assert "each worker is a new process" not in run.output
    return run


def test_by_default_a_run_is_tuned_and_its_restart_compiles_while_it_pins(gpu_run):
    shape = "model.dim=256", "model.ffn_dim=512", "model.n_layers=2", "data.seq_len=512", "train.global_batch=2"
    work = f"data.path={TEXT}", "data.val_fraction=0", "train.steps=6", "launcher.procs_per_node=1"
    run = gpu_run(*shape, *work, "checkpoint.memory.every=1", "recovery.hang_timeout=1h", base=())
    run.plant("""
        @faults.at("process_start")
        def pin_only_once_compiled(role):
            if role == "_forkserver":
                from keepstep.checkpoint.slot import MappedSlot
                from torch._dynamo.utils import counters
                pin = MappedSlot.pin

                def late_pin(*args):
                    while not counters["stats"]["unique_graphs"]:
                        time.sleep(0.01)
                    pin(*args)

                MappedSlot.pin = late_pin

        @faults.at("step_begin")
        def check(session):
            import torch
            assert torch.are_deterministic_algorithms_enabled() and os.environ["NCCL_ALGO"] == "Ring"
            assert not torch.utils.deterministic.fill_uninitialized_memory
            if session.worker.start.resuming:
                graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
                with open(RUN.parent / "graphs", "a") as file:
                    print(graphs, file=file)
    """)
    killed_once(run, 3)
    assert configs.read(run.folder).precision.kind == "bf16" and "trusted" in manifest.read(run.checkpoints()[6]).loop
    assert {event["kernel"] for event in run.events("attention")} == {"flex"}
    at_restore, *later = map(int, (run.home / "graphs").read_text().split())
    assert at_restore == 2  # the block and the loss
    assert set(later) == {5}  # and the update: with a working copy, without, and for the buffer's first gradient


SLOW = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("olmo2", "train.compile=false"),
        pytest.param("olmo2", "", marks=SLOW),
        pytest.param("olmo2", "adapter=qlora", marks=SLOW),
        pytest.param("olmo2", "precision=fp8 optim=muon", marks=SLOW),
        pytest.param("gemma2", "adapter=lora train.compile=false", marks=SLOW),
        pytest.param("mixtral", "optim=muon train.compile=false", marks=SLOW),
        pytest.param("llama", "adapter=lora adapter.tokens=[5]", marks=SLOW),
        pytest.param("llama", "adapter=qlora adapter.dropout=0.1", marks=SLOW),
        pytest.param("llama", "precision=fp8", marks=SLOW),
        pytest.param("llama", "precision=mxfp8 train.compile=false", marks=SLOW),
        pytest.param("llama", "precision=nvfp4 train.compile=false", marks=SLOW),
        pytest.param("gpt2", "optim.custom._target_=torch.optim.SGD optim.custom.momentum=0.9", marks=SLOW),
    ],
)
def test_each_kind_of_model_adapter_precision_and_optimizer_survives_a_kill(gpu_run, tmp_path, family, settings):
    base = [text for text in fine_tuning(tmp_path, family) if not text.startswith(("train.device", "optim.eps"))]
    work = "train.steps=6", "launcher.procs_per_node=1", "checkpoint.memory.every=1", "recovery.hang_timeout=1h"
    assert max(killed_once(gpu_run(*work, *settings.split(), base=base), 3).curve()) == 6


@pytest.mark.slow
def test_a_model_of_ones_own_survives_a_kill(gpu_run, monkeypatch):
    monkeypatch.chdir(REPO / "examples/model")
    work = f"data.path={TEXT}", "train.steps=6", "launcher.procs_per_node=1", "checkpoint.memory.every=1"
    assert max(killed_once(gpu_run("model.custom._target_=gru.build", *work, base=()), 3).curve()) == 6


def test_ranks_share_a_gpu_if_asked_each_as_a_host_of_its_own(gpu_run):
    null_gpu.plant(null_gpu.WHOLE_MACHINE, gpus=1)
    run = gpu_run("parallel=fsdp", "launcher.procs_per_node=2", "train.steps=4")
    assert "Each node has 1 GPUs for 2 workers" in keepstep("run", *run.args, code=2)
    run.args.append("launcher.share_gpus=true")
    note = "(RUN.parent / f\"{os.environ['NCCL_HOSTID']} on {session.world.device}\").touch()"
    run.plant(saboteurs.at_a_step("step == 1", note))
    assert max(run.complete().curve()) == 4 and not run.restarts()
    assert sorted(path.name for path in run.home.glob("rank-*")) == ["rank-0 on cuda:0", "rank-1 on cuda:0"]
