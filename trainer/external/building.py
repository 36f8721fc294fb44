"""Builds a model of transformers, or a user's own, with its weights on the meta device and its buffers filled."""

import inspect
import json
import pkgutil
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from keepstep.errors import UserError
from keepstep.trainer.config import Config, Model
from keepstep.trainer.external import adapter, routing
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.model import hf_import, stored
from keepstep.trainer.model.loss import objective

_LARGE = 2**27  # a tensor with at least this many values is assumed to be a weight


def wrapped(config: Config) -> ExternalModel:
    """The model as it trains. It needs `resolved.survey`."""
    survey = config.resolved.survey
    assert survey
    model = ExternalModel(module(config), survey, config.model, config.precision, objective(config.loss))
    for name, weight in model.weights().items():
        if f"{name}.".startswith(tuple(f"{path}." for path in survey.unused)):
            weight.requires_grad_(False)
    adapter.adapt(model, survey.linears, config)
    return model


def module(
    config: Config,
    is_real: Callable[[int], bool] = lambda _: False,
    made: list[nn.Parameter] | None = None,
    seed: int | None = None,
    options: dict[str, str] | None = None,
) -> Any:
    """Builds the unwrapped module, by default with all parameters on the meta device.

    Parameters are numbered in order of creation, and are appended to `made` in that order. Where `is_real(number)` is
    true, the parameter gets memory, and the initial values that the model's own code gives it.
    """
    placed: list[nn.Parameter] = []
    stand_ins = WeakTensorKeyDictionary()  # the number in `placed` of each parameter that has been seen

    def place(_: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter in stand_ins:  # a known parameter is registered again, to tie weights
            return placed[int(stand_ins[parameter])]
        if not is_real(len(placed)):
            placed.append(nn.Parameter(parameter.to("meta"), parameter.requires_grad))
        elif parameter.is_meta:
            raise ValueError(f"its code gives the parameter {name} no values")
        else:
            placed.append(parameter)
        stand_ins[parameter] = stand_ins[placed[-1]] = len(placed) - 1
        return placed[-1]

    seed = config.run.seed if seed is None else seed
    hook: Any = nn.modules.module.register_module_parameter_registration_hook
    with hook(place), _NoLargeAllocations(lambda: not is_real(len(placed))), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        built = (
            _custom(config.model, config.data.seq_len)
            if config.model.custom
            else _of_transformers(config, options or {})
        )
    if made is not None:
        made += placed
    return built


class _NoLargeAllocations(TorchFunctionMode):
    """Redirects allocations so large that they must be weights to the meta device.

    A stack of experts may be more than a host can allocate, even briefly.
    """

    def __init__(self, applies: Callable[[], bool]) -> None:
        super().__init__()
        self._applies = applies

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros) and self._applies():
            on_meta = function(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() >= _LARGE:
                return on_meta
        return function(*args, **kwargs)


def settings(config: Config) -> Any:
    """The model's transformers config as it was when the run began, even if the source's file has since changed."""
    hf_import.quietly()
    from transformers import AutoConfig

    model, source = config.model, config.resolved.source_folder
    if model.trust_remote_code:
        if model.source == str(source) and not str(model.revision).startswith(stored.description_hash(source)):
            raise UserError(f"The code or config.json in {source} has changed since the run began")
        found = AutoConfig.from_pretrained(source, trust_remote_code=True)
    else:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(config.resolved.transformers_config)
            found = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if model.vocab_size:
        text = found.get_text_config()
        # Some models have further tables with a row for each token, as Gemma has for each layer.
        tables = [key for key, rows in vars(text).items() if key.startswith("vocab_size") and rows == text.vocab_size]
        for key in ("vocab_size", *tables):
            setattr(text, key, model.vocab_size)
    return found


def checked_settings(config: Config) -> Any:
    """Like `settings`, with the checks made at launch.

    Refuses a source that the installed transformers cannot train as a causal language model.
    """
    hf_import.quietly()
    import transformers

    model, stated = config.model, json.loads(config.resolved.transformers_config)
    kind, has_code = stated.get("model_type"), bool(stated.get("auto_map"))
    if model.trust_remote_code and has_code:
        return settings(config)
    if kind not in transformers.CONFIG_MAPPING:
        remedy = "To run the code that comes with it, add model.trust_remote_code=true." if has_code else "Upgrade it."
        raise UserError(
            f"{model.source} is a {kind} model, which transformers {transformers.__version__} lacks. {remedy}"
        )
    found = settings(config)
    if type(found) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"{model.source} is a {kind} model, which is not a causal language model.")
    if has_code:
        problem = f"the code in {model.source}'s auto_map is not run without model.trust_remote_code=true"
        print(f"Warning: {problem}. It trains as transformers' own {kind}.", file=sys.stderr)
    _check_settings(found.get_text_config(), str(model.source), config.data.seq_len)
    return found


def _check_settings(text: Any, source: str, seq_len: int) -> None:
    most, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None)
    if isinstance(most, int) and 0 < most < seq_len:
        if not rope:
            raise UserError(f"data.seq_len={seq_len}, but {source} has only {most} positions. Lower it.")
        if "'dynamic'" in repr(rope):
            problem = f"Past {most} positions, the dynamic RoPE of {source} depends on the samples that it has seen"
            raise UserError(f"{problem}, which a restart would forget. Lower data.seq_len, or use another rope_type.")
    for key in ("layerdrop", "decoder_layerdrop"):
        if getattr(text, key, 0):
            raise UserError(f"{source} has {key}, and all ranks must run all blocks. Set it to 0 in its config.json.")


def preload(config: Config) -> None:
    """Imports the model's code ahead of time, since that takes seconds.

    Remote code is skipped: it would be read from storage, which may be down.
    """
    if config.resolved.survey and not config.model.trust_remote_code:
        described = settings(config)
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        MODEL_FOR_CAUSAL_LM_MAPPING.get(type(described), None)  # this look-up imports the model's module


def _of_transformers(config: Config, options: dict[str, str]) -> Any:
    described = settings(config)
    from transformers import AutoModelForCausalLM

    if config.resolved.survey and config.resolved.survey.attention:
        options = {"attn_implementation": config.resolved.survey.attention} | options
    trust = config.model.trust_remote_code
    built = AutoModelForCausalLM.from_config(described, dtype=torch.float32, trust_remote_code=trust, **options)
    routing.turn_biases_into_buffers(built)
    return built


def _custom(model: Model, seq_len: int) -> nn.Module:
    options: dict[str, Any] = dict(model.custom)
    function = pkgutil.resolve_name(options.pop("_target_"))
    known = {"vocab_size": model.vocab, "seq_len": seq_len}
    wanted = {name: value for name, value in known.items() if name in inspect.signature(function).parameters}
    built = function(**wanted | options)
    if not isinstance(built, nn.Module):
        raise TypeError(f"it returns a {type(built).__name__}, and not a torch.nn.Module")
    return built
