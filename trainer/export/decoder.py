"""Exports our decoder as the model of transformers that it equals."""

import importlib
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from keepstep.errors import UserError
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder
from keepstep.trainer import initial_weights
from keepstep.trainer.config import Config
from keepstep.trainer.config.shape import Shapes
from keepstep.trainer.export import check, peft, weight_files
from keepstep.trainer.export.weights import Weights, whole_shard
from keepstep.trainer.model import hf

_PACKAGES = ("keepstep", "trainer")
_DECODERS = ("keepstep.trainer.model.decoder", "trainer.model.decoder")  # the second is its name before version 0.2.0


class DecoderExporter:
    """`trained` and `quantized` are as in `Weights`."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        self._run, self._config = run, config
        model, adapter = config.model, config.adapter
        self.trained = model.tensors if adapter.kind == "none" else adapter.tensors(model)
        linears = tuple(f".{layer}.weight" for layer in model.linears)
        self.quantized = {name for name in model.tensors if adapter.kind == "qlora" and name.endswith(linears)}

    def write_model(self, folder: Path, weights: Weights) -> None:
        model, seq_len, source = self._config.model, self._config.data.seq_len, self._config.resolved.weights
        weight_files.write(folder, model.tensors, partial(self._as_stored, weights))
        if source_settings := source and files.read_json(Path(source, "config.json")):
            settings = hf.of_tuned(source_settings, model, seq_len)
        else:
            settings = hf.describe(model, seq_len)
        settings["dtype"] = str(weights.dtype).removeprefix("torch.")
        (folder / "config.json").write_text(json.dumps(settings, indent=2))

    def write_adapter(self, folder: Path, trained: dict[str, Tensor]) -> None:
        config, model, adapter = self._config, self._config.model, self._config.adapter
        if config.resolved.rope_keys:
            raise UserError(f"An adapter cannot carry the run's model.{config.resolved.rope_keys[0]}. Add --merge.")
        factors = self._fused(peft.factors_in(trained))
        depth = 2 if model.gpt else 1  # GPT-2 has a c_proj in both attn and mlp, so its names include the parent
        counts = {".".join(layer.split(".")[-depth:]): len(a) // adapter.rank for layer, (a, _) in factors.items()}
        settings = {
            "target_modules": list(counts),
            "rank_pattern": {name: count * adapter.rank for name, count in counts.items() if count > 1},
            "alpha_pattern": {name: count * adapter.alpha for name, count in counts.items() if count > 1},
            "fan_in_fan_out": model.gpt,
        }
        tables = {self._path_of(name): trained[f"{name}.weight"] for name in adapter.whole_tables(model)}
        if tables and model.tie_embeddings:
            tables["lm_head"] = trained["embed_tokens.weight"]
        rows = {}
        for name in adapter.row_tables(model):  # PEFT's rows replace the base model's, while ours are added to them
            base = torch.empty(model.vocab, model.dim)
            initial_weights.fill([whole_shard(f"{name}.weight", base)], config)
            rows[self._path_of(name)] = base[list(map(int, adapter.tokens))] + trained[f"{name}_rows.delta"]
        peft.write(folder, config, settings, factors, tables, rows)

    def logits(self, weights: Weights, tokens: Tensor) -> Tensor:
        """The logits of the decoder in the run's frozen code, which someone may have edited."""
        decoder, shape = _frozen_decoder(self._run), self._config.model
        keys = {each.name for each in fields(decoder.Model)} & vars(shape).keys()
        with torch.device("meta"):
            model = decoder.Decoder(decoder.Model(**{key: getattr(shape, key) for key in keys}))
        if extra := model.state_dict().keys() - shape.tensors.keys():
            raise check.mismatch(f"the run's decoder has the weight {min(extra)}, which transformers has no place for")
        tensors = weights.read(shape.tensors)
        model.load_state_dict({name: tensors.pop(name).float() for name in list(tensors)}, assign=True)
        result: Tensor = model(tokens)
        return result

    def _as_stored(self, weights: Weights, shapes: Shapes) -> dict[str, Tensor]:
        """These weights, with Hugging Face's names and layout."""
        stored, views = {}, {}
        for name, shape in shapes.items():
            place = hf.place(self._config.model, name)
            if place.name not in stored:
                stored[place.name] = torch.empty(place.stored_shape(shape), dtype=weights.dtype)
            views[name] = place.view(stored[place.name])
        weights.fill(views)
        return stored

    def _fused(self, factors: peft.Factors) -> peft.Factors:
        """The factors by Hugging Face's layers. GPT-2 fuses q, k and v, so their updates become one of higher rank."""
        all_a, all_b = defaultdict(list), defaultdict(list)
        for layer, (a, b) in factors.items():
            place = hf.place(self._config.model, f"{layer}.weight")
            padded = torch.cat([b if part == place.part else torch.zeros_like(b) for part in range(place.parts)])
            all_a[self._path_of(layer)].append(a)
            all_b[self._path_of(layer)].append(padded)
        return {layer: (torch.cat(all_a[layer]), torch.cat(all_b[layer], 1)) for layer in all_a}

    def _path_of(self, layer: str) -> str:
        """The path of one of our layers in the model of transformers."""
        return hf.place(self._config.model, f"{layer}.weight").name.removesuffix(".weight")


def _frozen_decoder(run: RunFolder) -> Any:
    """The decoder's module from the run's code, or the installed one if the run has no code."""
    for name in _DECODERS:
        if storage.exists(run.code / f"{name.replace('.', '/')}.py"):
            with _importing_from(run.code):
                return importlib.import_module(name)
    return importlib.import_module(_DECODERS[0])


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Inside this context, keepstep's packages are imported from `folder`."""

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _PACKAGES}

    installed = take_out()
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        take_out()
        sys.modules.update(installed)
        sys.path.remove(str(folder))
