"""Keeps torch.compile's artifacts in the run folder, so that a spare or the next job's nodes need not compile."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from keepstep.run import files, storage
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Train
from keepstep.utils.threads import background
from keepstep.world import World

log = logging.getLogger(__name__)

_READ_SECONDS = 30


class Kernels:
    """Loads and saves compiled kernels. This is only a cache: if a read or write fails, torch compiles again."""

    def __init__(
        self, train: Train, procs_per_node: int, run: RunFolder, world: World, fetched: Mapping[str, str] | None = None
    ) -> None:
        """`fetched` maps a cache file's name to this node's local copy, if it has one."""
        self._writes = self._loaded = False
        if train.compiles(world.device.type == "cuda"):
            self._path = run.compiled / f"{torch.__version__}-{_target(world.device)}.bin"
            self._writes = world.size - world.rank <= procs_per_node  # the last node's workers
            nearest = Path((fetched or {}).get(self._path.name, self._path))
            try:
                saved = storage.within(_READ_SECONDS, nearest.read_bytes)
                self._loaded = bool(torch.compiler.load_cache_artifacts(saved))
            except FileNotFoundError:  # no attempt has compiled yet
                pass
            except OSError as error:
                log.warning("Compiling again, since %s could not be read: %s", self._path, error)

    def keep(self) -> None:
        """Saves the compiled kernels after the attempt's first step. Call it after each step.

        A later save would hold only the kernels compiled since the first, and torch would load only those.
        """
        writes, self._writes = self._writes, False
        lacking = writes and (not self._loaded or torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"])
        if lacking and (saved := torch.compiler.save_cache_artifacts()):
            background(self._write, saved[0])

    def _write(self, content: bytes) -> None:
        self._path.parent.mkdir(exist_ok=True)
        files.replace(self._path, content)


def _target(device: torch.device) -> str:
    """The device part of the cache file's name.

    torch's cache keys include the GPU's index, so each index has its own file. They omit the CPU's vector width,
    although code compiled for another width would be wrong.
    """
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    return f"gpu{device.index}" if device.type == "cuda" else f"cpu-{pick_vec_isa()}".replace(" ", "-")
