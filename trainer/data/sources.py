"""Reads users' files as documents of text."""

import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import UserError

MAX_LINE = 2**26  # characters in a JSONL row
_BLOCK = 2**16  # characters of a text file that are tokenized at once
_JSONL = {".jsonl", ".ndjson", ".json"}
_UNREAD = {".arrow", ".bin", ".bz2", ".csv", ".gz", ".idx", ".parquet", ".tsv", ".xz", ".zip", ".zst"}
_UNDECODED = re.compile("[\ud800-\udfff\0]")


def find(path: str | None) -> list[Path]:
    """The files behind `data.path`. Without one: the top-level modules of the standard library."""
    if path is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    file = Path(path)
    if not file.exists():
        raise UserError(f"{path} does not exist. Give the path of a text or JSONL file.")
    if not file.is_file():
        raise UserError(f"{path} is not a regular file. Give the path of one text or JSONL file.")
    if file.suffix.lower() in _UNREAD:
        raise UserError(f"{path}: {file.suffix} files cannot be read. Convert it to plain text or JSONL.")
    return [file]


def is_jsonl(path: Path) -> bool:
    return path.suffix.lower() in _JSONL


def parts(path: Path) -> Iterator[tuple[str, bool]]:
    """Text, and whether a document ends with it. A JSONL row is a document, and so is a whole text file."""
    return _rows(path) if is_jsonl(path) else _blocks(path)


def _lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Numbered lines. One that is longer than `limit` comes in pieces."""
    number = 1
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while line := file.readline(limit):
            if _UNDECODED.search(line):
                raise UserError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
            yield number, line
            number += line.endswith("\n")


def _blocks(path: Path) -> Iterator[tuple[str, bool]]:
    text, blank = "", True
    for _, line in _lines(path, _BLOCK):
        if len(text) > _BLOCK:
            # Before the space between two words, a cut does not change the tokens of a byte-level BPE.
            word = re.match(r".*\S(?= \S)", text, re.DOTALL)
            cut = word.end() if word else len(text)
            yield text[:cut], False
            text = text[cut:]
        text += line
        blank = blank and line.isspace()
    if not blank:
        yield text.removesuffix("\n") + "\n", True


def _rows(path: Path) -> Iterator[tuple[str, bool]]:
    for number, line in _lines(path, MAX_LINE + 1):
        try:
            text = _text_of(line)
        except ValueError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
        if text:
            yield text, True


def _text_of(line: str) -> str:
    form = 'Each line must be one object, like {"text": "..."}.'
    if len(line) > MAX_LINE:
        raise ValueError(f"the row is longer than {MAX_LINE:,} characters. Split it.")
    if line.isspace():
        return ""
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at column {error.pos + 1} ({error.msg}). {form}") from None
    except RecursionError:
        raise ValueError(f"the row is nested too deeply. {form}") from None
    if not isinstance(row, dict):
        raise ValueError(f"the row is not an object. {form}")
    keys = ["text"] if "text" in row else [key for key in row if key.strip().lower() == "text"]
    if len(keys) != 1:
        raise ValueError(f'the row has no "text" (its keys: {", ".join(row)[:200] or "none"}). {form}')
    text = row[keys[0]]
    if not isinstance(text, str):
        raise ValueError(f'"text" is {json.dumps(text)[:40]}, not a string. {form}')
    if re.search("[\ud800-\udfff]", text):
        raise ValueError('"text" holds half of a surrogate pair. Remove the lone \\ud800-\\udfff escape.')
    return text
