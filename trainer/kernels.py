"""Carries what torch has compiled to a spare, or to the next job's nodes. torch's own cache stays on each node."""

from contextlib import suppress

import torch

from trainer import files
from trainer.config import Config
from trainer.folder import RunFolder
from trainer.parallel.world import World
from trainer.wire import background


class Kernels:
    """It is only a cache, so no failure of it is an error."""

    def __init__(self, config: Config, run: RunFolder, world: World) -> None:
        gpu = world.device.index  # its number is in the compiler's keys, so each of the last node's has a file
        self._path = run.compiled / f"{torch.__version__}-{'cpu' if gpu is None else f'gpu{gpu}'}.bin"
        compiles = config.train.compiles(world.device.type == "cuda")
        self._writes = compiles and world.size - world.rank <= config.resolved.procs_per_node
        if compiles:
            with suppress(OSError):
                torch.compiler.load_cache_artifacts(self._path.read_bytes())

    def keep(self) -> None:
        """Call it after each step. It acts after the first, if that had to compile: of what a process saves
        several times, torch loads only the last part."""
        writes, self._writes = self._writes, False
        missed = writes and torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
        if missed and (saved := torch.compiler.save_cache_artifacts()):
            background(self._write, saved[0])

    def _write(self, content: bytes) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            files.replace(self._path, content)
