"""Real runs that change their layout, and lose workers in each."""

import json
import signal

import pytest

from tests import saboteurs
from tests.harness import keepstep
from tests.trainer.export.test_decoder import assert_gives_our_logits

MODEL = "model.family=gpt2", "model.n_kv_heads=4", "model.tie_embeddings=true", "model.ffn_dim=44", "train.steps=20"
MODEL += "optim.eps=1e-6", "eval.max_samples=12"
LEGS = [
    "parallel=zero3 launcher.procs_per_node=3",
    "parallel=fsdp parallel.tp=2 launcher.procs_per_node=4",
    "parallel.pp=2 train.micro_batch=6",
    "parallel=fsdp parallel.tp=2 parallel.pp=2 train.micro_batch=3 launcher.nodes=2 launcher.procs_per_node=4",
    "parallel=zero3 parallel.offload_optimizer=true launcher.procs_per_node=2",
]
# Each rank logs the hash of its state after each step, and notes each snapshot that is whole.
HASHES = """
@faults.at("step_computed")
def write_hash(session):
    import xxhash
    digest = xxhash.xxh3_64_hexdigest(b"".join(s.tensor.cpu().numpy().tobytes() for s in session.state.state()))
    with open(RUN / "hashes", "a") as file:
        file.write(f'[{session.step + 1}, {session.world.rank}, {session.worker.start.attempt}, "{digest}"]\\n')

@faults.at("step_begin")
def note_sealed(session):
    for sealed in session.checkpoints._sealing.values():
        sealed.result()
        (RUN / f"sealed-{session.step}-{session.world.rank}").touch()
"""


@pytest.mark.slow
def test_a_run_moves_through_all_layouts_and_survives_a_kill_in_each(new_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "ops"))
    run = new_run(*MODEL, "checkpoint.memory.every=2", "checkpoint.local.every=never", "checkpoint.shared.every=never")
    run.gate(0)
    run.plant(HASHES)
    for leg, layout in enumerate(LEGS):
        (run.path / "hashes").write_text("")
        run.start(*layout.split(), until=4 * leg + 2)
        run.advance(step := 4 * leg + 3)
        ranks = len(run.state()["workers"])
        run.wait(lambda ranks=ranks, step=step: len(list(run.path.glob(f"sealed-{step - 1}-*"))) == ranks)
        run.signal(ranks - 1, signal.SIGKILL)
        run.wait(lambda leg=leg: len(run.events("resume")) == 2 * leg + 1)
        run.wait(lambda step=step: [row["step"] for row in run.rows()].count(step) == 2)
        if leg < len(LEGS) - 1:
            run.process.send_signal(signal.SIGINT)
            run.end()
        else:
            run.finish()
        hashes = [json.loads(line) for line in (run.path / "hashes").read_text().splitlines()]
        replayed = [(rank, attempt, digest) for at, rank, attempt, digest in hashes if at == step]
        assert len(set(replayed)) == 2 * ranks and len({(rank, digest) for rank, _, digest in replayed}) == ranks
        assert run.resumes()[-1] == (step - 1, "memory")
        keepstep("checkpoints", run.path, "--verify")
    run.assert_close(new_run(*MODEL).complete())
    assert not (tmp_path / "ops").exists()  # DeepSpeed has compiled nothing
    keepstep("export", run.path, tmp_path / "out")
    assert_gives_our_logits(run, tmp_path / "out", length=16)


@pytest.mark.slow
def test_a_pipeline_tells_bad_data_from_a_stage_that_lies_and_names_one_that_hangs(new_run):
    run = new_run("parallel.pp=2", "launcher.nodes=2", "launcher.spares=1", "train.micro_batch=6", "train.steps=8")
    nan = "engine.model.blocks[0].register_forward_hook(lambda m, i, out: out * float('nan'))"
    until_replaced = "step > 3 and not (RUN / 'exclusions.json').exists()"
    when = f"rank == 0 and (step == 2 or ({until_replaced}))"
    run.plant(saboteurs.bad_values(when=when, hook=nan))
    run.plant(saboteurs.at_a_step(when="(step, rank) == (6, 1) and once()", then="time.sleep(1e3)"))
    run.complete("recovery.hang_timeout=5s")
    assert run.restarts() == [("anomaly", "node0"), ("anomaly",), *[("anomaly", "node0")] * 2, ("hang", "node1")]
    assert [event["step"] for event in run.events("batch_skipped")] == [2]


@pytest.mark.slow
def test_an_emulated_run_says_so_and_finishes_at_its_target(new_run):
    run = new_run("precision=fp8", "eval.every=2", "eval.target_loss=5.3").complete()
    (met,), losses = run.events("target_reached"), [row["val_loss"] for row in run.rows() if "val_loss" in row]
    assert "It is emulated" in run.output and run.status()["state"] == "finished"
    assert min(losses[:-1]) > 5.3 >= losses[-1] == met["val_loss"] and list(run.checkpoints())[-1] == met["step"] < 30
    assert f"is finished, at step {met['step']}" in keepstep("run", *run.args)


@pytest.mark.slow
def test_nvfp4_survives_a_kill_with_the_same_bits_and_moves_through_mxfp8_and_bf16(new_run):
    """NVFP4 is the format that draws random numbers."""
    keys = "precision=nvfp4", "model.ffn_dim=64", "model.n_kv_heads=4", "parallel=fsdp", "launcher.procs_per_node=2"
    keys += "train.steps=6", "checkpoint.memory.every=1", "eval.max_samples=12"
    straight, run = new_run(*keys).complete(), new_run(*keys)
    run.start(until=4).signal(1, signal.SIGKILL)
    run.finish().assert_same_bits(straight)
    for steps, kind in ((7, "bf16"), (8, "mxfp8")):
        keepstep("resume", run.path, f"precision={kind}", f"train.steps={steps}")
    assert [step for step, _ in run.resumes()[1:]] == [6, 7]
    assert [event["text"].split()[0] for event in run.events("precision")][-2:] == ["NVFP4", "MXFP8"]
    assert run.curve()[8]["loss"] < run.curve()[4]["loss"]
