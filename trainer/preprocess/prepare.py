"""Tokenizes each data source of a config into the cache, on this machine's cores or as a job array."""

import json
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from keepstep.errors import UserError
from keepstep.launch import schedulers
from keepstep.launch.config import secrets
from keepstep.launch.config.urls import is_url
from keepstep.launch.setup.from_url import default_cache
from keepstep.run import files
from keepstep.trainer.config import Config
from keepstep.trainer.data import notes, prepare, sources, tokenizer, tokens
from keepstep.trainer.data.prepare import Preparation
from keepstep.trainer.data.tokenizer import Tokenizer
from keepstep.trainer.preprocess import array, mirror, pool
from keepstep.utils import units

_LINE_SECONDS = 30  # between lines of progress, where there is no terminal to draw a bar on
_CORRECTED = "-2"  # the suffix for a source's cache name, when the plain name holds tokens that release 0.1.0 misread
_MOST_RECHECKED = 2**32  # the largest source, in bytes, that is tokenized again to check for such a misreading


class NowRefused(UserError):
    """The current parsing rules refuse a source that release 0.1.0 accepted and prepared."""


def cache_of(config: Config) -> Path:
    return Path(config.data.cache_dir or default_cache())


def find(config: Config, path: str | None) -> list[Path]:
    full_path = config.resolved.signed_urls.get(path or "", path)
    if full_path == secrets.HIDDEN:
        raise UserError(f"The credentials of {path} are not stored here. Give that URL again, with them.")
    return mirror.find(full_path, cache_of(config))


def tokenizer_of(config: Config) -> Tokenizer:
    name = config.data.tokenizer
    return tokenizer.load(
        str(config.resolved.weights) if name == "model" else name,
        config.data.chat_template,
        None,
        config.data.added_tokens,
    )


def ensure(config: Config, always_array: bool = False) -> tuple[str, str | None]:
    """Prepares what is not cached yet. Returns the cache names of the training data and of the validation data."""
    data = config.data
    names = ensure_paths(config, [*data.paths, *filter(None, [data.val_path])], always_array)
    return ",".join(names[: len(data.paths)]), names[-1] if data.val_path else None


def other_paths(config: Config) -> list[str]:
    """The paths of eval.sets, and those of data.stages that data.path lacks."""
    staged = (path for stage in config.data.stages for path in stage.path if path not in config.data.paths)
    return list(dict.fromkeys([*staged, *filter(None, config.eval.sets.values())]))


def ensure_paths(config: Config, paths: Sequence[str | None], always_array: bool = False) -> list[str]:
    """Prepares the paths that are not cached yet, and returns the cache name of each path."""
    found, encoder = [find(config, path) for path in paths], tokenizer_of(config)
    names = []
    for path, inputs in zip(paths, found, strict=True):
        name, seq_len = _identify(config, inputs, encoder)
        folder, label = cache_of(config) / name, path or str(inputs[0].parent)
        tokenize = partial(
            _tokenize_into, inputs=inputs, encoder=encoder, config=config, seq_len=seq_len, always_array=always_array
        )
        if sources.format_of(inputs[0]) == "megatron":
            prepare.in_place(folder, inputs, encoder)
        elif not tokens.exists(folder):
            print(f"Tokenizing {label} ...", file=sys.stderr)
            tokenize(folder)
        elif tokens.Tokens(folder).meta.get("rules") != prepare.RULES and name not in _names_in(config):
            folder = _rechecked(folder, label, sum(file.stat().st_size for file in inputs), tokenize)
        names.append(folder.name)
        _report(label, tokens.Tokens(folder))
    return names


def is_corrected(names: str) -> bool:
    return any(name.endswith(_CORRECTED) for name in names.split(","))


def first_names(config: Config) -> tuple[str, str | None]:
    """Like `ensure`, but returns the cache names that release 0.1.0 gave the sources, and prepares nothing."""
    data, encoder = config.data, tokenizer_of(config)
    found = [find(config, path) for path in (*data.paths, *filter(None, [data.val_path]))]
    names = [_identify(config, inputs, encoder)[0].removesuffix(_CORRECTED) for inputs in found]
    return ",".join(names[: len(data.paths)]), names[-1] if data.val_path else None


def _names_in(config: Config) -> set[str | None]:
    """The cache names of the prepared data that an existing run already uses, and must keep using."""
    return {*config.resolved.data.split(","), config.resolved.val_data, *config.resolved.other_data.values()}


def _rechecked(folder: Path, label: str, size: int, tokenize: Callable[[Path], None]) -> Path:
    """Tokenizes again a source that release 0.1.0 prepared, and returns the folder to use.

    Existing runs need the old tokens, so if the new tokens differ they get a separate folder.
    """
    if size > _MOST_RECHECKED:
        advice = f"To read it by today's rules, delete {folder} once no run uses it."
        print(f"Note: an earlier release has prepared {label}. {advice}", file=sys.stderr)
        return folder
    print(f"Tokenizing {label} again, since an earlier release has prepared it ...", file=sys.stderr)
    try:
        tokenize(corrected := folder.with_name(folder.name + _CORRECTED))
    except UserError as error:
        raise NowRefused(str(error)) from None
    if not tokens.are_equal(tokens.Tokens(folder), tokens.Tokens(corrected)):
        return corrected
    news = {key: tokens.Tokens(corrected).meta[key] for key in ("rules", "counts", "firsts")}
    files.replace(folder / "meta.json", json.dumps(files.read_json(folder / "meta.json") | news))
    shutil.rmtree(corrected)
    return folder


