"""Puts the run's tokenizer into an export, and checks it as the export's users will load it."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from keepstep.errors import RunError
from keepstep.run import files
from keepstep.trainer import tokenizer_files
from keepstep.trainer.config import Model

_PROBE = "The  2024 fords weren't dry.\n\n\tdef f(x):  return 1234567 # é e\u0301 中文 🙂 "


def export(saved: Path, folder: Path, model: Model, source: Path, is_adapter: bool) -> None:
    """Writes the tokenizer in `saved` to the export, and its special tokens to the export's configs.

    `source` is the folder of the pretrained model, if there is one.
    """
    tokenizer = write(saved, folder)
    # The token that ends a reply. Only a run with fine-tuning data has one.
    reply_ends = files.read_json(saved / "generation_config.json").get("eos_token_id", [])
    _write_special_tokens(folder, model, source, tokenizer, reply_ends)
    if reply_ends and is_adapter:
        print(
            f"Replies end with {tokenizer.convert_ids_to_tokens(reply_ends[0])}. PEFT does not read the adapter's "
            f"generation_config.json, so call generate(eos_token_id={reply_ends[0]})."
        )


def write(saved: Path, folder: Path) -> Any:
    """Copies the tokenizer in `saved` into the export, and returns the run's tokenizer.

    If the copy is not portable or loads differently, the files are rewritten. Call this once the folder has the model's
    config, since that can change which class is loaded.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    ours = AutoTokenizer.from_pretrained(saved, trust_remote_code=False)
    shutil.copytree(saved, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("generation_config.json"))
    if tokenizer_files.is_portable(folder) and not _difference(ours, folder):
        return ours
    for own_class in (False, True):
        tokenizer_files.write(ours, folder, own_class)
        if not (difference := _difference(ours, folder)):
            return ours
    raise RunError(
        f"Nothing was exported, since transformers would load another tokenizer than the run's: {difference}"
    )


def _write_special_tokens(folder: Path, model: Model, source: Path, tokenizer: Any, reply_ends: list[int]) -> None:
    """Writes the special token ids. Generation stops at the source's stop tokens, and at the one that ends a reply."""
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    generation = {}
    if model.is_pretrained:
        generation = files.read_json(source / "generation_config.json")
    elif not model.custom:
        (folder / "config.json").write_text(json.dumps(files.read_json(folder / "config.json") | ids, indent=2))
    stops = generation.get("eos_token_id") or []
    stops = [*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id, *reply_ends]
    generation = ids | generation | {"eos_token_id": list(dict.fromkeys(stops))}
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))


def _difference(ours: Any, folder: Path) -> str | None:
    from transformers import AutoTokenizer

    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each tokenizer class and file parser raises its own exception types
        return str(error)
    text = _PROBE + " a".join(list(ours.get_added_vocab())[:300])
    wanted, found = (each(text)["input_ids"] for each in (ours, theirs))
    if found != wanted:
        return f"a probe text gives the ids {found[:8]}..., and not {wanted[:8]}..."
    if theirs.decode(found) != ours.decode(wanted):
        return "the ids of a probe text give another text."
    same = (theirs.eos_token_id, theirs.chat_template) == (ours.eos_token_id, ours.chat_template)
    return None if same else "it has another end token or chat template."
