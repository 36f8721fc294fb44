"""A run's identity: the folder that a config maps to, and the changes of config that affect its result."""

import json
from pathlib import Path
from typing import Any

import xxhash

from keepstep.launch.config import LaunchConfig

DEFAULT_HOME = Path("runs")
_LABELS = {"resolved.data": "data (contents, tokenizer)", "resolved.val_data": "data.val_path (contents)"}

Changes = dict[str, tuple[Any, Any]]


def folder_of(config: LaunchConfig, member: str | None) -> Path:
    """run.dir, or else runs/MODEL-HASH, from the settings that affect the result. `member` names a sweep's run."""
    if config.run.dir:
        return Path(config.run.dir, member or "")
    chosen = config.workload.naming_settings()
    digest = xxhash.xxh3_64_hexdigest(json.dumps(chosen, sort_keys=True).encode())[:8]
    name = config.workload_info.name().removesuffix(".py")
    return Path(DEFAULT_HOME, "-".join(filter(None, (name, member, digest))))


def changes(old: LaunchConfig, new: LaunchConfig) -> Changes:
    before, after = old.workload.result_settings(), new.workload.result_settings()
    return {key: (before.get(key), after.get(key)) for key in after | before if before.get(key) != after.get(key)}


def show(changed: Changes) -> str:
    return "\n".join(f"  {_LABELS.get(key, key)}: {old} -> {new}" for key, (old, new) in changed.items())