def _tokenize_into(
    folder: Path, inputs: list[Path], encoder: Tokenizer, config: Config, seq_len: int | None, always_array: bool
) -> None:
    try:
        _tokenize(
            Preparation.begin(folder, inputs, encoder, config.data.named_columns, seq_len),
            encoder,
            config,
            always_array,
        )
    except UserError:
        # The user's corrected files will get another fingerprint, so this folder is of no use.
        if not any(folder.glob("job/*.id")):
            shutil.rmtree(folder, ignore_errors=True)
        raise


def is_quick(config: Config, paths: Sequence[str], most_bytes: int) -> bool:
    """Whether preparing these paths would need no download, and would tokenize at most `most_bytes`."""
    if any(path.startswith(sources.HUB) or is_url(path) for path in paths):
        return False
    encoder, size = tokenizer_of(config), 0
    for inputs in map(sources.find, paths):
        is_ready = tokens.exists(cache_of(config) / _identify(config, inputs, encoder)[0])
        if not is_ready and sources.format_of(inputs[0]) != "megatron":
            size += sum(path.stat().st_size for path in inputs)
    return size <= most_bytes


def _identify(config: Config, inputs: list[Path], encoder: Tokenizer) -> tuple[str, int | None]:
    """A source's cache name, and the length that it is packed to if it holds fine-tuning samples."""
    seq_len = config.data.seq_len if prepare.holds_examples(inputs, config.data.named_columns) else None
    name = prepare.fingerprint(inputs, encoder, config.data.named_columns, seq_len)
    known, corrected = _names_in(config), name + _CORRECTED
    is_wanted = name not in known and (corrected in known or tokens.exists(cache_of(config) / corrected))
    return corrected if is_wanted else name, seq_len


def _tokenize(job: Preparation, encoder: Tokenizer, config: Config, always_array: bool) -> None:
    numbers = range(len(job.parts))
    large = sum(map(job.size, numbers)) > units.size(config.data.login_node_limit)
    with _Bar(job) as bar:
        if schedulers.get(config.launcher.kind).has_arrays and (large or always_array):
            array.run(job, config, bar.refresh)
        else:
            pool.work(job, encoder, numbers, bar.refresh)
    job.finish()


class _Bar(Progress):
    """A progress bar that redraws only on `refresh`, since a drawing thread would not survive the forks."""

    def __init__(self, job: Preparation) -> None:
        console, self._job = Console(stderr=True), job
        columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
        self._left, self._whole, self._printed = list(range(len(job.parts))), 0, time.monotonic()
        self._total = sum(map(job.size, self._left))
        quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
        super().__init__(*columns, console=console, disable=not console.is_terminal, **quiet)  # type: ignore[arg-type]
        self.add_task("", total=self._total)

    def refresh(self) -> None:
        noted = {int(path.stem[5:]) for path in self._job.folder.glob("part-*.json")}
        begun = {number: self._job.progress(number) for number in self._left if number in noted}
        self._whole += sum(self._job.size(number) for number, done in begun.items() if done["whole"])
        self._left = [number for number in self._left if not (number in begun and begun[number]["whole"])]
        partly = (min(done["characters"], 0.99 * self._job.size(n)) for n, done in begun.items() if not done["whole"])
        read = self._whole + sum(partly)
        for task in self.task_ids:
            self.update(task, completed=read)
        if self.disable and time.monotonic() - self._printed > _LINE_SECONDS:
            self._printed = time.monotonic()
            print(f"{read / self._total:.0%} of {units.show_size(self._total)}", file=sys.stderr)
        super().refresh()


def _report(label: str, prepared: tokens.Tokens) -> None:
    prepared.check()
    counts, seq_len = prepared.meta.get("counts", {}), prepared.meta.get("seq_len")
    said = [
        f"  {notes.text(what)}: {count:,} of {counts['rows']:,} rows. The first: {prepared.meta['firsts'][what]}"
        for what, count in counts.items()
        if what not in notes.COUNTERS
    ]
    if not prepared.count:
        lack = "has no row with a token to train" if seq_len else "is empty: it holds no text"
        raise UserError("\n".join([f"{label} {lack}.", *said]))
    size = f"{prepared.count:,} tokens"
    if seq_len:
        sequences = prepared.count // (seq_len + 1)
        size = f"{counts['used']:,} tokens, {counts['trained']:,} of them trained"
        size += f", in {sequences:,} sequences of {seq_len:,}"
    print("\n".join([f"{label}: {size}.", *said]), file=sys.stderr)
