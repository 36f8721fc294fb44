"""Loads a pretrained model's weights. The files are memory-mapped, so a rank reads only the shards that it holds."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from keepstep.checkpoint.shards import TensorShard
from keepstep.errors import UserError
from keepstep.run import storage
from keepstep.trainer.config import Model
from keepstep.trainer.model import frozen_fp8, hf, nf4
from keepstep.trainer.model.stored import Entry, Stored

_BLOCK = 4096  # rows that are summed at once


def read(files: Stored, model: Model, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Yields these weights of our decoder, by our names and in our layout."""
    for name in names:
        place = hf.place(model, name)
        yield name, place.view(mapped(files.find(place)))


def copy_into(shard: TensorShard, whole: Tensor) -> None:
    """Copies a shard's part of a weight into it. A shard of uint8 gets it in NF4, and one of int8 in FP8."""
    index = tuple(map(slice, shard.box.offset, shard.box.end))
    if shard.tensor.dtype == torch.uint8:
        columns = slice(nf4.row_width(index[1].start), nf4.row_width(index[1].stop))
        shard.tensor.copy_(nf4.quantize(whole[index[0], columns].to(shard.tensor.device)))
    elif shard.tensor.dtype == torch.int8 or shard.name.endswith(frozen_fp8.SCALE):
        codes, scales = frozen_fp8.quantize(whole[index[0]].to(shard.tensor.device))
        shard.tensor.copy_(codes[:, index[1]] if shard.tensor.dtype == torch.int8 else scales)
    elif shard.shape[0] > len(whole):
        _copy_into_grown(shard, whole, index)
    else:
        shard.tensor.copy_(whole[index])


def _copy_into_grown(shard: TensorShard, whole: Tensor, index: tuple[slice, ...]) -> None:
    """Fills a shard of an embedding or a head that has added tokens.

    Their rows start as the mean of the stored rows, as in transformers.
    """
    stored_rows = whole[index]
    shard.tensor[: len(stored_rows)] = stored_rows
    if len(stored_rows) < len(shard.tensor):
        total = torch.stack([block.double().sum(0) for block in whole.split(_BLOCK)]).sum(0)
        shard.tensor[len(stored_rows) :] = (total / len(whole))[index[1:]].float()


def open_files(model: Model, folder: Path, waiter: storage.Waiter | None) -> Stored:
    """Reads the headers of the source's files. Refuses a local folder whose weights have changed.

    A `waiter` retries only this, since reading the weights is slow even on healthy storage. An error while reading the
    weights restarts the worker.
    """

    def unchanged() -> Stored:
        stored = Stored(folder)
        if model.source == str(folder) and not str(model.revision).endswith(stored.fingerprint()):
            raise UserError(f"The weights in {folder} have changed since the run began")
        return stored

    return waiter.retry(f"reading {folder}", unchanged, final=storage.MISTAKES) if waiter else unchanged()


def mapped(entry: Entry) -> Tensor:
    """A stored tensor, memory-mapped. Only the parts that are used are read, and dropping it releases their pages."""
    with safe_open(entry.file, "pt") as file:
        tensor: Tensor = file.get_tensor(entry.name)
        return tensor
