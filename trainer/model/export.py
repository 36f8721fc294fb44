"""Writes a checkpoint's weights as a Hugging Face model folder."""

import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trainer.checkpoint import load, manifest
from trainer.checkpoint.boxes import Box
from trainer.checkpoint.reader import Reader
from trainer.config import Config, Model
from trainer.errors import UserError
from trainer.folder import RunFolder
from trainer.model.decoder import LLAMA3_ROPE, Decoder
from trainer.parallel.engine import WEIGHTS, Piece

SHARD_VALUES = 10**9  # per file, and so in memory at once


def export(run: RunFolder, checkpoint: Path, out: Path, dtype: str) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Name a new one.")
    config = run.config()
    readers = Reader.of_folder(checkpoint, manifest.read(checkpoint))
    draft = out.with_name(f".{out.name}.{uuid.uuid4().hex}")
    try:
        shutil.copytree(run.tokenizer, draft)
        shards = list(_shards(config.model))
        where: dict[str, str] = {}
        for number, shapes in enumerate(shards, 1):
            tensors = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, shape in shapes.items()}
            pieces = [Piece(WEIGHTS + n, shapes[n], Box.whole(shapes[n]), t) for n, t in tensors.items()]
            load.fill(pieces, readers)
            part = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
            named = {(n if n.startswith("lm_head") else f"model.{n}"): t for n, t in tensors.items()}
            save_file(named, draft / f"model{part}.safetensors", {"format": "pt"})
            where |= dict.fromkeys(named, f"model{part}.safetensors")
        if len(shards) > 1:
            size = config.model.parameters * getattr(torch, dtype).itemsize
            index = {"metadata": {"total_size": size}, "weight_map": where}
            (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        (draft / "config.json").write_text(json.dumps(_describe(config, draft) | {"dtype": dtype}, indent=2))
        for path in draft.glob("*.safetensors"):  # they are made for the owner alone
            shutil.copymode(draft / "config.json", path)
        if out.exists():  # a shell may be standing in it
            for path in list(draft.iterdir()):
                path.rename(out / path.name)
        else:
            draft.rename(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _shards(shape: Model) -> Iterator[dict[str, tuple[int, ...]]]:
    with torch.device("meta"):
        model = Decoder(shape)
    shard: dict[str, tuple[int, ...]] = {}
    values = 0
    for name, parameter in model.named_parameters():
        if shard and values + parameter.numel() > SHARD_VALUES:
            yield shard
            shard, values = {}, 0
        shard[name] = tuple(parameter.shape)
        values += parameter.numel()
    yield shard


def _describe(config: Config, tokenizer_folder: Path) -> dict[str, Any]:
    from transformers import AutoTokenizer

    shape, tokenizer = config.model, AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False)
    scaling = shape.rope_scaling and {"rope_type": "llama3", "factor": shape.rope_scaling, **LLAMA3_ROPE}
    stretched = int(LLAMA3_ROPE["original_max_position_embeddings"] * (shape.rope_scaling or 0))
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": shape.dim,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.ffn,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tie_embeddings,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling,
        "max_position_embeddings": max(config.data.seq_len, stretched),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
