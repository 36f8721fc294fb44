"""A branch takes its parent's model, data, batch and optimizer, wherever its command does not give them."""

import io
import json
from collections.abc import Collection, Iterator
from contextlib import redirect_stderr, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from keepstep.checkpoint.manifest import Manifest
from keepstep.errors import UserError
from keepstep.launch.config import schema
from keepstep.launch.records import configs, parents
from keepstep.launch.records.parents import Parent
from keepstep.launch.setup import from_url, identity
from keepstep.run import journal, listing
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import CUSTOM_KEYS, Config, result_settings
from keepstep.trainer.data import order, samples
from keepstep.trainer.setup import branch, budget, existing, pretrained
from keepstep.trainer.setup.resolve import resolve

# The keys that decide which prepared data a config has.
DATA_KEYS = tuple(
    f"data.{key}" for key in ("path", "val_path", "tokenizer", "seq_len", "columns", "chat_template", "added_tokens")
)
_TAKEN = (*DATA_KEYS, "data.weights", "data.val_fraction", "data.cache_dir", "eval.sets.", "run.seed")
_TAKEN += ("model.", "adapter.", "precision.", "loss.", "optim.", "train.global_batch")
# If the command sets a key on the left, the parent's keys under the prefix on the right are not inherited.
_REPLACES = {"data.columns": "data.columns", **{f"{key}._target_": key for key in CUSTOM_KEYS}}


def resolve_branch(
    given: Config, member: str | None, named: Collection[str], url: str | None = None
) -> tuple[Config, Parent]:
    """Resolves a branch's config, and returns it with a description of the parent.

    `named` has the keys and groups that the command sets. An existing branch keeps what it inherited when it began.
    With a `url`, the parent is downloaded into the folder run.init_from.
    """
    for folder in _candidates(given, member):
        parent = parents.read(folder, configs.read_as(Config, folder)) or Parent("")
        if given.run.dir or _maps_to(folder, given, parent, member, named):
            return _resolve(given, parent, named, member), parent
    if url:
        from_url.fetch_parent(url, RunFolder(str(given.run.init_from)))
    parent = _describe(*branch.find(str(given.run.init_from)))
    return _resolve(given, parent, named, member), parent


def _candidates(given: Config, member: str | None) -> Iterator[RunFolder]:
    """The existing runs that this same command may have started earlier."""
    if given.run.dir:
        yield from filter(RunFolder.exists, [RunFolder(identity.folder_of(given, member))])
        return
    for marker in sorted(listing.matches(identity.DEFAULT_HOME, "*/config.yaml")):
        with suppress(UserError):  # damaged, or from a newer release: not one that this command can continue
            if configs.read_as(Config, (folder := RunFolder(marker.parent))).run.init_from == given.run.init_from:
                yield folder


def _maps_to(folder: RunFolder, given: Config, parent: Parent, member: str | None, named: Collection[str]) -> bool:
    # Silenced, since the real resolution prints the same messages.
    with suppress(UserError), redirect_stderr(io.StringIO()):
        return identity.folder_of(_resolve(given, parent, named, member), member).resolve() == folder.path
    return False


