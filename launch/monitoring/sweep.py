"""Finds the settings that tell several runs apart."""

from collections.abc import Mapping, Sequence

from keepstep.launch.config import LaunchConfig, schema

_MOST_KEYS = 6
_LONGEST = 40
_ALWAYS_DIFFER = ("run.dir", "wandb.name", "resolved.", "checkpoint.local.dir")


def differences(configs: Sequence[LaunchConfig]) -> list[dict[str, str]]:
    """For each config, its values of the keys that differ. Those that affect the result come first.

    Scripts are compared only with scripts, and runs of the built-in trainer with each other.
    """
    flats = [schema.flatten(config.shareable()) for config in configs]
    keys = [key for key in {key: None for flat in flats for key in flat} if not key.startswith(_ALWAYS_DIFFER)]
    scripts = [flat for flat, config in zip(flats, configs, strict=True) if config.script_name]
    built_in = [flat for flat, config in zip(flats, configs, strict=True) if not config.script_name]
    differing = [key for key in keys if _differs(key, scripts) or _differs(key, built_in)]
    results = {"data.path", *(key for config in configs for key in config.workload.result_settings())}
    shown = sorted(differing, key=lambda key: key not in results)[:_MOST_KEYS]
    return [{key: _short(flat.get(key)) for key in shown} for flat in flats]


def _differs(key: str, flats: Sequence[Mapping[str, object]]) -> bool:
    return any(flat.get(key) != flats[0].get(key) for flat in flats)


def _short(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if len(text) <= _LONGEST else f"...{text[3 - _LONGEST :]}"
