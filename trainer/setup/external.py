"""Resolves a model that is not our decoder: one of transformers, or the user's own."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import xxhash

from keepstep.errors import UserError
from keepstep.launch import processes
from keepstep.run import storage
from keepstep.trainer.config import Adapter, Config, Model
from keepstep.trainer.config.shape import EXTERNAL_KEYS
from keepstep.trainer.model import stored
from keepstep.trainer.optim import groups
from keepstep.trainer.setup import layouts, own_code, vocabulary

TRUSTING = "model=transformers model.trust_remote_code=true"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")
_OTHER_TASKS = ("Classification", "ForQuestionAnswering", "ForMaskedLM")


def check_keys(model: Model, adapter: Adapter) -> None:
    is_transformers = model.implementation == "transformers"
    if model.custom and (is_transformers or model.source or adapter.kind != "none"):
        raise UserError("model.custom is a whole model, so it takes neither model.source nor an adapter.")
    if is_transformers and not model.source:
        raise UserError("model=transformers needs model.source, a Hugging Face hub name or a folder.")
    for key in ("init", "trust_remote_code"):
        if not is_transformers and getattr(model, key) != getattr(Model(), key):
            raise UserError(f"model.{key} is only for model=transformers.")
    if model.init == "random" and adapter.kind != "none":
        raise UserError("An adapter needs pretrained weights. Leave out model.init=random, or the adapter.")
    for key, value in asdict(model).items() if model.is_external else ():
        if key not in EXTERNAL_KEYS and value != getattr(Model(), key):
            remedy = f"Pass it as model.custom.{key}." if model.custom else "Change the source's config.json instead."
            raise UserError(f"model.{key}={value} is only for keepstep's decoder. {remedy}")


def described(config: Config, folder: Path, settings: dict[str, Any]) -> Config:
    """The config with the source's folder and the text of its config.json. `settings` is that file, parsed."""
    source = config.model.source
    if settings.get("quantization_config") and config.model.is_pretrained:
        raise UserError(f"{source} has a quantization_config, and quantized weights cannot train. Name the original.")
    for name in settings.get("architectures") or ():
        if str(name).endswith(_OTHER_TASKS):
            raise UserError(f"{source} is a {name}, and not a causal language model.")
    if config.data.tokenizer == "model" and not set(_TOKENIZER_FILES) & set(storage.names(folder)):
        raise UserError(f"{source} has no tokenizer. Set data.tokenizer to bytes, a hub name or a folder.")
    text = config.resolved.transformers_config or (folder / "config.json").read_text(encoding="utf-8-sig")
    return replace(config, resolved=replace(config.resolved, weights=str(folder), transformers_config=text))


def needs_source(config: Config) -> bool:
    """Whether model.source must be read. A run from random weights need not, once it has stored the config.json."""
    model = config.model
    return model.is_pretrained or model.trust_remote_code or not config.resolved.transformers_config


def description_hash(config: Config) -> str:
    """A hash of the files that define a local source's computation.

    With trust_remote_code, it covers the folder's code and config.json, since that code reads the folder's file and not
    the run's stored copy.
    """
    if config.model.trust_remote_code:
        return stored.description_hash(config.resolved.source_folder)
    return xxhash.xxh3_64_hexdigest(config.resolved.transformers_config.encode())


def surveyed(config: Config, prefer_frozen: bool = True) -> Config:
    """Fills in `model.vocab_size` and `resolved.survey`, in a child process so that this one never imports torch."""
    config = processes.in_child(_surveyed, config, prefer_frozen)
    layouts.check(config)
    return config


def _surveyed(config: Config, prefer_frozen: bool) -> Config:
    from keepstep.trainer.external import survey

    model = config.model
    name = f"model.custom._target_={model.custom['_target_']}" if model.custom else model.source
    with own_code.trying(config, f"{name} cannot train", prefer_frozen):
        config = vocabulary.fitted(config if model.custom else _with_sources_vocabulary(config))
        found, trained = survey.take(config)
    groups.check(config.optim, trained)
    if config.optim.kind == "muon" and not found.hidden:
        raise UserError(f"{name} has no hidden matrices for Muon. Try optim=adamw.")
    return replace(config, resolved=replace(config.resolved, survey=found))


def outlined(config: Config) -> Config:
    """For the planner: surveys a model of transformers, and puts its sizes under `model`. It reads no weights."""
    return processes.in_child(_outlined, config)


def _outlined(config: Config) -> Config:
    from keepstep.trainer.external import building, survey

    with own_code.trying(config, f"{config.model.source} cannot train", prefer_frozen=False):
        config = _with_sources_vocabulary(config)
        found, _ = survey.take(replace(config, model=replace(config.model, init="random")))
    if not found.sizes:
        raise UserError(f"The planner knows only models with attention, and finds none in {config.model.source}.")
    is_tied = bool(getattr(building.settings(config), "tie_word_embeddings", False))
    sizes: dict[str, Any] = found.sizes | {"tie_embeddings": is_tied}
    return replace(config, model=replace(config.model, **sizes), resolved=replace(config.resolved, survey=found))


def _with_sources_vocabulary(config: Config) -> Config:
    from keepstep.trainer.external import building

    model = config.model
    text = building.checked_settings(replace(config, model=replace(model, vocab_size=None))).get_text_config()
    if model.is_pretrained and (model.vocab_size or text.vocab_size) < text.vocab_size:
        raise UserError(f"model.vocab_size={model.vocab_size}, but {model.source} has {text.vocab_size}. Leave it out.")
    return replace(config, model=replace(model, vocab_size=model.vocab_size or text.vocab_size))