def _describe(checkpoint: Path, listing: Manifest) -> Parent:
    """The parent as it was at this checkpoint. The run's config adds what a manifest lacks, such as the tokenizer."""
    run = RunFolder(checkpoint.resolve().parent.parent)
    config = configs.read_as(Config, run) if run.exists() and run.id == listing.run else None
    stored = result_settings(Config()) | listing.settings
    known = schema.flatten(asdict(config)) if config else {}
    settings = {key: value for key, value in known.items() if not key.startswith(CUSTOM_KEYS)} | stored
    names, paths = stored["resolved.data"].split(","), dict[str, str | None]()
    if "phases" in listing.loop:  # a stage or a ramp may have been in force
        position = order.from_plain(listing.step, listing.samples, listing.loop)
        sources = position.phases[-1].sources
        names, paths = [source.data for source in sources], {source.data: source.path for source in sources}
        by_size = all(source.weight == source.sequences for source in sources)
        settings["data.weights"] = [] if by_size else [float(source.weight) for source in sources]
        settings["train.global_batch"] = position.batch
    if config:
        paths |= {name: path for path, name in samples.sources_of(config)}
    settings.pop("data.path", None)
    if paths.keys() >= set(names):
        settings["data.path"] = [paths[name] for name in names] if len(names) > 1 else paths[names[0]]
    is_default = config.resolved.has_default_warmup if config else None
    if is_default is None:  # release 0.1.0 did not record it
        is_default = settings["optim.warmup_steps"] == budget.default_warmup(settings["train.steps"] or 0)
    if is_default:
        del settings["optim.warmup_steps"]  # it was derived from the parent's length, so the branch derives its own
    prepared: dict[str, Any] = {"data": ",".join(names)}
    if config:
        prepared |= {"val_data": config.resolved.val_data, "other_data": config.resolved.other_data}
    return Parent(
        checkpoint=str(checkpoint),
        run=str(run.path) if config else None,
        id=listing.run,
        attempt=listing.attempt,
        step=listing.step,
        tokens=order.tokens_of(listing),
        lr=_rate_at(run, listing) if config else None,
        settings={key: value for key, value in settings.items() if key.startswith(_TAKEN) and value != {}},
        prepared=prepared,
    )


def _rate_at(run: RunFolder, listing: Manifest) -> float | None:
    rows = journal.rows_of_step(run.metrics, listing.step)
    return next((row["lr"] for row in reversed(rows) if row["attempt"] <= listing.attempt), None)


def _resolve(given: Config, parent: Parent, named: Collection[str], member: str | None) -> Config:
    own = _given_keys(given, named)
    tree = asdict(given)
    has_other_sources = "data.path" in own and given.data.path != parent.settings.get("data.path")
    for key, value in parent.settings.items():
        if not _is_given(key, own) and not (key == "data.weights" and has_other_sources):
            *groups, leaf = key.split(".", 2)
            group = tree[groups[0]] if len(groups) == 1 else tree[groups[0]][groups[1]]
            group[leaf] = value
    config = schema.parse(Config, json.loads(json.dumps(tree)))
    config = pretrained.with_named_rope(config, {*own, *parent.settings})
    if config.model.is_external and "model.source" not in own and parent.run and RunFolder(parent.run).exists():
        # The source's config.json may have changed since the parent began.
        frozen = configs.read_as(Config, RunFolder(parent.run)).resolved.transformers_config
        config = replace(config, resolved=replace(config.resolved, transformers_config=frozen))
    if not parent.prepared or "data.path" in own:
        return existing.resolved(config, member)

    # The data is the parent's. Its prepared tokens serve even if the files are gone.
    flat = schema.flatten(asdict(config))
    is_changed = any(flat.get(key) != parent.settings.get(key) for key in own if key.startswith(DATA_KEYS))
    is_prepared = "val_data" in parent.prepared and not is_changed
    if is_prepared:
        config = replace(config, resolved=replace(config.resolved, **parent.prepared))
    config = resolve(config, reread_data=not is_prepared)
    may_differ = is_changed and "data.path" in parent.settings
    if config.resolved.data != parent.prepared["data"] and not may_differ:
        raise UserError(
            f"The data that {parent.name} was trained on cannot be found, or has changed. "
            "Set data.path and data.tokenizer, to the same data or to new data."
        )
    return config


def _given_keys(given: Config, named: Collection[str]) -> set[str]:
    """The keys that the user has given: on the command line, or by a non-default value in their own config file."""
    defaults = schema.flatten(asdict(Config()))
    keys = {key for key, value in schema.flatten(asdict(given)).items() if value != defaults.get(key)}
    keys |= {key for key in named if "." in key}
    keys |= {f"{group}.kind" for group in ("adapter", "optim", "precision") if group in named}
    # Choosing a model preset sets all model keys.
    if "model" in named and given.model.name not in ("pretrained", "transformers"):
        keys |= {key for key in defaults if key.startswith("model.")}
    return keys


def _is_given(key: str, own: Collection[str]) -> bool:
    replaced = (taken for start, taken in _REPLACES.items() if any(each.startswith(start) for each in own))
    is_emptied = key.rpartition(".")[0] in own  # as by optim.custom={}
    return key in own or is_emptied or key.startswith(tuple(replaced))
