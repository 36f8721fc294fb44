"""The byte tokenizer and Hugging Face's, behind one small interface."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from trainer.errors import UserError


class Tokenizer(Protocol):
    fingerprint: str
    vocab_size: int
    bos: int | None  # put before each document
    eos: int  # put after each document

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]: ...

    def save(self, folder: Path) -> None:
        """Writes files that transformers' AutoTokenizer loads."""


def load(name: str) -> Tokenizer:
    return Bytes() if name == "bytes" else Pretrained(name)


class Bytes:
    """A token for each byte of UTF-8, with the byte's value as its id, and one to end a document."""

    fingerprint = "bytes"
    vocab_size = 257
    bos: int | None = None
    eos = 256

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def save(self, folder: Path) -> None:
        import tokenizers

        vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
        tokenizer.decoder = tokenizers.decoders.ByteFallback()
        tokenizer.add_special_tokens(["<|endoftext|>"])
        folder.mkdir()
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))


class Pretrained:
    def __init__(self, name: str) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # the hub, its HTTP client and each file parser have their own types
            raise UserError(
                f"data.tokenizer={name} cannot be loaded: {str(error).strip().partition(chr(10))[0]}\n"
                "Give bytes, a name on the Hugging Face hub, or a folder with a tokenizer.json."
            ) from None
        if self._tokenizer.eos_token_id is None:
            raise UserError(f"data.tokenizer={name} has no end-of-text token. Use a causal model's tokenizer.")
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.eos: int = self._tokenizer.eos_token_id
        bos = self._tokenizer.bos_token_id
        self.bos: int | None = bos if self._backend.encode("a").ids[:1] == [bos] else None
        self.fingerprint = xxhash.xxh3_128_hexdigest(f"{self.bos} {self.eos} {self._backend.to_str()}".encode())

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
