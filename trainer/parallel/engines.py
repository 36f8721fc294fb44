"""Builds the engine that a config asks for, and imports only the modules that it needs."""

import importlib
import logging
import os
from collections.abc import Callable

import torch

from keepstep.trainer.config import Config
from keepstep.trainer.external import building
from keepstep.trainer.model import attention_kernel
from keepstep.trainer.parallel.engine import Engine
from keepstep.trainer.parallel.native import NativeEngine, needs_mesh
from keepstep.world import World, use_deterministic_kernels

_COMPILER = "torch._inductor.compile_fx", "torch._inductor.select_algorithm"


def build(config: Config, world: World) -> Engine:
    kind: Callable[[Config, World], Engine] = NativeEngine
    if config.parallel.kind == "zero3":
        os.environ["DS_ACCELERATOR"] = world.device.type
        from keepstep.trainer.parallel.zero3 import Zero3Engine

        kind = Zero3Engine
    if config.model.is_external and world.device.type == "cpu":
        # With several threads, the gradient of an index operation (as in a mixture of experts) is summed in a
        # nondeterministic order.
        use_deterministic_kernels(warn_only=True)
    engine = kind(config, world)
    world.wait_forever()
    return engine


def preload(config: Config) -> None:
    """Imports in the fork server what each worker would import on first use."""
    on_gpus, zero3 = config.train.device != "cpu" and torch.cuda.is_available(), config.parallel.kind == "zero3"
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpus else "cpu"
    traces = config.train.recompute != "none" or config.optim.custom or config.model.is_external
    wanted = {
        "torch._dynamo": needs_mesh(config) or config.precision.is_narrow or traces or on_gpus,
        **dict.fromkeys(_COMPILER, config.train.compiles(on_gpus)),
        "keepstep.trainer.parallel.mesh": needs_mesh(config) and not zero3,
        "keepstep.trainer.parallel.pipeline": config.parallel.pp > 1,
        "keepstep.trainer.parallel.zero3": zero3,
        "torchao": config.precision.is_narrow and config.train.compiles(on_gpus),
        "keepstep.trainer.parallel.fp8": config.precision.kind == "fp8",
        attention_kernel.CUDNN_MODULE: on_gpus and config.train.attention == "cudnn",
    }
    logging.disable(logging.WARNING)  # torchao complains of each optional kernel that it lacks
    try:
        for module in filter(wanted.get, wanted):
            importlib.import_module(module)
        if config.model.implementation == "transformers":
            building.preload(config)
    finally:
        logging.disable(logging.NOTSET)
