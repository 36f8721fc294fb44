"""Finds the files behind a `data.path`, and divides them into parts that can be tokenized in parallel."""

import glob
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

from keepstep.errors import UserError
from keepstep.launch.config.urls import is_url
from keepstep.run import listing, storage

HUB = "hf:"
COMPRESSED = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst", ".zstd": "zst"}  # the format of each suffix
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".bin", ".idx"), "megatron"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **{f".{name}": name for name in ("json", "parquet", "arrow")},
}
_UNREAD = {".zip", ".tar", ".tgz", ".7z", ".xls", ".xlsx", ".pdf", ".docx", ".npy", ".pkl", ".pt", ".lz4"}
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation)(?![a-z])")
PART_BYTES = 2**23
_MOST_PARTS = 4096  # limits the size of the index, however large the data set


class Span(NamedTuple):
    """A range of a file: bytes of JSONL, widened to whole lines, or row groups of Parquet. No `end` means all of it."""

    path: str
    size: int  # on disk
    start: int = 0
    end: int | None = None


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def format_of(path: Path) -> str:
    if (suffix := suffix_of(path)) not in _FORMATS and (inner := set(path.suffixes) & {".json", ".jsonl", ".csv"}):
        raise UserError(f"{path} would be read as plain text. Rename it to end in {inner.pop()}, or in .txt.")
    if suffix in _UNREAD:
        raise UserError(f"{path}: {suffix} files cannot be read. Unpack it, or save it as text, JSON, CSV or Parquet.")
    return _FORMATS.get(suffix, "text")


def absolute(path: str) -> str:
    """Makes a `data.path` absolute. `owner/name` is a Hugging Face data set, unless `owner` exists locally."""
    if path.startswith(HUB) or is_url(path):
        return path
    if re.fullmatch(r"\w[\w-]*/\w[\w-]*(:[\w.-]*){0,2}", path) and not storage.exists(Path(path.partition("/")[0])):
        return HUB + path
    return os.path.abspath(os.path.expanduser(path))


def find(path: str | None) -> list[Path]:
    """The files that a `data.path` names. The default is the top-level modules of Python's standard library."""
    if path is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    if path.startswith(HUB):
        return _from_hub(path)
    if os.path.isdir(path):
        found = _in_folder(Path(path))
    elif os.path.exists(path):
        found = [Path(path)]
    else:  # Megatron names its pair of files by their prefix
        named = [Path(f"{path}.idx")] if os.path.exists(f"{path}.idx") else listing.matches(Path(), path)
        found = sorted(file for file in named if not file.is_dir())
    if not found:
        what = "matches no file" if glob.has_magic(path) else "does not exist"
        if os.path.isdir(path):
            what = "holds no data file"
        raise UserError(f"{path} {what}. Give a file, a folder or a glob of text, JSON, JSONL, CSV or Parquet.")
    for file in found:
        if not file.is_file():
            raise UserError(f"{file} is not a regular file.")
    tokenized = [file for file in found if format_of(file) == "megatron"]
    if tokenized and len(tokenized) < len(found):
        raise UserError(f"{path} has both Megatron tokens and other files. List them apart: data.path=[A,B]")
    return list(dict.fromkeys(file.with_suffix(".bin") for file in tokenized)) or found


def _in_folder(folder: Path) -> list[Path]:
    paths = sorted(listing.matches(folder, "**"), key=str)  # hidden files are left out
    files = [path for path in paths if not path.is_dir()]
    data_files = [file for file in files if suffix_of(file) in _FORMATS and not _NOT_DATA.fullmatch(file.name)]
    splits = {word for file in data_files for word in _SPLIT.findall(str(file.relative_to(folder)).lower())}
    if "train" in splits and len(splits) > 1:
        raise UserError(
            f"{folder} seems to hold several splits: {', '.join(sorted(splits))}. "
            "Name one in data.path, as a folder or a glob, and another in data.val_path."
        )
    if data_files and (others := sorted(set(files).difference(data_files))):
        names_shown = ", ".join(file.name for file in others[:5])
        print(f"Note: {len(others)} files in {folder} are not read as data: {names_shown}", file=sys.stderr)
    return data_files


def _from_hub(path: str) -> list[Path]:
    import datasets

    name, subset, split, *_ = *path.removeprefix(HUB).split(":"), "", ""
    if not re.fullmatch(r"[\w.-]*", split):
        raise UserError(f"{path}: name one whole split, as in hf:NAME:SUBSET:train.")
    try:
        loaded = datasets.load_dataset(name, subset or None, split=split or "train")
    except Exception as error:  # the hub, its HTTP client and each file parser raise their own exception types
        raise UserError(
            f"{name} is no file here, and did not load as a Hugging Face data set: "
            f"{str(error).strip().partition(chr(10))[0]}\nThe form is hf:NAME, or hf:NAME:SUBSET:SPLIT."
        ) from None
    return [Path(file["filename"]) for file in loaded.cache_files]


def parts(paths: list[Path]) -> list[list[Span]]:
    """Groups the files into parts. Only the files decide them, so the tokens never depend on the count of jobs."""
    sizes = [path.stat().st_size for path in paths]
    target = max(PART_BYTES, sum(sizes) // _MOST_PARTS)
    found: list[list[Span]] = []
    free = 0
    for path, size in zip(paths, sizes, strict=True):
        for span in _spans(path, size, -(-size // target)):
            if span.size > free or not found:
                found.append([])
                free = target
            found[-1].append(span)
            free -= span.size
    return found


def _spans(path: Path, size: int, count: int) -> list[Span]:
    kind, units = format_of(path), size
    if count < 2 or path.suffix.lower() in COMPRESSED or kind not in ("jsonl", "parquet"):
        return [Span(str(path), size)]
    if kind == "parquet":
        units = open_parquet(path).num_row_groups
        count = min(count, units)
    return [Span(str(path), size // count, units * i // count, units * (i + 1) // count) for i in range(count)]


def open_parquet(path: Path) -> Any:
    from pyarrow import parquet

    try:
        return parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except ValueError as error:
        raise UserError(f"{path} cannot be read: {error}") from None
