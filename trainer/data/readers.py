"""Streams the records of a text, JSON, JSONL, CSV, Parquet or Arrow file, each with its line number for errors."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from keepstep.errors import UserError
from keepstep.run import storage
from keepstep.trainer.data import sources
from keepstep.trainer.data.sources import COMPRESSED, Span, format_of, suffix_of

MAX_RECORD = 2**26  # characters
_BLOCK = 2**16  # characters of a text file that are tokenized at once
_UNDECODED = re.compile("[\ud800-\udfff\0]")
_SPACE = re.compile(r"\s*")
_TOO_LONG = f"the record is longer than {MAX_RECORD:,} characters. Split it."
_NOT_UTF8 = "this is not UTF-8 text, or it holds a NUL byte. Save the file as UTF-8."
_TOO_DEEP = "the record is nested too deeply."
_STRAY_QUOTE = (
    'a cell begins with a quote ("), which joins this line to the next ones, though each looks like a row. '
    'If the quote is text, write the cell as """We go". If the lines belong together, save the file as JSONL.'
)

Records = Iterator[tuple[int, Any]]


class Block(NamedTuple):
    """A plain-text document, or a part of one. The flags say whether it has the document's start and end."""

    text: str
    starts: bool = True
    ends: bool = True


class Doubtful(dict[str, Any]):
    """A record of a CSV file in which a quote has joined lines that each look like a record."""


class FirstRow(dict[str, Any]):
    """The first record of a CSV file. If its columns are not recognised, the header may really be a title line."""

    about_header = ""


