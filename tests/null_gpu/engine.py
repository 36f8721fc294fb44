"""Steps the built-in engine on the stand-in, as one rank of a world of any size, and says what it asked of the GPU."""

import json
import math
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist

from keepstep import world as worlds
from keepstep.launch.submit import compose
from keepstep.trainer.config import Resolved, dims
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.external import survey
from keepstep.trainer.parallel import engines, experts
from tests import null_gpu

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "torch._inductor.compile_fx", "keepstep.trainer.parallel.mesh"])
_MOST_PASSES = 2  # a further micro-batch takes no more memory, except in a pipeline


@dataclass
class Steps:
    host_syncs: int  # in the third step
    operators: set[str]  # that it ran
    update_kernels: set[str]  # the compiler's, in its update
    communicators: int
    peak_bytes: int  # that torch's allocator has held
    first_step_seconds: float
    late_graphs: int  # compiled after the first step
    graph_cache: dict[str, int]  # AOTAutograd's hits, misses and bypasses

    @property
    def fuses_attention(self):
        return any(name in operator for operator in self.operators for name in ("flash_att", "efficient_att", "flex"))


def configure(overrides, ranks=None):
    """With no data, tokenizer or weights, since those of a recipe cannot be had."""
    config = compose.compose(["train.device=cuda", *overrides.split()])[0][0]
    ranks = ranks or config.launcher.nodes * config.launcher.gpus
    positions = config.model.max_positions or (config.data.seq_len if config.model.gpt else None)
    return replace(
        config,
        model=replace(config.model, vocab_size=config.model.vocab_size or 257, max_positions=positions),
        launcher=replace(config.launcher, nodes=max(1, ranks // 8)),
        resolved=Resolved(procs_per_node=min(8, ranks)),
    )


def with_settings(config, settings):
    """For a model of transformers with this config.json."""
    model = replace(config.model, vocab_size=settings.get("vocab_size", 257))
    config = replace(config, model=model, resolved=replace(config.resolved, transformers_config=json.dumps(settings)))
    return replace(config, resolved=replace(config.resolved, survey=survey.take(config)[0]))


def expected_syncs(config):
    """The host syncs of a step. keepstep has one, and DeepSpeed adds its own."""
    if config.parallel.ep > 1:  # one for each layer in each forward pass. The later micro-batches are routed ahead.
        passes = min(dims.passes(config, config.ranks), _MOST_PASSES)
        return 1 + config.resolved.survey.sizes["n_layers"] * (2 * passes - 1)
    if config.parallel.kind != "zero3":
        return 1
    if config.parallel.offload_optimizer:
        return 16
    # DeepSpeed updates a rank's weights in groups of up to a billion. Those that do not decay are one group more.
    groups = math.ceil(config.parameters / config.ranks / 1e9) + 1
    return 1 + 3 * groups


def steps(config, rank=0, packed=False, **variables):
    """In a new process, as after a restart. `variables` are added to its environment."""
    with ProcessPoolExecutor(1, _FORKS) as process:
        return process.submit(_steps, config, rank, packed, variables).result()


class _LoneStore(dist.Store):
    """Has whatever another rank would have put there."""

    def set(self, key, value):
        pass

    def get(self, key):
        return bytes(128)  # the size of NCCL's id

    def add(self, key, value):
        return value

    def clone(self):
        return self


def _steps(config, rank, packed, variables):
    os.environ.update(variables, NULL_GPU_ALONE="1", TORCH_NCCL_RANKS_PER_ROOT="65536")
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # else it polls the store
    device = worlds.take_device("cuda", rank % 8, config.is_deterministic)
    store = _LoneStore()  # torch keeps no reference to its Python half
    dist.init_process_group("nccl", store=store, rank=rank, world_size=config.ranks)
    world = worlds.World(rank, config.ranks, device)
    experts.read_sizes = partial(_even_sizes, config, experts.read_sizes)
    engine = engines.build(config, world)
    engine.restored(0)
    batch = _batch(config, device, packed)

    def step():
        loss = engine.backward(batch)
        world.sum_over_ranks(loss, engine.update(1e-3), [0.0])
        engine.meters.stopwatch.lap()

    compiler, began = torch._dynamo.utils.counters, time.perf_counter()
    step()
    seconds, first_graphs = time.perf_counter() - began, compiler["stats"]["unique_graphs"]
    step()
    syncs = null_gpu.counters()["host_syncs"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
        syncs = null_gpu.counters()["host_syncs"] - syncs
    late_graphs, graph_cache = compiler["stats"]["unique_graphs"] - first_graphs, dict(compiler["aot_autograd"])
    engine.backward(batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as update:
        engine.update(1e-3)
    engine.evaluate(batch)
    return Steps(
        host_syncs=syncs,
        operators=_operators(profile),
        update_kernels={name for name in _operators(update) if name.startswith("triton")},
        communicators=null_gpu.counters()["communicators"],
        peak_bytes=torch.cuda.max_memory_reserved(),
        first_step_seconds=seconds,
        late_graphs=late_graphs,
        graph_cache=graph_cache,
    )


def _even_sizes(config, read_sizes, sizes):
    """The stand-in computes no counts, so every rank gets its share of the rows."""
    rows = dims.micro_batch(config) * config.data.seq_len * config.resolved.survey.experts_per_token
    return [[rows // len(each)] * len(each) for each in read_sizes(sizes)]


def _operators(profile):
    return {event.name() for event in profile.profiler.kineto_results.events()}


def _batch(config, device, packed):
    passes = dims.passes(config, dims.ParallelDims.of(config).data)
    shape = passes if config.parallel.pp > 1 else min(passes, _MOST_PASSES), dims.micro_batch(config)
    inputs, targets, positions, noise = torch.zeros(4, *shape, config.data.seq_len, dtype=torch.long, device=device)
    return Batch(
        inputs, targets, inputs.numel(), range(1), positions if packed else None, noise if config.draws_noise else None
    )
