"""Reads and writes a run's frozen config."""

import os
import pkgutil
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import yaml

from keepstep.errors import UserError
from keepstep.launch.config import LaunchConfig, schema
from keepstep.run import files, storage
from keepstep.run.folder import FORMAT, RunFolder

C = TypeVar("C", bound=LaunchConfig)

_OF_THE_TRAINER = "keepstep.trainer.config:Config"  # the built-in trainer's config, imported only for its runs


def read(run: RunFolder) -> LaunchConfig:
    """The config, as the class of the run's workload."""
    plain = _load(run)
    return _parse(LaunchConfig if _is_of_a_script(plain) else pkgutil.resolve_name(_OF_THE_TRAINER), plain)


def read_as(cls: type[C], run: RunFolder) -> C:
    return _parse(cls, _load(run))


def write(run: RunFolder, config: LaunchConfig) -> None:
    files.replace(run.shareable_config, as_yaml(config.redacted()))
    files.replace(run.config_file, as_yaml(asdict(config)), mode=0o600)


def as_yaml(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _load(run: RunFolder) -> Any:
    try:
        version = files.read_json(run.marker)["format"]
        plain = yaml.safe_load(storage.retry_briefly(lambda: _readable_file(run).read_bytes()))
    except (ValueError, KeyError, yaml.YAMLError) as error:
        raise UserError(f"run.json or config.yaml in {run.path} is damaged: {error}") from None
    if version != FORMAT:
        raise UserError(f"{run.path} has format {version}, from a newer release. Upgrade keepstep.")
    if _is_of_a_script(plain) and "on_divergence" not in plain["recovery"]:
        plain["recovery"]["max_skipped_batches"] = 0  # release 0.1.0 stored the default, and skipped none
    return plain


def _is_of_a_script(plain: Any) -> bool:
    return isinstance(plain, dict) and bool((plain.get("resolved") or {}).get("script"))


def _parse(cls: type[C], plain: Any) -> C:
    """Parses the config and ignores unknown keys, which another version of keepstep may have stored."""
    return schema.parse(cls, plain, strict=False)


def _readable_file(run: RunFolder) -> Path:
    is_anothers = run.config_file.stat().st_uid != os.geteuid() and not os.access(run.config_file, os.R_OK)
    return run.shareable_config if is_anothers else run.config_file
