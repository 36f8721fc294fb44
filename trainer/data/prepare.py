"""Tokenizes files once, into a cache folder that is named after their contents and the tokenizer."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from trainer import files
from trainer.data import sources, tokens
from trainer.data.tokenizer import Tokenizer
from trainer.errors import UserError

SHARD_TOKENS = 2**28
_BATCH = 2**21  # characters given to the tokenizer at once


def fingerprint(paths: list[Path], tokenizer: Tokenizer) -> str:
    digest = xxhash.xxh3_128(f"{tokens.FORMAT} {tokenizer.fingerprint}".encode())
    for path in paths:
        with path.open("rb") as file:
            contents = hashlib.file_digest(file, cast(Any, xxhash.xxh3_128))
        digest.update(contents.digest() + bytes([sources.is_jsonl(path)]))
    return digest.hexdigest()


def prepare(paths: list[Path], tokenizer: Tokenizer, folder: Path) -> None:
    """The folder appears by one rename, so launches may race, and a kill leaves nothing that is used."""
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
        count = 0
        for ids in _encode(paths, tokenizer):
            while len(ids):
                room = SHARD_TOKENS - count % SHARD_TOKENS
                with (draft / tokens.shard_name(count // SHARD_TOKENS)).open("ab") as shard:
                    shard.write(ids[:room].astype(dtype).data)
                count, ids = count + len(ids[:room]), ids[room:]
        if not count:
            raise UserError(f"{paths[0]} is empty: it holds no text. Give a file with text to train on.")
        tokenizer.save(draft / "tokenizer")
        about = {"vocab_size": tokenizer.vocab_size, "bos": tokenizer.bos, "eos": tokenizer.eos}
        meta = {"format": tokens.FORMAT, "tokens": count, "dtype": dtype, "shard_tokens": SHARD_TOKENS}
        (draft / "meta.json").write_text(json.dumps(meta | about))
        for path in draft.rglob("*"):
            files.sync(path)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _encode(paths: list[Path], tokenizer: Tokenizer) -> Iterator[NDArray[np.uint32]]:
    starts = True
    for batch in _batches(paths):
        pieces: list[Any] = []
        for ids, (_, ends) in zip(tokenizer.encode([text for text, _ in batch]), batch, strict=True):
            pieces += [[tokenizer.bos] * (starts and tokenizer.bos is not None), ids, [tokenizer.eos] * ends]
            starts = ends
        yield np.concatenate(pieces, dtype=np.uint32, casting="unsafe")


def _batches(paths: list[Path]) -> Iterator[list[tuple[str, bool]]]:
    batch, size = [], 0
    for path in paths:
        for part in sources.parts(path):
            batch.append(part)
            size += len(part[0])
            if size >= _BATCH:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
