"""The format of one rank's checkpoint file: a safetensors file whose header is also the index of its chunks.

A snapshot in memory is the same bytes, so every tier is a plain copy of another.
"""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from keepstep.checkpoint.boxes import Box
from keepstep.errors import CorruptCheckpointError

# A chunk is hashed as a whole, so it is also read as a whole. Small chunks keep resharding from reading much more than
# it needs.
CHUNK_BYTES = 2**22
NO_HASH = "0" * 16
DTYPES = {  # safetensors' name: torch's name, bytes. Format 1 has only F32 and BF16. C32 and C128 are our own names.
    **{"F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)},
    **{"F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1), "F8_E8M0": ("float8_e8m0fnu", 1)},
    **{"F8_E4M3FNUZ": ("float8_e4m3fnuz", 1), "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1), "BOOL": ("bool", 1)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"C{bits}": (f"complex{bits}", bits // 8) for bits in (32, 64, 128)},
}
_MOST_DIMENSIONS = 64  # torch's own limit


class Chunk(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the whole logical tensor
    dtype: str
    box: Box
    start: int  # bytes after the header
    xxh3: str = NO_HASH

    @property
    def bytes(self) -> int:
        return self.box.volume * DTYPES[self.dtype][1]


def lay_out(pieces: Iterable[Chunk]) -> list[Chunk]:
    """Splits shards into chunks of whole rows, and places them back to back, so each shard stays contiguous."""
    chunks, start = [], 0
    for shard in pieces:
        if shard.box.volume:
            (first, *offset), (count, *size) = shard.box
            rows = max(1, CHUNK_BYTES // (shard.bytes // count))
            for row in range(0, count, rows):
                box = Box((first + row, *offset), (min(rows, count - row), *size))
                chunks.append(shard._replace(box=box, start=start))
                start += chunks[-1].bytes
    return chunks


def header(chunks: Sequence[Chunk]) -> bytes:
    """The file's header. Its length does not depend on the hashes, so the data can be placed before they are known."""
    tensors: dict[str, Any] = {}
    index = {}
    for chunk in chunks:
        key = f"{chunk.name}@{','.join(map(str, chunk.box.offset))}"
        span = [chunk.start, chunk.start + chunk.bytes]
        tensors[key] = {"dtype": chunk.dtype, "shape": chunk.box.size, "data_offsets": span}
        index[key] = {"name": chunk.name, "shape": chunk.shape, "offset": chunk.box.offset, "xxh3": chunk.xxh3}
    text = json.dumps({"__metadata__": {"chunks": json.dumps(index)}, **tensors}).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def read_header(data: bytes, file_bytes: int) -> list[Chunk]:
    """Parses a header into its chunks, in file order. They must fill the file exactly and lie inside their tensors."""
    try:
        tensors = json.loads(data[8:])
        chunks, start = [], 0
        for key, entry in json.loads(tensors["__metadata__"]["chunks"]).items():
            box = Box(_naturals(entry["offset"]), _naturals(tensors[key]["shape"]))
            shape, dtype = _naturals(entry["shape"]), tensors[key]["dtype"]
            chunk = Chunk(str(entry["name"]), shape, dtype, box, start, str(entry["xxh3"]))
            if box.overlap(Box.whole(shape)) != box or len(shape) != len(box.size) or math.prod(shape) > 2**48:
                raise ValueError(f"{key} lies outside its tensor")
            if tensors[key]["data_offsets"] != [start, start + chunk.bytes]:
                raise ValueError(f"{key} does not follow the chunk before it")
            chunks.append(chunk)
            start += chunk.bytes
        if len(data) + start != file_bytes:
            raise ValueError("the chunks do not fill the file")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptCheckpointError(f"its index is not valid ({error})") from None
    return chunks


def _naturals(values: Any) -> tuple[int, ...]:
    if not 1 <= len(values) <= _MOST_DIMENSIONS or not all(type(v) is int and v >= 0 for v in values):
        raise ValueError(f"a shape or an offset is not 1 to {_MOST_DIMENSIONS} natural numbers")
    return tuple(values)
