"""The byte tokenizer and Hugging Face's, behind one small interface."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from keepstep.errors import UserError
from keepstep.run import storage
from keepstep.trainer import tokenizer_files
from keepstep.trainer.data.chat import plain_template

_PLAIN_PROBE = "The 2 fords were dry,\nand we went on."
_FEWEST_TOKENS = 16


class Tokenizer(Protocol):
    fingerprint: str
    vocab_size: int
    bos: int | None  # put before each document
    eos: int  # put after each document

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]: ...

    def for_chat(self) -> Any:
        """The tokenizer as a transformers object, with a chat template."""

    def save(self, folder: Path, chat: bool = False) -> None:
        """Writes files that transformers' AutoTokenizer loads. With `chat`, they include `for_chat`'s template."""


def load(
    name: str, template_file: str | None = None, saved: Path | None = None, added_tokens: Sequence[str] = ()
) -> Tokenizer:
    """Loads a tokenizer. Its chat template is `template_file`, else the one in the folder `saved`, else its own."""
    file = Path(template_file) if template_file else None
    if not file and saved and storage.exists(saved / "chat_template.jinja"):
        file = saved / "chat_template.jinja"
    try:
        template = file.read_text("utf-8-sig") if file else None
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"data.chat_template={file} cannot be read: {error}") from None
    if name == "bytes" and added_tokens:
        raise UserError("data.added_tokens needs a Hugging Face tokenizer. Set data.tokenizer.")
    return Bytes(template) if name == "bytes" else Pretrained(name, template, added_tokens)


def decoder(name: str, saved: Path) -> Callable[[Sequence[int]], str]:
    """A function from ids to text, with special tokens, for the tokenizer `name` that is in the folder `saved`."""
    if name == "bytes":  # the saved tokenizer would garble a whole text that is cut in the middle of a character
        return lambda ids: b"".join(map(_byte_of, ids)).decode(errors="replace")
    import tokenizers

    loaded = tokenizers.Tokenizer.from_str(storage.retry_briefly((saved / "tokenizer.json").read_bytes).decode())
    return partial(loaded.decode, skip_special_tokens=False)


def _byte_of(token: int) -> bytes:
    return bytes([token]) if token < Bytes.eos else b"<|endoftext|>"


class Bytes:
    """A token for each byte of UTF-8, with the byte's value as its id, and one to end a document."""

    fingerprint = "bytes"
    vocab_size = 257
    bos: int | None = None
    eos = 256

    def __init__(self, template: str | None = None) -> None:
        self._template = template

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def for_chat(self) -> Any:
        return self._wrapped.for_chat()

    @cached_property
    def _wrapped(self) -> "Pretrained":
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder, "bytes"))
            return Pretrained(f"{folder}/bytes", self._template)

    def save(self, folder: Path, chat: bool = False) -> None:
        if chat:
            return self._wrapped.save(folder, chat)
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
    def __init__(self, name: str, template: str | None = None, added_tokens: Sequence[str] = ()) -> None:
        if name.startswith(("/", ".", "~")) and not os.path.isdir(name):
            raise UserError(f"data.tokenizer={name} is not a folder.")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        self._name = name
        try:
            self._tokenizer, self._is_as_published = _from_pretrained(name)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # the hub, its HTTP client and each file parser raise their own exception types
            raise UserError(
                f"data.tokenizer={name} cannot be loaded: {str(error).strip().partition(chr(10))[0]}\n"
                "Give data.tokenizer=bytes, a name on the Hugging Face hub, or a folder with a tokenizer.json."
            ) from None
        if (
            self._backend.get_vocab_size() < _FEWEST_TOKENS
        ):  # transformers makes an empty tokenizer for a folder with only a model
            raise UserError(f"{name} has no tokenizer. Give data.tokenizer.")
        if self._tokenizer.eos_token_id is None:
            raise UserError(f"data.tokenizer={name} has no end-of-text token. Use a causal model's tokenizer.")
        if added_tokens:
            self._tokenizer.add_tokens(list(added_tokens), special_tokens=True)
            self._is_as_published = False
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.eos: int = self._tokenizer.eos_token_id
        bos = self._tokenizer.bos_token_id
        self.bos: int | None = bos if self._backend.encode("a").ids[:1] == [bos] else None
        self._own_template = self._tokenizer.chat_template
        self._template = template or self._own_template or plain_template(self.bos is not None)
        self.fingerprint = xxhash.xxh3_128_hexdigest(f"{self.bos} {self.eos} {self._backend.to_str()}".encode())

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def for_chat(self) -> Any:
        self._tokenizer.chat_template = self._template
        return self._tokenizer

    def save(self, folder: Path, chat: bool = False) -> None:
        """Copies the tokenizer's own files, if they give the same tokenizer by themselves. Else writes it anew."""
        template = self._template if chat else self._own_template
        self._tokenizer.chat_template = template
        if self._is_as_published and tokenizer_files.copy(self._name, folder):
            if template != self._own_template:
                tokenizer_files.set_template(folder, template)
            if Pretrained(str(folder)).fingerprint == self.fingerprint:  # a copy can differ without the model's config
                return
            shutil.rmtree(folder)
        tokenizer_files.write(self._tokenizer, folder)


def _from_pretrained(name: str) -> tuple[Any, bool]:
    """Loads a tokenizer. Also returns whether it is the one that AutoTokenizer gives.

    For some classes, transformers builds its own tokenizer around the vocabulary, and the result may lose text.
    tokenizer.json is then used directly, if it does better.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(loaded) < _FEWEST_TOKENS or (returned := _round_trip(loaded)) == _PLAIN_PROBE:
        return loaded, True
    as_saved = PreTrainedTokenizerFast.from_pretrained(name)
    if _round_trip(as_saved) == _PLAIN_PROBE:
        problem = f"As AutoTokenizer loads it, {name} turns {_PLAIN_PROBE!r} into {returned!r}."
        print(f"Warning: {problem} Its tokenizer.json is used as it stands.", file=sys.stderr)
        return as_saved, False
    print(f"Warning: data.tokenizer={name} loses text. It turns {_PLAIN_PROBE!r} into {returned!r}.", file=sys.stderr)
    return loaded, True


def _round_trip(loaded: Any) -> str:
    backend = loaded.backend_tokenizer
    try:
        return str(backend.decode(backend.encode(_PLAIN_PROBE, add_special_tokens=False).ids)).removeprefix(" ")
    except Exception as error:  # tokenizers raises no narrower type, as when it lacks a token for unknown text
        return f"an error: {error}"
