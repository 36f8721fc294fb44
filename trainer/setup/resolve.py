"""Fills in what the built-in trainer's config leaves open: absolute paths, prepared data, sizes, the run's length."""

import os
from dataclasses import replace

from keepstep.launch import processes, schedulers
from keepstep.launch.config.urls import is_url
from keepstep.launch.setup import from_url
from keepstep.launch.setup import resolve as launcher_keys
from keepstep.launch.setup.resolve import full_path
from keepstep.trainer.config import Config
from keepstep.trainer.data import samples, sources, tokens
from keepstep.trainer.optim import groups
from keepstep.trainer.preprocess import prepare
from keepstep.trainer.setup import (
    budget,
    external,
    layouts,
    libraries,
    optimizer,
    own_code,
    pretrained,
    prompts,
    signed_urls,
    validate,
    vocabulary,
)

_FINE_TUNING_STEPS, _FINE_TUNING_BATCH = 32, 32


def resolve(config: Config, reread_data: bool = True) -> Config:
    """Validates and completes a config. Without `reread_data`, its already tokenized data is used, if still cached."""
    config = pretrained.fetch(without_data(config))
    config = with_data(config, reread_data)
    config = replace(config, train=replace(config.train, global_batch=config.train.global_batch or _batch(config)))
    validate.ramp(config.train)
    validate.enough_data(config)
    validate.evaluation(config)

    config = external.surveyed(config) if config.model.is_external else _with_decoder_sizes(vocabulary.fitted(config))
    return budget.with_length(prompts.tokenized(config))


def _with_decoder_sizes(config: Config) -> Config:
    model = config.model
    if model.gpt:
        model = replace(model, max_positions=model.max_positions or config.data.seq_len)
    model = replace(model, n_kv_heads=model.kv_heads, ffn_dim=model.ffn)
    groups.check(config.optim, config.adapter.tensors(model) or model.tensors)
    return replace(config, model=model)


def with_data(config: Config, reread: bool) -> Config:
    """Prepares the data in a child process, so that this one never imports torch."""
    cache, data, val = prepare.cache_of(config), config.resolved.data, config.resolved.val_data
    if reread or not all(tokens.exists(cache / name) for name in (*data.split(","), *filter(None, [val]))):
        data, val = processes.in_child_without_torch(prepare.ensure, config)
    paths, known = prepare.other_paths(config), {} if reread else config.resolved.other_data
    other = {path: known[path] for path in paths if path in known and tokens.exists(cache / known[path])}
    if missing := [path for path in paths if path not in other]:
        other |= zip(missing, processes.in_child_without_torch(prepare.ensure_paths, config, missing), strict=True)
    resolved = replace(config.resolved, cache_dir=str(cache), data=data, val_data=val, other_data=other)
    return replace(config, resolved=resolved)


def without_data(config: Config) -> Config:
    """The part of `resolve` that needs neither the data nor the weights."""
    config = absolute(pretrained.describe_any(config))
    validate.sizes(config)
    validate.adapter(config)
    libraries.check(config)
    optimizer.check(config.optim, config.parallel)
    own_code.check(config)
    config = launcher_keys.resolve(config)
    layouts.check(config)
    return config


def absolute(config: Config) -> Config:
    config = signed_urls.moved_aside(launcher_keys.absolute(config)).with_data_paths(sources.absolute)
    data = config.data
    is_folder = data.tokenizer not in ("bytes", "model") and os.path.isdir(os.path.expanduser(data.tokenizer))
    scheduler = schedulers.get(config.launcher.kind)
    data = replace(
        data,
        tokenizer=str(full_path(data.tokenizer)) if is_folder else data.tokenizer,
        chat_template=full_path(data.chat_template),
        cache_dir=full_path(data.cache_dir) or scheduler.shared_default(config, prepare.cache_of(config), "cache"),
    )
    config = replace(config, data=data)
    if config.run.init_from and is_url(config.run.init_from):
        parent = from_url.parent_folder(config.run.init_from, prepare.cache_of(config))
        config = replace(config, run=replace(config.run, init_from=str(parent)))
    return config


def _batch(config: Config) -> int:
    """The batch for train.global_batch=0. It depends only on the data, so that the layout cannot change the result."""
    batch, micro = len(samples.split(config)[0]) // _FINE_TUNING_STEPS, config.train.micro_batch or 1
    return -(-min(_FINE_TUNING_BATCH, 1 << max(0, batch.bit_length() - 1)) // micro) * micro
