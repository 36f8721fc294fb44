"""What the built-in trainer's workers run: its engine, session and loop."""

import math
from functools import partial

import torch

import keepstep.worker.main
from keepstep.launch.config import saving
from keepstep.protocol import messages
from keepstep.protocol.channel import Channel
from keepstep.protocol.client import AgentClient
from keepstep.run.folder import RunFolder
from keepstep.session import Session, WorkerContext
from keepstep.trainer import loop, restore
from keepstep.trainer.config import Config
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.evaluation import Evaluator
from keepstep.trainer.kernels import Kernels
from keepstep.trainer.model import attention_kernel
from keepstep.trainer.parallel import engines, precision
from keepstep.trainer.parallel.engine import Engine


def preload(run: RunFolder, config: Config) -> None:
    engines.preload(config)


def main(channel: Channel, run: RunFolder, config: Config) -> None:
    work = keepstep.worker.main.Loop(partial(_train, config), partial(_report_device, config))
    shares_gpus = config.launcher.share_gpus and config.launcher.kind == "local"
    program = keepstep.worker.main.Program(work, config.device, config.is_deterministic, shares_gpus)
    keepstep.worker.main.main(channel, run, program)


def _train(config: Config, worker: WorkerContext) -> None:
    world = worker.world
    flight_record = worker.run.logs / f"nccl-attempt-{worker.start.attempt}-rank-{world.rank:05d}.json"
    position = worker.client.locate = partial(world.position, flight_record, config.parallel.pp > 1)
    engine = engines.build(config, world)
    # The host runs ahead of its GPU, so only the GPU's progress shows which rank is stuck.
    if world.device.type == "cuda" and config.parallel.pp == 1:
        worker.client.locate = lambda: [*position(), engine.meters.stopwatch.reached()]
    restore.load_frozen(config, engine, worker.client.waiter)
    if config.resolved.eval_only:
        return _evaluate_only(config, engine, worker)
    with_regions = config.parallel.tp * config.parallel.pp * config.parallel.ep > 1
    settings = saving.settings(config, _state_values(config, engine), with_regions=with_regions)
    session = Session(worker, engine, settings, engine.meters.stopwatch)
    initialize = partial(restore.initial_state, config, worker.run, worker.client.waiter)
    data = Batches(config, world, worker.client.waiter)
    # Load the cached kernels first, since restoring may compile.
    kernels = Kernels(config.train, config.resolved.procs_per_node, worker.run, world, worker.placement.kernels)
    own_state = restore.OwnState(config, engine, data, worker)
    session.restore(initialize, own_state.load)
    session.checkpoints.loaded_slot, own_state.slot = own_state.slot, None
    loop.train(config, engine, session, data, kernels)


def _state_values(config: Config, engine: Engine) -> int:
    """The number of values in a checkpoint, over all ranks."""
    biases = sum(math.prod(shard.shape) for shard in engine.routers.state())
    if not config.optim.custom:
        return config.checkpoint_bytes // 4 + biases
    kinds = {shard.name.partition("/")[0] for shard in engine.state()}  # the weights, and the optimizer's moments
    return len(kinds) * config.trained_parameters + biases


def _evaluate_only(config: Config, engine: Engine, worker: WorkerContext) -> None:
    """For `keepstep eval`: evaluates the checkpoint of run.init_from, and saves nothing."""
    client = worker.client
    parent = restore.parent_state(config, worker.run, client.waiter, engine.state(), with_optimizer=False)
    engine.restored(0)
    client.send(messages.StateLoaded(tiers=[], problems=[]))
    client.mark("evaluation")
    losses = Evaluator(config, engine, Batches(config, worker.world, client.waiter), worker).evaluate(parent.step)
    if worker.world.rank == 0:
        client.event("evaluated", f"Evaluated step {parent.step}.", losses=losses)
    client.finish(messages.TrainingDone(step=0, final=True, target_met=None))


def _report_device(config: Config, client: AgentClient, device: torch.device) -> None:
    """Logs events about the device, precision and attention kernel, where they may surprise the user."""
    on_gpu = device.type == "cuda"
    gpus, workers = torch.cuda.device_count(), config.resolved.procs_per_node
    if on_gpu and gpus > workers and config.launcher.kind != "local":
        client.event("warning", f"A node has {gpus} GPUs, and uses {workers}. See launcher.gpus_per_node.")
    if on_gpu:
        _report_gpu_kernels(config, client, device)
    if config.precision.is_narrow:
        emulated = bool(precision.why_emulated(config, device))
        client.event("precision", precision.describe(config, device), emulated=emulated)


def _report_gpu_kernels(config: Config, client: AgentClient, device: torch.device) -> None:
    has_bf16, is_fp32 = torch.cuda.is_bf16_supported(including_emulation=False), config.precision.kind == "fp32"
    if has_bf16 and is_fp32:
        text = "precision=fp32 leaves the GPU's tensor cores idle, so matmuls take many times as long."
        client.event("warning", f"{text} Try precision=bf16.")
    if not (has_bf16 or is_fp32):
        text = f"The {torch.cuda.get_device_name(device)} only emulates BF16, which is slow."
        client.event("warning", f"{text} Try precision=fp32.")
    kernel = attention_kernel.choose(config, device)
    if kernel != "sdpa" or config.train.attention:
        text = f"Attention over unpacked sequences uses {attention_kernel.NAMES[kernel]}."
        client.event("attention", text, kernel=kernel)
