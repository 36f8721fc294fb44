"""Reads a model's pretrained weights under the names that transformers gives them in memory.

The files may use other names, or hold one matrix for each expert where the model has a single stacked tensor.
transformers' conversion rules map between the two.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keepstep.errors import UserError
from keepstep.trainer.model import pretrained, stored
from keepstep.trainer.model.stored import Entry

_FLOATS = ("F64", "F32", "F16", "BF16")
_LEFTOVERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


class Source:
    def __init__(self, files: stored.Stored, module: Any) -> None:
        """`module` is the bare model, on the meta device."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        self._folder, self._module = files.folder, module
        self._state = state = module.state_dict(keep_vars=True)
        first_names = {tensor: name for name, tensor in reversed(state.items())}  # a tied weight has several names
        rules = get_model_conversion_mapping(module)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings: list[Any] = [rule for rule in rules if rule not in converters]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._plain: defaultdict[str, list[Entry]] = defaultdict(list)
        # Stored tensors that need conversion, by the name of the conversion's first output.
        self._converted: defaultdict[str, list[tuple[str, Entry]]] = defaultdict(list)
        self._unplaced: list[str] = []
        for entry in sorted(files.entries.values(), key=lambda entry: dot_natural_key(entry.name)):
            name, pattern = rename_source_key(entry.name, renamings, converters, module.base_model_prefix, state)
            if name not in state and entry.name in state:
                name, pattern = entry.name, None
            if name not in state:
                self._unplaced.append(name)
            elif pattern:
                self._converted[name].append((pattern, entry))
            else:
                self._plain[first_names[state[name]]].append(entry)

    def read(self, names: Container[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields those of the named tensors that the files have. One that needs no conversion is memory-mapped."""
        for name, (entry, *_) in self._plain.items():
            if name in names:
                yield name, pretrained.mapped(entry)
        for first in self._converted:
            if any(name in names for name in self._convert(first, _empty)):
                results = self._convert(first, pretrained.mapped)
                yield from ((name, tensor) for name, tensor in results.items() if name in names)

    def check(self, grown: set[str]) -> list[str]:
        """Refuses files that do not fit the model. Returns the names of stored tensors that the model does not use.

        `grown` names the embeddings and heads that may have fewer rows in the files, because tokens were added.
        """
        shapes = {name: entries[0].shape for name, entries in self._plain.items()}
        for first in self._converted:
            shapes |= {name: tuple(tensor.shape) for name, tensor in self._convert(first, _empty).items()}
        weights = dict(self._module.named_parameters())
        if missing := weights.keys() - shapes.keys():
            raise UserError(f"{self._folder} lacks the weight {min(missing)}.")
        for name, shape in shapes.items():
            wanted, kept = tuple(self._state[name].shape), slice(int(name in grown), None)
            if shape[kept] != wanted[kept] or shape[:1] > wanted[:1]:
                raise UserError(f"In {self._folder}, {name} has the shape {shape}, and config.json gives {wanted}.")
        for name, entries in self._plain.items():
            if name in weights and entries[0].dtype not in _FLOATS:
                raise UserError(f"In {self._folder}, {name} is {entries[0].dtype}. Quantized weights cannot train.")
            stored.check_tied(entries)
        expected = (*_LEFTOVERS, *(self._module._keys_to_ignore_on_load_unexpected or ()))
        return [name for name in self._unplaced if not any(re.search(pattern, name) for pattern in expected)]

    def _convert(self, first: str, load: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        parts = self._converted[first]
        converter: Any = deepcopy(self._converters[parts[0][0]])
        for pattern, entry in parts:
            converter.add_tensor(first, entry.name, pattern, partial(load, entry))
        results = converter.convert(first, model=self._module, config=self._module.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def _empty(entry: Entry) -> Tensor:
    return torch.empty(entry.shape, device="meta")
