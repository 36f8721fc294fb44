"""Reads prepared data: one stream of tokens, cut into memory-mapped shards."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer import files
from trainer.errors import UserError

FORMAT = 1


def shard_name(number: int) -> str:
    return f"tokens-{number:05d}.bin"


class Tokens:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._maps: dict[int, NDArray[Any]] = {}
        try:
            meta = files.read_json(folder / "meta.json")
            stored = sum(shard.stat().st_size for shard in folder.glob("tokens-*.bin"))
            whole = meta["format"] == FORMAT and stored == meta["tokens"] * np.dtype(meta["dtype"]).itemsize
        except (ValueError, KeyError):
            whole = False
        if not whole:
            raise UserError(
                f"The prepared data in {folder} is missing or damaged. data.cache_dir must be visible to "
                "every node. If it is, delete that folder and launch again."
            )
        self.count: int = meta["tokens"]
        self.vocab_size: int = meta["vocab_size"]
        self._dtype: str = meta["dtype"]
        self._shard_tokens: int = meta["shard_tokens"]

    def read(self, start: int, count: int) -> NDArray[Any]:
        number, at = divmod(start, self._shard_tokens)
        if number not in self._maps:
            if len(self._maps) >= 256:  # each map holds a file open
                self._maps.clear()
            self._maps[number] = np.memmap(self._folder / shard_name(number), self._dtype, "r")
        ids = self._maps[number][at : at + count]
        if len(ids) == count:
            return ids
        return np.concatenate([ids, self.read((number + 1) * self._shard_tokens, count - len(ids))])
