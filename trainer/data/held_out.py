"""The held-out sets of a config, and the short names by which metrics know its sources. It needs no torch."""

import glob
import os
from pathlib import Path, PurePath
from typing import NamedTuple

import xxhash

from keepstep.trainer.config import Config
from keepstep.trainer.data import samples, sources


class HeldOut(NamedTuple):
    mix: samples.Mix
    evaluated: int  # how many of its sequences are evaluated, evenly spaced through the set


def sets(config: Config, val: samples.Mix) -> dict[str, HeldOut]:
    """The held-out sets, by the name of their metric. `val` is the validation split. Empty sets are left out."""
    most, names = config.eval.max_samples, source_names(config)
    found = {"val_loss": (val, most)}
    # The sources share max_samples, so together they cost one more evaluation.
    if len(names) > 1 and not config.resolved.val_data:
        for name, source in zip(names, val.sources, strict=True):
            found[f"val_loss/{name}"] = samples.Mix([source], [], None), -(-most // len(names))
    for name, path in config.eval.sets.items():
        source = samples.whole(
            Path(config.resolved.cache_dir, config.resolved.other_data[str(path)]), config.data.seq_len
        )
        found[f"val_loss/{name}"] = samples.Mix([source], [], None), most
    return {metric: HeldOut(mix, min(len(mix), count)) for metric, (mix, count) in found.items() if len(mix)}


def fingerprint(config: Config, metric: str) -> str:
    """A hash of the data that a metric is measured on. Values with different hashes cannot be compared."""
    path = config.eval.sets.get(metric.removeprefix("val_loss/"))
    data = config.resolved.other_data[path] if path else config.resolved.val_data
    split = [[name for _, name in samples.sources_of(config)], config.data.val_fraction]
    return xxhash.xxh3_64_hexdigest(repr([data or split, config.data.seq_len, config.eval.max_samples]).encode())


def names_by_fingerprint(config: Config) -> dict[str, str]:
    """Each source's short name. Of several sources with the same contents, the first gives the name."""
    names: dict[str, str] = {}
    for (_, data), name in zip(samples.sources_of(config), source_names(config), strict=True):
        names.setdefault(data, name)
    return names


def source_names(config: Config) -> list[str]:
    """A short name for each of `samples.sources_of`, distinct from the others and from the names in eval.sets."""
    paths = [_plain_path(path) for path, _ in samples.sources_of(config)]
    names = [path.name for path in paths]
    if len(set(names)) < len(set(paths)):  # as with web/train.jsonl and books/train.jsonl
        shared = os.path.commonpath([Path("/", path.parent) for path in paths])
        names = [str(Path("/", path).relative_to(shared)) for path in paths]
    unique: list[str] = []
    for name in names:
        chosen, number = name, 1
        while chosen in unique or chosen in config.eval.sets:
            number += 1
            chosen = f"{name}-{number}"
        unique.append(chosen)
    return unique


def short_name(path: str | None) -> str:
    return _plain_path(path).name


def _plain_path(path: str | None) -> PurePath:
    """The path without its wildcard parts and its file extensions."""
    if path is None:
        return PurePath("default")
    if path.startswith(sources.HUB):
        return PurePath(path.removeprefix(sources.HUB))
    plain = Path(*(part for part in PurePath(path).parts if not glob.has_magic(part)))
    if plain.suffix.lower() in sources.COMPRESSED:
        plain = plain.with_suffix("")
    return plain.with_suffix("") if plain.suffix[1:].isalpha() else plain