class Broken(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def where(span: Span, line: int) -> str:
    """The file and line, for a message. `line` counts from the span's start, and the result from the file's."""
    if (kind := format_of(Path(span.path))) in ("parquet", "arrow"):
        return f"{span.path}, row {line}"
    if kind == "jsonl" and span.start:
        with _open_lines(span.path, 0, span.start) as before:
            line += sum(chunk.count(b"\n") for chunk in iter(lambda: before.read(2**24), b""))
    return f"{span.path}, line {line}"


def records(span: Span) -> Records:
    path, line = Path(span.path), 0
    try:
        if (kind := format_of(path)) in ("parquet", "arrow"):
            yield from _table(span, kind)
            return
        with _open(span) as raw, io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape") as file:
            table: Any = partial(_csv, usual="\t" if suffix_of(path) == ".tsv" else ",")
            for line, record in {"text": _text, "jsonl": _jsonl, "json": _json, "csv": table}[kind](file):
                yield line, record
    except Broken as broken:
        raise UserError(f"{where(span, broken.line)}: {broken.cause}") from None
    except UserError:
        raise
    except Exception as error:  # each decompressor raises types of its own
        if isinstance(error, OSError) and error.errno in storage.OUTAGE_ERRNOS:  # a storage outage, not a bad file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise UserError(f"{path} cannot be read{f' past line {line}' if line else ''}: {error}") from None


def _open(span: Span) -> Any:
    if span.end is not None:
        return _open_lines(span.path, span.start, span.end)
    if compression := COMPRESSED.get(Path(span.path).suffix.lower()):
        from xopen import xopen

        return xopen(span.path, "rb", format=compression, threads=0)
    return open(span.path, "rb")


def _open_lines(path: str, start: int, end: int) -> Any:
    """A stream of the lines that start at or after byte `start`, and before byte `end`."""
    import pyarrow

    start, end = _line_start(path, start), _line_start(path, end)
    lines = pyarrow.OSFile(os.fsencode(path)).get_stream(start, end - start)
    return pyarrow.input_stream(lines, buffer_size=2**20)


def _line_start(path: str, at: int) -> int:
    """The offset of the first line that starts at or after byte `at`."""
    if not at:
        return 0
    with open(path, "rb") as file:
        file.seek(at - 1)
        while (line := file.readline(2**20)) and not line.endswith(b"\n"):
            pass
        return file.tell()


def _decoded(text: str, line: int) -> str:
    if ("\0" in text or not text.isascii()) and (found := _UNDECODED.search(text)):
        raise Broken(line + text.count("\n", 0, found.start()), _NOT_UTF8)
    return text


def _lines(file: IO[str], limit: int) -> Iterator[tuple[int, str]]:
    """Numbered lines. One that is longer than `limit` comes in several parts."""
    number = 1
    while line := file.readline(limit):
        yield number, _decoded(line, number)
        number += line.endswith("\n")


def _whole_lines(file: IO[str]) -> Iterator[tuple[int, str]]:
    for number, line in _lines(file, MAX_RECORD + 1):
        if len(line) > MAX_RECORD:
            raise Broken(number, _TOO_LONG)
        yield number, line


def _text(file: IO[str]) -> Records:
    """Reads a text file as one document, in blocks."""
    text, blank, starts, number = "", True, True, 1
    for number, line in _lines(file, _BLOCK):
        if len(text) > _BLOCK:
            # Cut just before a space between two words, where the cut does not change a byte-level BPE's tokens.
            word = re.match(r".*\S(?= \S)", text, re.DOTALL)
            cut = word.end() if word else len(text)
            yield 1 if starts else number, Block(text[:cut], starts, False)
            text, starts = text[cut:], False
        text += line
        blank = blank and line.isspace()
    yield 1 if starts else number, Block("" if blank and starts else text.removesuffix("\n") + "\n", starts)


def _jsonl(file: IO[str]) -> Records:
    form = 'Each line must be one object, like {"text": "..."}.'
    for number, line in _whole_lines(file):
        if not line.isspace():
            try:
                record = json.loads(line.lstrip("\ufeff"))  # concatenated files keep their byte order marks
            except json.JSONDecodeError as error:
                raise Broken(number, f"not valid JSON at column {error.pos + 1} ({error.msg}). {form}") from None
            except RecursionError:
                raise Broken(number, _TOO_DEEP) from None
            yield number, record


class _Scanner:
    """Feeds the `json` module one value at a time, from a file that need not fit in memory.

    ijson cannot do this job: it refuses the NaN that Python writes, and does not give a value's line.
    """

    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at, self.line = file, "", 0, 1

    def peek(self) -> str:
        while self._skip_to(_SPACE.match(self._text, self._at).end()) == len(self._text) and self._more():  # type: ignore[union-attr]
            pass
        return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                line = self.line + self._text.count("\n", self._at, error.pos)
                if len(self._text) - self._at > MAX_RECORD:
                    raise Broken(self.line, _TOO_LONG) from None
                if not (cut and self._more()):
                    raise Broken(line, f"not valid JSON ({error.msg}).") from None
            except RecursionError:
                raise Broken(self.line, _TOO_DEEP) from None
            else:
                self._skip_to(end)
                return value

    def _skip_to(self, at: int) -> int:
        self.line += self._text.count("\n", self._at, at)
        self._at = at
        return at

    def _more(self) -> bool:
        self._text, self._at = self._text[self._at :], 0
        more = self._file.read(min(max(_BLOCK, len(self._text)), MAX_RECORD + 1 - len(self._text)))
        self._text += _decoded(more, self.line + self._text.count("\n"))
        return bool(more)


def _json(file: IO[str]) -> Records:
    """One array of records, or records one after another."""
    scanner = _Scanner(file)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.line, scanner.value()
            continue
        while not scanner.take("]"):
            yield scanner.line, scanner.value()
            if not scanner.take(",") and scanner.peek() != "]":
                ending = "." if scanner.peek() else ": the file is cut short."
                raise Broken(scanner.line, f"a comma or a ] is missing{ending}")


def _csv(file: IO[str], usual: str) -> Records:
    csv.field_size_limit(MAX_RECORD)
    numbered = itertools.dropwhile(lambda pair: not pair[1].strip(" ,;\t\n"), _whole_lines(file))
    first, header = next(numbered, (1, ""))
    delimiter = max(usual + ",;\t", key=re.sub('"[^"]*"', "", header).count)
    if hint := re.fullmatch(r"sep=(.)\n", header):  # as Excel writes it
        delimiter, (first, header) = hint[1], next(numbered, (2, ""))
    reader = csv.reader(itertools.chain([header], (line for _, line in numbered)), delimiter=delimiter, strict=True)
    line, is_first = first, True
    about_header = f" Line {first} was taken for the header. If it is a title, remove it."
    try:
        names = [name.strip() for name in next(reader, [])]
        if len(named := [name.lower() for name in names if name]) > len(set(named)):
            raise Broken(first, f"the header names a column twice: {', '.join(names)[:200]}")
        line = first + reader.line_num
        for cells in reader:
            if any(map(str.strip, cells)):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    counts = f"the row has {len(cells)} cells, and the header {len(names)}."
                    hint_of_title = about_header if is_first or len(names) == 1 else ""
                    raise Broken(line, f"{counts} Quote text that holds {delimiter!r}.{hint_of_title}")
                is_doubtful = first + reader.line_num > line + 1 and _are_rows(cells, delimiter, len(names))
                if is_doubtful and delimiter == "\t" and first + reader.line_num > line + 2:  # a whole row is quoted
                    raise Broken(line, _STRAY_QUOTE)
                record = (Doubtful if is_doubtful else FirstRow if is_first else dict)(zip(names, cells, strict=False))
                if isinstance(record, FirstRow):
                    record.about_header = about_header
                is_first = False
                yield line, record
            line = first + reader.line_num
    except csv.Error as error:
        raise Broken(
            line, f'not valid CSV ({error}). A cell that has a quote (") must be quoted, with that doubled.'
        ) from None


def _are_rows(cells: list[str], delimiter: str, columns: int) -> bool:
    """Whether each line of a record would be a whole record by itself, if its quotes were only text."""
    lines = [line.split(delimiter) for line in delimiter.join(cells).split("\n")]
    is_prose = delimiter != "\t" and any(cell.startswith(" ") for line in lines for cell in line)
    return columns > 1 and not is_prose and all(len(line) == columns and line[0] and line[-1] for line in lines)


def _table(span: Span, kind: str) -> Records:
    import pyarrow

    before = 0
    if kind == "arrow":
        batches = pyarrow.ipc.open_stream(pyarrow.OSFile(span.path))
    else:
        file = sources.open_parquet(Path(span.path))
        before = sum(file.metadata.row_group(group).num_rows for group in range(span.start))
        batches = file.iter_batches(256, range(span.start, span.end or file.num_row_groups), use_threads=False)
    yield from enumerate(itertools.chain.from_iterable(map(_rows_of, batches)), before + 1)


def _rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    readers = {field.name: _json_reader(field.type) for field in batch.schema}
    for row in batch.to_pylist():
        yield {key: (readers[key] or _drop_nulls)(value) for key, value in row.items()}


def _json_reader(kind: Any) -> Callable[[Any], Any] | None:
    """A function that decodes values of an Arrow type that contains the JSON type at any depth, or else None."""
    if getattr(kind, "extension_name", "") == "arrow.json":
        return lambda text: None if text is None else json.loads(text)
    inner = {kind.field(number).name: _json_reader(kind.field(number).type) for number in range(kind.num_fields)}
    if not any(inner.values()):
        return None

    def read(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: (inner[key] or _drop_nulls)(each) for key, each in value.items() if each is not None}
        (item,) = inner.values() if value else [None]
        return list(map(item, value)) if item else value

    return read


def _drop_nulls(value: Any) -> Any:
    """Removes null fields: Arrow gives each object the keys of all others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _drop_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_drop_nulls, value)) if isinstance(value, list) else value
