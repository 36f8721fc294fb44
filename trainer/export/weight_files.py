"""Writes a model's weights as transformers stores them: in one safetensors file, or in several with an index."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from keepstep.trainer.config.shape import Shapes

SHARD_VALUES = 10**9  # the most values in one file, and so in memory at once


def write(folder: Path, shapes: Shapes, tensors_of: Callable[[Shapes], dict[str, Tensor]]) -> None:
    """`tensors_of` is called with the part of `shapes` that goes into each file, and returns that file's tensors."""
    files = list(_split(shapes))
    weight_map, size = dict[str, str](), 0
    for number, file_shapes in enumerate(files, 1):
        tensors = tensors_of(file_shapes)
        part = f"-{number:05d}-of-{len(files):05d}" if len(files) > 1 else ""
        save_file(tensors, folder / f"model{part}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, f"model{part}.safetensors")
        size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(files) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _split(tensors: Shapes) -> Iterator[Shapes]:
    """The tensors of each file. A block is never split, since Hugging Face may fuse several of its tensors."""
    shard: Shapes = {}
    for _, group in itertools.groupby(tensors.items(), lambda named: re.sub(r"(\.\d+)\..*", r"\1", named[0])):
        shapes = dict(group)
        if shard and sum(map(math.prod, (shard | shapes).values())) > SHARD_VALUES:
            yield shard
            shard = {}
        shard |= shapes
    yield shard
