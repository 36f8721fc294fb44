"""Runs functions on real gloo ranks. They are forked from one server, so torch is imported only once."""

import functools
import itertools
import multiprocessing
import os
import pickle
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from keepstep.launch.submit import compose
from keepstep.trainer.config import Parallel
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.evaluation import evaluate
from keepstep.trainer.model.loss import IGNORE
from keepstep.trainer.parallel import engines
from keepstep.trainer.parallel.native import NativeEngine
from keepstep.trainer.restore import first_weights, load_frozen
from keepstep.trainer.setup.resolve import resolve
from keepstep.world import World
from tests.harness import SMALL

# Sizes that two and four tensor ranks divide, and three shards do not. Five layers make uneven stages.
SHAPE = *SMALL, "model.n_layers=5", "model.ffn_dim=44", "data.val_fraction=0.03", "optim.grad_clip=0.8"
SHAPE += ("optim.eps=1e-6",)  # Adam magnifies the rounding of a gradient near eps by lr / eps
ALONE = World(0, 1, torch.device("cpu"))
GPT = "model.family=gpt2 model.n_kv_heads=4 model.tie_embeddings=true"

os.environ["DS_ACCELERATOR"] = "cpu"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [__name__, *(f"keepstep.trainer.parallel.{name}" for name in ("mesh", "pipeline", "zero3", "fp8"))]
)


def configure(overrides, ranks=1, base=SHAPE):
    return resolve(compose.compose([*base, *overrides.split(), f"launcher.procs_per_node={ranks}"])[0][0])


def on_ranks(ranks, function, *args):
    """What `function(world, *args)` returns on each."""
    with tempfile.TemporaryDirectory() as folder:
        call = pickle.dumps((function, args))
        processes = [_FORKS.Process(target=_rank, args=(folder, rank, ranks, call)) for rank in range(ranks)]
        for process in processes:
            process.start()
        try:
            waiting = {process.sentinel: process for process in processes}
            while waiting:
                ended = multiprocessing.connection.wait(list(waiting), 600)
                assert ended, "the ranks hang"
                for process in map(waiting.pop, ended):
                    process.join()
                    assert process.exitcode == 0, "".join(path.read_text() for path in Path(folder).glob("*.txt"))
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def _rank(folder, rank, ranks, call):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # gloo's threads stall less on crowded cores
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    try:
        function, args = pickle.loads(call)
        Path(folder, str(rank)).write_bytes(pickle.dumps(function(World(rank, ranks, torch.device("cpu")), *args)))
        dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.txt").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def fresh(world, config):
    engine = engines.build(config, world)
    load_frozen(config, engine), first_weights(config, engine.state())
    engine.restored(0)
    return engine


def first_gradients(config):
    """In this process: the engine, its first batch, that one's mean loss, and each weight's gradient."""
    engine, batch = NativeEngine(config, ALONE), Batches(config, ALONE).batch(0, 0)
    load_frozen(config, engine), first_weights(config, engine.state())
    engine.restored(0)
    loss = engine.backward(batch) / batch.tokens
    return engine, batch, loss, {name: weight.grad for name, weight in engine.model.weights().items()}


def trace_only():
    """All of compiling but the C++, which takes a minute."""
    torch.compile = functools.partial(torch.compile, backend="aot_eager")


def _masked(batch):
    """Masks by a sequence's own tokens, so in the same way on any rank: some in part, and some altogether."""
    keep = (batch.inputs[..., :1] % 4 > 0) & (torch.arange(batch.inputs.shape[-1]) < batch.inputs[..., 1:2] % 20)
    return batch.targets.masked_fill(~keep, IGNORE)


def _train(world, config, steps, rate, uneven, prepare):
    if prepare:
        prepare()
    engine, data, curve = fresh(world, config), Batches(config, world), []
    alone = Batches(replace(config, parallel=Parallel()), World(0, 1, world.device))
    for step, batch in enumerate(itertools.islice(data.training(0), steps)):
        if uneven:
            tokens = (_masked(alone.batch(batch.samples.start, 0)) != IGNORE).sum()
            batch = replace(batch, targets=_masked(batch), tokens=int(tokens))
        if step == 1:  # neither may leave a trace
            engine.backward(batch), engine.discard(), evaluate(engine, data, world)
        loss = world.sum_over_ranks(engine.backward(batch))[0] / batch.tokens
        curve.append((loss, float(engine.update(rate))))
    return curve, evaluate(engine, data, world), [(p.name, p.shape, p.box, p.tensor.clone()) for p in engine.state()]


def train(overrides, ranks=1, steps=10, rate=1e-3, uneven=True, prepare=None, base=SHAPE):
    """Each step's loss and gradient norm, the held-out loss, and the whole state at the end."""
    return _joined(on_ranks(ranks, _train, configure(overrides, ranks, base), steps, rate, uneven, prepare))


def train_each(configs, steps=3, rate=1e-3, uneven=True, prepare=None):
    """`train` for several configs, on the same ranks, which then import what they need only once."""
    by_rank = on_ranks(configs[0].ranks, _train_each, configs, steps, rate, uneven, prepare)
    return [_joined(results) for results in zip(*by_rank, strict=True)]


def _train_each(world, configs, *options):
    return [_train(world, config, *options) for config in configs]


def _joined(results):
    state = {}
    for name, shape, box, tensor in (piece for *_, pieces in results for piece in pieces):
        place = state.setdefault(name, torch.full(shape, torch.nan))[tuple(map(slice, box.offset, box.end))]
        assert place.isnan().all(), f"{name} has two owners"
        place.copy_(tensor)
    assert all(result[:2] == results[0][:2] for result in results)
    return torch.tensor(results[0][0]), results[0][1]["val_loss"], state
