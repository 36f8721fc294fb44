"""Fits a model's embedding and head to the tokenizer, and chooses the rows of them that an adapter trains."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from keepstep.errors import UserError
from keepstep.run import files
from keepstep.trainer.config import Config
from keepstep.trainer.data import samples, tokens
from keepstep.trainer.model import stored

_ALIKE = 0.02  # two rows closer than this, relative to a typical row's norm, are taken to be untrained
_MOST_COMPARED = 512


def fitted(config: Config) -> Config:
    """Fills in `model.vocab_size`, and turns `adapter.tokens` into ids."""
    model, size = config.model, tokens.Tokens(samples.folders(config)[0]).vocab_size
    if model.source and not model.is_pretrained:  # the weights are random, so the vocabulary can grow freely
        return replace(config, model=replace(model, vocab_size=max(model.vocab, size)))
    needs_names = model.source and (config.adapter.kind != "none" or (model.vocab_size or size) < size)
    ours = _ids_by_token(samples.tokenizer_folder(config)) if needs_names else {}
    theirs = _ids_by_token(config.resolved.source_folder) if needs_names else {}
    extends = bool(theirs) and theirs.items() <= ours.items()
    if (model.vocab_size or size) < size and not extends:
        remedy = ", or one that only adds tokens to it" if model.source else f", or model.vocab_size={size}"
        raise UserError(
            f"model.vocab_size={model.vocab_size} is too small for data.tokenizer={config.data.tokenizer}, "
            f"which has {size} tokens. Give the model's own tokenizer{remedy}."
        )
    config = replace(config, model=replace(model, vocab_size=max(model.vocab_size or size, size)))
    if config.adapter.kind == "none":
        return config
    if model.is_external:
        _check_external_adapter(config, has_grown=config.model.vocab > model.vocab, known=theirs)
        return config
    head = stored.Stored(config.resolved.source_folder).head(model)
    if config.model.vocab > max(size, head.shape[0]):
        raise UserError("PEFT grows a base model only to its tokenizer's size. Leave out model.vocab_size.")
    # A token that the base model has never seen needs its rows trained.
    added = [ours[token] for token in config.data.added_tokens if token not in theirs]
    added += range(head.shape[0], config.model.vocab)
    chosen = {*added, *(_id_of(token, ours, config.model.vocab) for token in config.adapter.tokens)}
    config = replace(config, adapter=replace(config.adapter, tokens=[*sorted(chosen)]))
    _warn_of_an_untrained_end(config, head, ours)
    is_own = config.data.tokenizer in ("model", model.source)
    trains_whole_tables = set(model.tables) <= set(config.adapter.whole_tables(model))
    frozen = [number for token, number in ours.items() if token not in theirs and number not in chosen]
    if frozen and extends and not is_own and not trains_whole_tables:
        tokens_to_train = ",".join(map(str, sorted({*frozen, *chosen})))
        problem = f"data.tokenizer adds {len(frozen)} tokens, whose rows the adapter does not train."
        print(f"Warning: {problem} Add 'adapter.tokens=[{tokens_to_train}]'.", file=sys.stderr)
    return config


def _check_external_adapter(config: Config, has_grown: bool, known: dict[str, int]) -> None:
    remedy = "Train the whole tables, with 'adapter.modules_to_save=[embed_tokens,lm_head]'."
    if config.adapter.tokens:
        raise UserError(f"adapter.tokens is only for keepstep's decoder. {remedy}")
    has_new = has_grown or any(token not in known for token in config.data.added_tokens)
    if has_new and len(set(config.adapter.modules_to_save)) < 2:
        raise UserError(f"The tokenizer has tokens that {config.model.source} has never seen. {remedy}")


def _ids_by_token(folder: Path) -> dict[str, int]:
    saved = files.read_json(folder / "tokenizer.json")
    vocab = saved.get("model", {}).get("vocab", {})
    if isinstance(vocab, list):  # a Unigram model lists (token, score) pairs
        vocab = {token: number for number, (token, _) in enumerate(vocab)}
    return dict(vocab) | {token["content"]: token["id"] for token in saved.get("added_tokens", ())}


def _id_of(token: int | str, ids: dict[str, int], size: int) -> int:
    number = ids.get(token) if isinstance(token, str) else token
    if number is None or not 0 <= number < size:
        raise UserError(f"adapter.tokens has {token!r}, which is neither a token of the tokenizer nor the id of one.")
    return number


def _warn_of_an_untrained_end(config: Config, head: stored.Entry, ids: dict[str, int]) -> None:
    """Warns if the adapter cannot learn the token that ends a reply, because its frozen row looks untrained.

    In a base model, the rows of chat tokens are often near zero, or nearly identical to each other.
    """
    folder, adapter = samples.tokenizer_folder(config), config.adapter
    stops = files.read_json(folder / "generation_config.json").get("eos_token_id", [])
    if not stops or stops[0] in adapter.tokens or config.model.tables[-1] in adapter.whole_tables(config.model):
        return
    special = [token["id"] for token in files.read_json(folder / "tokenizer.json").get("added_tokens", ())]
    others = sorted({*special, *range(head.shape[0] - 8, head.shape[0])} - {stops[0]}, key=lambda n: abs(n - stops[0]))
    (own,) = stored.rows(head, stops[:1])
    compared = stored.rows(head, [number for number in others if 0 <= number < head.shape[0]][:_MOST_COMPARED])
    usual = np.median(np.linalg.norm(stored.rows(head, range(0, head.shape[0], head.shape[0] // 64 + 1)), axis=1))
    if min(np.linalg.norm(own), np.linalg.norm(compared - own, axis=1).min()) < _ALIKE * usual:
        token = next(token for token, number in ids.items() if number == stops[0])
        print(
            f"Warning: {config.model.source} seems never to have trained {token}, which ends each reply. An adapter "
            f"cannot learn to stop unless it trains that token's rows. Add 'adapter.tokens=[{stops[0]}]'.",
            file=sys.stderr,
        )
