"""Writes an adapter in PEFT's format."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from keepstep.trainer.config import Config

WEIGHTS_FILE = "adapter_model.safetensors"

Factors = dict[str, tuple[Tensor, Tensor]]  # LoRA's A and B, by layer


def factors_in(trained: dict[str, Tensor]) -> Factors:
    layers = [name.removesuffix(".lora_A") for name in trained if name.endswith(".lora_A")]
    return {layer: (trained[f"{layer}.lora_A"], trained[f"{layer}.lora_B"]) for layer in layers}


def of_experts(factors: Factors, parameters: dict[str, list[str]]) -> tuple[dict[str, Any], Factors]:
    """The experts' settings and factors as PEFT has them. `parameters` lists those of each experts module, in order.

    PEFT wraps the module once for each adapted stack, the first innermost, and joins all experts' factors.
    """
    targets, joined = [], Factors()
    for path, names in parameters.items():
        stacks = [f"{path}.{name}" for name in names if f"{path}.{name}_adapter" in factors]
        for depth, stack in enumerate(reversed(stacks)):
            a, b = factors[f"{stack}_adapter"]
            joined[path + ".base_layer" * depth] = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1).contiguous()
        targets += stacks
    return {"target_parameters": targets, "lora_dropout": 0.0}, joined  # it refuses these together with dropout


def write(
    folder: Path,
    config: Config,
    settings: dict[str, Any],
    factors: Factors,
    tables: dict[str, Tensor],
    rows: dict[str, Tensor],
) -> None:
    """Writes an adapter's files. Layers go by their paths in the model of transformers.

    `settings` are the keys of PEFT's config that depend on the model. `tables` are the embedding and head that have
    trained in full, and `rows` are the rows of `adapter.tokens` in those that have not.
    """
    model, adapter, tensors = config.model, config.adapter, dict[str, Tensor]()
    for layer, (a, b) in factors.items():
        tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
    for layer, table in tables.items():
        tensors[f"{layer}.weight"] = table.clone()  # PEFT stores a separate copy of each tied table
    for layer, values in rows.items():
        tensors[f"{layer}.token_adapter.trainable_tokens_delta"] = values
    save_file({f"base_model.model.{name}": t for name, t in tensors.items()}, folder / WEIGHTS_FILE, {"format": "pt"})

    peft_config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.source,
        "revision": None if model.source == config.resolved.weights else model.revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "inference_mode": True,
        **settings,
    }
    if tables:
        peft_config["modules_to_save"] = [layer.rpartition(".")[2] for layer in tables]
    if rows:
        peft_config["trainable_token_indices"] = {layer.rpartition(".")[2]: adapter.tokens for layer in rows}
    (folder / "adapter_config.json").write_text(json.dumps(peft_config, indent=2))


def cast(folder: Path, dtype: torch.dtype) -> None:
    """Casts the adapter that has been written to `folder`."""
    rounded = {name: tensor.to(dtype, copy=True) for name, tensor in load_file(folder / WEIGHTS_FILE).items()}
    save_file(rounded, folder / WEIGHTS_FILE, {"format": "pt"})
