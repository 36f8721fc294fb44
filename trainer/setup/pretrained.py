"""Turns `model.source` into a shape, a pinned revision and a folder of weights. No remote code runs here."""

import sys
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from keepstep import conf
from keepstep.errors import UserError
from keepstep.launch.config import schema
from keepstep.run import files
from keepstep.trainer.config import Config, Model
from keepstep.trainer.model import hf, stored
from keepstep.trainer.setup import external

_GPT_DROPOUTS = ("attn_pdrop", "embd_pdrop", "resid_pdrop")
# The defaults of transformers, for keys that config.json leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "gpt2": {"tie_word_embeddings": True, "n_positions": 1024, **dict.fromkeys(_GPT_DROPOUTS, 0.1)},
}
# Settings that would change the arithmetic, and the values that we implement.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "partial_rotary_factor": (1, None),
    "scale_attn_weights": (True,),
    **dict.fromkeys(("attention_bias", "mlp_bias", "rope_interleaved"), (False, None)),
    **dict.fromkeys(("add_cross_attention", "scale_attn_by_inverse_layer_idx"), (False, None)),
    "quantization_config": (None,),
    "is_causal": (True, None),
}
# Keys that transformers does not read for these families.
_UNREAD = {"mistral": ("attention_bias", "mlp_bias"), "qwen2": ("attention_bias", "mlp_bias"), "qwen3": ("mlp_bias",)}
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_type", "rope_context", "rope_low", "rope_high")
_DROPOUTS = ("attention_dropout", *_GPT_DROPOUTS)
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")


class NotOurs(UserError):
    """The source is a model that our decoder does not implement, but that transformers may support."""


def describe_any(config: Config, adapter_needs_source: bool = True) -> Config:
    """Like `describe`, but falls back to transformers for a model that our decoder does not implement."""
    try:
        return describe(config, adapter_needs_source)
    except NotOurs as error:
        print(f"Note: {error} It trains as model=transformers.", file=sys.stderr)
        return describe(replace(config, model=replace(config.model, implementation="transformers")))


def describe(config: Config, adapter_needs_source: bool = True) -> Config:
    """Fills in the model's shape and revision from model.source. Downloads all that it needs but the weights."""
    model = config.model
    external.check_keys(model, config.adapter)
    if not external.needs_source(config) and config.resolved.weights:
        return config
    if model.source and model.init_std != Model().init_std:
        raise UserError("model.init_std is for new weights, and model.source gives the weights. Leave the key out.")
    if not model.source:
        adapts = adapter_needs_source and config.adapter.kind != "none"
        if model.name == "pretrained" or adapts or config.data.tokenizer == "model":
            raise UserError(
                "Name the model to fine-tune: model=pretrained model.source=NAME_OR_FOLDER. "
                "For a model of your own, `keepstep export` makes such a folder."
            )
        return config
    if (
        model.name not in ("pretrained", "transformers")
        and Path(conf.__path__[0], "model", f"{model.name}.yaml").exists()
    ):
        raise UserError("model.source gives the shape too, so it goes with model=pretrained.")
    if (folder := Path(model.source).expanduser()).is_dir():
        folder = folder.resolve()
        model = replace(model, source=str(folder))
    else:
        folder = _download(model, (*_SMALL_FILES, "*.py") if model.trust_remote_code else _SMALL_FILES)
        model = replace(model, revision=folder.name)
    settings = files.read_json(folder / "config.json")
    if not settings:
        raise UserError(f"{model.source} has no config.json. For an adapter, name its base or a merged export.")
    if model.is_external:
        return external.described(replace(config, model=model), folder, settings)
    shape = _shape(settings, str(model.source), config.data.seq_len)
    shape = replace(shape, name=model.name, source=model.source, revision=model.revision)
    given = {
        key: value
        for key, value in asdict(model).items()
        if value != getattr(Model(), key) or key in config.resolved.rope_keys
    }
    changed = {key: value for key, value in given.items() if value != getattr(shape, key)}
    for key, value in changed.items():
        can_change = (key in _ROPE_KEYS and not shape.gpt) or (key == "vocab_size" and value > shape.vocab)
        if not can_change:
            raise UserError(f"model.{key}={value}, but {model.source} has {getattr(shape, key)}. Leave the key out.")
    if changed.get("rope_scaling") and not shape.rope_scaling and "rope_context" not in given:
        changed["rope_context"] = settings.get("max_position_embeddings", shape.rope_context)
    # rope_context is recorded along with rope_scaling, so that a later launch does not derive it again.
    rope_keys = [key for key in _ROPE_KEYS if key in changed or (key == "rope_context" and "rope_scaling" in changed)]
    resolved = replace(config.resolved, weights=str(folder), rope_keys=rope_keys)
    return replace(config, model=replace(shape, **changed), resolved=resolved)


def with_named_rope(config: Config, named: Collection[str]) -> Config:
    """Records which RoPE keys the command sets, since a key set to its default would otherwise look unset."""
    keys = [key for key in _ROPE_KEYS if f"model.{key}" in named and config.model.source]
    return replace(config, resolved=replace(config.resolved, rope_keys=keys)) if keys else config


