"""Each layout against one rank, on real gloo ranks, with uneven token counts and fully masked micro-batches."""

import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore

from keepstep.checkpoint.boxes import Box, covers, stretch
from keepstep.launch.submit import compose
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.parallel.mesh import Mesh
from keepstep.trainer.setup import resolve
from keepstep.world import World
from tests.ranks import GPT, configure, fresh, on_ranks, trace_only, train

alone = functools.cache(train)
UNCLIPPED = "optim.grad_clip=0"
TWO_PASSES = "train.global_batch=8 model.n_layers=3"


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        ("model.n_layers=2", 3, "parallel=ddp train.micro_batch=1"),
        (UNCLIPPED, 3, "parallel=fsdp train.recompute=full"),
        ("", 4, "parallel=hsdp parallel.shards=2 train.micro_batch=3"),
        ("model.n_layers=2", 4, "parallel=ddp parallel.tp=2 train.recompute=selective"),
        (UNCLIPPED, 2, "parallel.pp=2 parallel.schedule=interleaved train.micro_batch=3 train.recompute=selective"),
        (GPT, 3, "parallel.pp=3 train.micro_batch=4"),
        (f"{UNCLIPPED} model.n_layers=2", 3, "parallel=zero3 train.micro_batch=2"),
        (GPT, 2, "parallel=zero3 parallel.offload_optimizer=true train.recompute=selective"),
        (
            "model.n_layers=2 loss.z_weight=0.01",
            4,
            "parallel=fsdp parallel.tp=2 parallel.cp=2 train.recompute=selective",
        ),
        (f"{GPT} {TWO_PASSES}", 8, "parallel=fsdp parallel.tp=2 parallel.pp=2 train.micro_batch=2"),
    ],
)
def test_a_layout_takes_the_steps_of_one_rank(model, ranks, layout):
    ours, reference = train(f"{model} {layout}", ranks), alone(model)
    torch.testing.assert_close(ours, reference, rtol=0, atol=1e-5)
    assert reference[0][:, 1].max() > 0.8  # so it was clipped, where that is on


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.tp=2 train.recompute=full", "parallel=zero3 train.recompute=selective"])
def test_compiled_blocks_take_the_same_steps(layout):
    ours = train(f"{layout} train.compile=true model.n_layers=2", 2, steps=3, prepare=trace_only)
    torch.testing.assert_close(ours, alone("model.n_layers=2", steps=3), rtol=0, atol=1e-5)


@pytest.mark.parametrize("layout", ["parallel=ddp", pytest.param("parallel=fsdp", marks=pytest.mark.slow)])
def test_compiled_bf16_tracks_fp32(layout):
    ours = train(f"{layout} precision=bf16 train.compile=true model.n_layers=2", 2, steps=3, prepare=trace_only)
    torch.testing.assert_close(ours[0], alone("model.n_layers=2", steps=3)[0], rtol=0.02, atol=0)


def _saved_bytes(world, configs):
    found = []
    for config in configs:
        engine, batch = fresh(world, config), Batches(config, world).batch(0, 0)
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = engine.model(*next(iter(batch)))
        found.append(sum(event.self_cpu_memory_usage for event in profile.key_averages()))
        del loss
    return found


def test_recomputing_holds_less():
    configs = [configure(f"train.recompute={how}") for how in ("none", "selective", "full")]
    none, selective, full = on_ranks(1, _saved_bytes, configs)[0]
    assert none > 2 * selective > 3 * full


def _gathered(world, config):

    engine, storages, counts = fresh(world, config), [], []

    def look(block, _):
        storages.append(StorageWeakRef(block.mlp.up_proj.weight.untyped_storage()))
        counts.append(sum(not storage.expired() for storage in storages))

    counts.append(sum(p.numel() for p in engine.model.parameters()))
    for block in engine.model.blocks:
        block.register_forward_pre_hook(look)
    for _ in range(3):
        engine.backward(Batches(config, world).batch(0, 0)), engine.update(0)
    return counts


def test_zero3_never_holds_the_model():
    for at_start, *blocks in on_ranks(2, _gathered, configure("parallel=zero3", 2)):
        assert at_start == 0 and blocks == [1] * 15


def _origin(world, config):
    engine, batch = fresh(world, config), Batches(config, world).batch(0, 0)
    if world.rank == 1:
        engine.model.blocks[0].register_forward_hook(lambda module, args, out: out * math.nan)
    engine.meters.watch_gradients()
    groups = dist.distributed_c10d._world.pg_map
    assert len(groups) > 1 and all(group._get_backend(world.device).options._timeout.days == 7 for group in groups)
    engine.backward(batch)
    return math.isnan(engine.discard()), engine.meters.produced_bad


def test_a_nan_in_a_pipeline_is_traced_to_its_stage():
    assert on_ranks(3, _origin, configure("parallel.pp=3", 3)) == [(True, False), (True, True), (True, False)]


def _owned(_, config, ranks):
    """What these ranks own, with no memory behind it."""
    dist.destroy_process_group()
    owned = []
    for rank in ranks:
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=config.ranks)
        holdings = Mesh(config, World(rank, config.ranks, torch.device("cpu"))).holdings()
        assert all(h.weight.is_meta and h.weight.shape == h.box.size for h in holdings)
        owned.append({h.name: (tuple(h.parameter.shape), h.owned) for h in holdings})
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    return owned


@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [
        ("+recipe=llama3-8b-fp8", 8),
        ("+recipe=llama3-70b-fsdp-tp", 64),
        ("+recipe=llama3-70b-fsdp-tp model=llama2-70b parallel=hsdp parallel.shards=4", 64),
        ("+recipe=llama3-405b-3d", 512),
        ("+recipe=mlperf-gpt3", 512),
    ],
)
def test_a_large_model_shards_at_its_real_world_size(overrides, ranks):
    config = resolve.without_data(compose.compose([*overrides.split(), "train.compile=false"])[0][0])
    assert config.ranks == ranks
    for owned in on_ranks(1, _owned, config, (ranks - 1,) if config.parallel.pp == 1 else (0, ranks - 1))[0]:
        share = sum(box.volume for _, box in owned.values())
        assert share == pytest.approx(config.model.parameters / ranks, rel=0.1)


def test_a_flat_stretch_is_three_boxes_at_most():

    for cuts in ((0, 3, 4, 30, 35), (0, 0, 6, 22, 35)):
        parts = [stretch((5, 7), *pair) for pair in itertools.pairwise(cuts)]
        assert covers([box for part in parts for box in part], Box.whole((5, 7))) and max(map(len, parts)) == 3


def test_a_flat_stretch_of_a_stack_of_matrices_is_its_boxes_in_order():
    values = torch.arange(60).view(3, 4, 5)
    for start, end in itertools.combinations(range(0, 61, 3), 2):
        parts = [values[box.within(Box.whole(values.shape))].flatten() for box in stretch(values.shape, start, end)]
        assert torch.cat(parts).tolist() == list(range(start, end))
