"""Indexes and checks the safetensors files of a Hugging Face model folder, by their headers. It needs no torch."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from keepstep.errors import UserError
from keepstep.run import files, storage
from keepstep.trainer.config.shape import Model
from keepstep.trainer.model import hf

_BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")
_SAMPLE = 2**12
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Entry(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class Stored:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}  # by name, less the prefix that some files leave out
        for name in file_names(folder):
            self._read_header(folder / name)

    def find(self, place: hf.Place) -> Entry:
        return self.entries[self._name_of(place)]

    def head(self, shape: Model) -> Entry:
        return self.find(hf.place(shape, f"{shape.tables[-1]}.weight"))

    def _name_of(self, place: hf.Place) -> str:
        name = _without_prefix(place.name)
        return "lm_head.weight" if place.may_be_head and name not in self.entries else name

    def fingerprint(self) -> str:
        """A hash of each tensor's name, shape and first bytes. It is quick to compute, and any training changes it."""
        digest = xxhash.xxh3_64()
        for name, entry in sorted(self.entries.items()):
            digest.update(f"{name} {entry.dtype} {entry.shape}".encode() + _sample(entry, entry.start))
        return digest.hexdigest()

    def check(self, shape: Model) -> None:
        source_rows = files.read_json(self.folder / "config.json").get("vocab_size", 0)
        unused = {name: entry for name, entry in self.entries.items() if not _BUFFERS.fullmatch(name)}
        for name, (rows, *rest) in shape.tensors.items():
            place = hf.place(shape, name)
            if self._name_of(place) not in self.entries:
                raise UserError(f"{self.folder} lacks the weight {place.name}.")
            entry, wanted = self.find(place), place.stored_shape((rows, *rest))
            if name.removesuffix(".weight") in shape.tables and entry.shape[:1] < (rows,) and rows > source_rows > 0:
                wanted = (source_rows, *rest)  # the remaining rows are for added tokens
            if entry.shape != wanted or entry.dtype not in _DTYPES:
                raise UserError(f"{entry.file}: {entry.name} is {entry.dtype} {entry.shape}, not floats of {wanted}.")
            unused.pop(self._name_of(place), None)
        if head := unused.pop("lm_head.weight", None):
            check_tied([head, self.find(hf.place(shape, "embed_tokens.weight"))])
        if unused:
            raise UserError(f"{self.folder} has the weight {min(unused)}, which our {shape.family} has no place for.")

    def _read_header(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                start = 8 + int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(start - 8, 10**8)))
            header.pop("__metadata__", None)
            for name, tensor in header.items():
                first, end = (start + offset for offset in tensor["data_offsets"])
                self.entries[_without_prefix(name)] = Entry(
                    path, name, tensor["dtype"], tuple(tensor["shape"]), first, end
                )
                if end > path.stat().st_size:
                    raise ValueError("it is cut short")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not a complete safetensors file ({error}). Download it again.") from None


def check_tied(entries: Sequence[Entry]) -> None:
    """Refuses stored copies of one tied weight that do not begin and end with the same bytes."""
    if len(entries) > 1 and len({_sample(e, e.start) + _sample(e, e.end - _SAMPLE) for e in entries}) > 1:
        raise UserError(
            f"{entries[0].file.parent} has tie_word_embeddings, but its {entries[0].name.removesuffix('.weight')} "
            f"differs from its {entries[1].name.removesuffix('.weight')}. Set that to false in its config.json."
        )


def description_hash(folder: Path) -> str:
    """A hash of the files that define the model's computation: config.json, and any Python code."""
    names = ["config.json", *sorted(name for name in storage.names(folder) if name.endswith(".py"))]
    return xxhash.xxh3_64_hexdigest(b"".join((folder / name).read_bytes() for name in names))


def rows(entry: Entry, numbers: Iterable[int]) -> NDArray[np.float32]:
    """Some rows of a matrix, in fp32."""
    size, found = (entry.end - entry.start) // entry.shape[0], []
    with entry.file.open("rb") as file:
        for number in numbers:
            file.seek(entry.start + number * size)
            found.append(np.frombuffer(file.read(size), _DTYPES[entry.dtype]))
    if entry.dtype == "BF16":  # the upper half of an fp32
        return (np.array(found, np.uint32) << 16).view(np.float32)
    return np.array(found, np.float32)


def file_names(folder: Path) -> list[str]:
    if index := files.read_json(folder / "model.safetensors.index.json"):
        return sorted(set(index["weight_map"].values()))
    if not storage.exists(folder / "model.safetensors"):
        raise UserError(f"{folder} has no model.safetensors. Pickled weights are not read: save with transformers 5.")
    return ["model.safetensors"]


def _without_prefix(name: str) -> str:
    return name.removeprefix("transformer.").removeprefix("model.")


def _sample(entry: Entry, start: int) -> bytes:
    with entry.file.open("rb") as file:
        file.seek(start := max(start, entry.start))
        return file.read(min(_SAMPLE, entry.end - start))
