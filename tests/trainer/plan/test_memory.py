"""The memory model against what the trainer allocates."""

import itertools

import pytest
import torch

from keepstep.trainer.data.batches import Batches
from keepstep.trainer.parallel import engines
from keepstep.trainer.plan import memory
from keepstep.trainer.plan.inputs import Layout, Work
from tests import ranks
from tests.harness import TEXT

BASE = f"data.path={TEXT}", "train.device=cpu", "data.seq_len=64", "model.n_heads=4", "model.n_kv_heads=2"
SMALL = "model.dim=128 model.n_layers=3 model.vocab_size=4000"
MEDIUM = "model.dim=256 model.n_layers=6 model.vocab_size=2000"
LARGE = "model.dim=512 model.n_layers=4 model.vocab_size=8000"


def _peak(world, config):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        engine = engines.build(config, world)
        for batch in itertools.islice(Batches(config, world).training(0), 2):
            engine.backward(batch), engine.update(0)
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    return max(itertools.accumulate(size for _, size in events))


def error(overrides, count):
    """Gloo's thread may be the one that frees a collective's buffer: late, and unseen by the profiler.

    That only ever adds to a peak, so with several ranks the least of three counts.
    """
    config = ranks.configure(overrides, count, BASE)
    peaks = [ranks.on_ranks(count, _peak, config) for _ in range(3 if count > 1 else 1)]
    peak = max(min(of_rank) for of_rank in zip(*peaks, strict=True))
    return sum(memory.of(Work(config), Layout.of(config))) / peak - 1


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        (f"{SMALL} train.global_batch=32", 1),
        (f"{MEDIUM} train.global_batch=32 train.micro_batch=16 train.recompute=selective", 1),
        pytest.param(f"{LARGE} train.global_batch=8 parallel=fsdp train.recompute=full", 2, marks=pytest.mark.slow),
    ],
)
def test_it_is_within_a_tenth(overrides, count):
    assert abs(error(overrides, count)) < 0.1
