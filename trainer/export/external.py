"""Exports a model of transformers as its folder or as a PEFT adapter, and a user's own model as a state dict."""

import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from keepstep.errors import UserError
from keepstep.run.folder import RunFolder
from keepstep.trainer import initial_weights
from keepstep.trainer.config import Config
from keepstep.trainer.config.shape import Shapes
from keepstep.trainer.export import peft, weight_files
from keepstep.trainer.export.weights import Weights
from keepstep.trainer.external import adapter, building
from keepstep.trainer.external.experts import standard_modules
from keepstep.trainer.external.wrapper import call, logits_of


class ExternalExporter:
    """`trained`, `quantized` and `transposed` are as in `Weights`."""

    def __init__(self, run: RunFolder, config: Config, biases: list[str]) -> None:
        """`biases` are the routers' biases that the checkpoints hold."""
        if config.model.custom or config.loss.custom:
            sys.path.append(str(run.code))  # makes the user's frozen modules importable
        self._config, self._module, self._model = config, building.module(config), building.wrapped(config)
        initial_weights.fill_buffers(self._module, config)
        self._buffers = initial_weights.stored_buffers(self._module)
        self._shapes: Shapes = {name: tuple(weight.shape) for name, weight in self._module.named_parameters()}
        as_trained = self._model.weights().items()
        self.trained: Shapes = {name: tuple(weight.shape) for name, weight in as_trained if weight.requires_grad}
        trained_biases: Shapes = {name: tuple(self._buffers[name].shape) for name in biases}
        self._trained_biases, self.trained = trained_biases, self.trained | trained_biases
        self._experts = standard_modules(self._model.module)
        self.transposed = {path for path, layer in self._experts.items() if layer.is_transposed}
        self.quantized = {name for name, weight in as_trained if weight.dtype == torch.uint8}

    def write_model(self, folder: Path, weights: Weights) -> None:
        if self._config.model.custom:
            save_file(self._state_dict(weights), folder / "model.safetensors", {"format": "pt"})
            return
        weight_files.write(folder, self._shapes, partial(self._as_stored, weights))
        settings, source = self._module.config, self._config.resolved.source_folder
        settings.dtype, settings.architectures = weights.dtype, [type(self._module).__name__]
        for key in ("quantization_config", *(() if self._config.model.trust_remote_code else ("auto_map",))):
            vars(settings).pop(key, None)
        settings.to_json_file(folder / "config.json")
        code = source.glob("*.py") if self._config.model.trust_remote_code else ()
        for path in (*code, *source.glob("*processor_config.json")):  # processor configs are for images and audio
            shutil.copyfile(path, folder / path.name)

    def write_adapter(self, folder: Path, trained: dict[str, Tensor]) -> None:
        if problem := adapter.why_only_merged(self._model):
            raise UserError(f"{problem}. Export it with --merge.")
        factors = peft.factors_in(trained)
        names: dict[object, str] = {weight: name for name, weight in self._model.weights().items()}
        layers = adapter.whole_tables(self._model, self._config.adapter)
        tables = {path: trained[names[layer.weight]] for path, layer in layers.items()}
        linear = {layer: pair for layer, pair in factors.items() if pair[0].ndim == 2}
        settings: dict[str, Any] = {"target_modules": list(linear)}
        if self._config.adapter.adapts_experts:
            stacks = {
                path: [name for name, _ in layer.named_parameters(recurse=False)]
                for path, layer in self._experts.items()
            }
            expert_settings, of_experts = peft.of_experts(factors, stacks)
            settings, linear = settings | expert_settings, linear | of_experts
        peft.write(folder, self._config, settings, linear, tables, rows={})

    def logits(self, weights: Weights, tokens: Tensor) -> Tensor:
        state = {name: t if name in self._buffers else t.float() for name, t in self._state_dict(weights).items()}
        self._module.load_state_dict(state, assign=True)
        return logits_of(call(self._module.eval(), False, tokens))

    def _as_stored(self, weights: Weights, shapes: Shapes) -> dict[str, Tensor]:
        """These weights, with the names and layout of transformers' files. The first file also gets the buffers."""
        from transformers.core_model_loading import revert_weight_conversion

        is_first = next(iter(self._shapes)) in shapes
        tensors = weights.read(shapes) | (self._read_buffers(weights) if is_first else {})
        return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(self._module, tensors).items()}

    def _read_buffers(self, weights: Weights) -> dict[str, Tensor]:
        """A router's bias stays in fp32, as transformers keeps it."""
        return self._buffers | replace(weights, dtype=torch.float32).read(self._trained_biases)

    def _state_dict(self, weights: Weights) -> dict[str, Tensor]:
        """The full state dict, with a separate copy of a tied weight under each of its names."""
        tensors, state = weights.read(self._shapes), self._read_buffers(weights)
        names = {weight: name for name, weight in self._module.named_parameters()}
        for name, weight in self._module.named_parameters(remove_duplicate=False):
            state[name] = tensors[name] if name in tensors else tensors[names[weight]].clone()
        return {name: tensor.contiguous() for name, tensor in state.items()}