def fetch(config: Config) -> Config:
    """Downloads the weights, and checks them against the shape. Call `describe` first."""
    model, folder = config.model, config.resolved.source_folder
    if not model.source:
        return config
    if not (local := str(folder) == model.source) and model.is_pretrained:
        sharded = (folder / "model.safetensors.index.json").exists()
        _download(model, stored.file_names(folder) if sharded else ["model.safetensors"])
    if config.data.tokenizer not in ("model", model.source) and model.is_pretrained:
        print(f"Warning: data.tokenizer={config.data.tokenizer} must have the ids of {model.source}.", file=sys.stderr)
    if model.is_external:
        fingerprint = external.description_hash(config)
        fingerprint += stored.Stored(folder).fingerprint() if model.is_pretrained else ""
    else:
        (weights := stored.Stored(folder)).check(model)
        _warn_of_what_is_left_out(model, folder)
        fingerprint = weights.fingerprint()
    if local and model.revision not in (None, fingerprint):
        held = "weights and config.json" if model.is_external else "weights"
        remedy = "Put them back, or set model.source to their new folder."
        raise UserError(f"{folder} does not hold the {held} of model.revision={model.revision}. {remedy}")
    return replace(config, model=replace(model, revision=fingerprint)) if local else config


def _warn_of_what_is_left_out(model: Model, folder: Path) -> None:
    settings = files.read_json(folder / "config.json")
    if dropouts := [f"{key}={settings[key]}" for key in _DROPOUTS if settings.get(key)]:
        print(f"Warning: training does not apply {model.source}'s {', '.join(dropouts)}.", file=sys.stderr)
    if settings.get("auto_map"):
        plain = hf.ARCHITECTURES[model.family]
        print(f"Warning: the code in {model.source}'s auto_map is never run. It trains as {plain}.", file=sys.stderr)


def _download(model: Model, names: Collection[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    disable_progress_bars()
    if sys.stderr.isatty() and "*.json" not in names:
        enable_progress_bars()
    try:
        wanted: dict[str, Any] = {"allow_patterns": list(names), "ignore_patterns": "*/*"}
        return Path(snapshot_download(str(model.source), revision=model.revision, **wanted))
    except Exception as error:  # the hub and its HTTP client each raise their own exception types
        problem = f"model.source={model.source} is no folder, and its download from the Hugging Face hub failed"
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{problem}: {reason}\nA gated model needs `hf auth login`.") from None


def _shape(given: dict[str, Any], source: str, seq_len: int) -> Model:
    def refuse(what: str) -> UserError:
        return UserError(f"{source} has {what}, which keepstep does not implement.")

    def not_ours(what: str) -> NotOurs:
        return NotOurs(f"{source} has {what}, which keepstep's decoder does not implement.")

    if (family := given.get("model_type")) not in hf.ARCHITECTURES:
        raise NotOurs(f"{source} is a {family} model, and keepstep's decoder has {', '.join(hf.ARCHITECTURES)}.")
    if given.get("architectures") not in (None, [hf.ARCHITECTURES[family]]):
        raise refuse(f"the architecture {given['architectures']}")
    rope = dict(given.get("rope_scaling") or given.get("rope_parameters") or {})
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    settings = {"rms_norm_eps": 1e-6, **_DEFAULTS.get(family, {}), **given, **rope}
    for key, values in (_SUPPORTED | {"rope_type": ("default", "linear", "llama3")}).items():
        if settings.get(key, values[0]) not in values and key not in _UNREAD.get(family, ()):
            raise not_ours(f"{key}={settings[key]}")
    # Qwen's auto_map names code that is now part of transformers, so it is safe to ignore. In other families, a class
    # that is not named after the family may compute anything.
    classes = [str(name).rpartition(".")[2].lower() for name in (given.get("auto_map") or {}).values()]
    if not family.startswith("qwen") and not all(name.startswith(family) for name in classes):
        remedy = f"Run it with {external.TRUSTING}, or delete that key to train a plain {family}."
        raise UserError(f"{refuse('code of its own in auto_map')} {remedy}")
    if rope["rope_type"] == "llama3":  # as in transformers, a top-level value overrides the one in rope_scaling
        key = "original_max_position_embeddings"
        if context := given.get(key) or rope.get(key) or given.get("max_position_embeddings"):
            settings[key] = context
    slides = family == "mistral" or (family.startswith("qwen") and settings.get("use_sliding_window"))
    if slides and seq_len > (window := settings.get("sliding_window", 4096) or seq_len):
        raise not_ours(f"sliding_window={window}, less than data.seq_len")

    keys = hf.COMMON_KEYS | (hf.GPT_KEYS if family == "gpt2" else hf.LLAMA_KEYS)
    scaling = {"linear": hf.ROPE_KEYS, "llama3": hf.ROPE_KEYS | hf.LLAMA3_KEYS}.get(rope["rope_type"], {})
    for key in (*(keys[ours] for ours in ("dim", "n_layers", "n_heads", "vocab_size")), *scaling.values()):
        if key not in settings:
            raise UserError(f"The config.json of {source} lacks {key}.")
    ours = {our: settings[their] for our, their in (keys | scaling).items() if their in settings}
    shape = schema.parse(Config, {"model": ours}).model
    return replace(shape, n_kv_heads=shape.kv_heads, ffn_dim=shape.ffn)
