"""Replays on real ranks, in each kind of layout. Each rank, or tensor group, stands for a node."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from keepstep.checkpoint.progress import Progress
from keepstep.launch.drill.flip import flip_low_bits
from keepstep.launch.recovery import mismatches
from keepstep.trainer.corruption import CorruptionDetector
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.parallel import checksums
from tests.ranks import ALONE, configure, fresh, on_ranks


def detector_of(config, engine, world, sent):
    client = SimpleNamespace(send=sent.append, mark=lambda _: None)
    client.event = lambda kind, text: sent.append(text)
    start = SimpleNamespace(disputed_step=None, last_saves={"memory": (0, 0)}, restarts=0, trusted_step=0)
    worker = SimpleNamespace(client=client, start=start)
    session = SimpleNamespace(world=world, worker=worker, progress=Progress(), step=0, checkpoints=SimpleNamespace())
    detector = CorruptionDetector(config, engine, Batches(config, world), session, last_step=9)
    detector._stop_when_told = lambda: None  # so that one start of the ranks serves several faults
    return detector


def three_steps(world, config, wrong_rank, block=-1):
    """A clean step, one with a wrong output, and one with a wrong gradient. Returns the reports."""
    engine, sent = fresh(world, config), []
    detector, data = detector_of(config, engine, world, sent), Batches(config, world)
    block = engine.model.blocks[block]

    def spoil_gradient(_, __, out):
        if torch.is_grad_enabled():
            (out[0] if isinstance(out, tuple) else out).register_hook(lambda gradient: gradient * 1.01)

    for step, fault in enumerate((None, flip_low_bits, spoil_gradient), 1):
        batch = data.batch(12 * step, 0)
        hook = block.register_forward_hook(fault) if fault and world.rank == wrong_rank else None
        with detector.checking(step, batch):
            engine.backward(batch)
        if fault is None:
            engine.update(1e-3)
        if hook:
            hook.remove()
    return sent


def assert_finds_only_the_wrong_node(overrides, ranks, per_node, wrong_rank):
    config = configure(f"recovery.replay_share=1 model.n_layers=4 {overrides}", ranks)
    config = replace(config, launcher=replace(config.launcher, nodes=ranks // per_node))
    config = replace(config, resolved=replace(config.resolved, procs_per_node=per_node))
    reports, names = on_ranks(ranks, three_steps, config, wrong_rank)[0], "abcdef"
    findings = [mismatches.judge(mismatches.by_node(report.checksums, names, per_node), 3) for report in reports]
    assert [(report.step, report.trusted_step) for report in reports] == [(2, 0), (3, 0)]
    assert [list(finding.wrong) for finding in findings] == [[names[wrong_rank // per_node]]] * 2


@pytest.mark.parametrize(
    ("overrides", "ranks", "per_node", "wrong_rank"),
    [
        ("parallel=zero3 precision=bf16 train.micro_batch=2", 3, 1, 2),
        ("parallel=fsdp parallel.pp=2 parallel.schedule=interleaved", 6, 1, 1),
        ("parallel.tp=2 train.recompute=full", 6, 2, 3),
    ],
)
def test_a_replay_passes_a_clean_step_and_names_the_node_that_is_wrong(overrides, ranks, per_node, wrong_rank):
    assert_finds_only_the_wrong_node(overrides, ranks, per_node, wrong_rank)


def with_other_threads(world, config):
    torch.set_num_threads(1 + world.rank)
    return three_steps(world, config, wrong_rank=1)


def test_ranks_that_may_round_differently_are_not_compared():
    (text,), _ = on_ranks(2, with_other_threads, configure("recovery.replay_share=1", 2))
    assert "rank 1 computes on another kind of device" in text


def test_gpu_kernels_that_are_not_deterministic_are_said_to_be_unchecked():
    config, sent = configure("train.deterministic=false"), []
    detector = detector_of(config, None, replace(ALONE, device=torch.device("cuda")), sent)
    assert "needs train.deterministic=true" in sent[0] and detector.plain() == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_sees_changes_that_a_plain_sum_would_not(dtype):
    values = torch.rand(2**21 + 5, generator=torch.Generator().manual_seed(0)).to(dtype)
    swapped, nudged = values.clone(), values.clone()
    swapped[[0, 2**21]] = values[[2**21, 0]]
    nudged.view(torch.int16)[[2, 4]] += torch.tensor([1, -1], dtype=torch.int16)
    sums = [int(checksums.of([each], values.device)) for each in (values, values.clone(), swapped, nudged)]
    assert sums[0] == sums[1] and len(set(sums)) == 3
