"""Composes typed configs from a command line, through Hydra. No other module sees a DictConfig."""

import argparse
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast
from unittest import mock

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from keepstep import conf
from keepstep.errors import UserError, suggest, warn
from keepstep.launch.config import LaunchConfig, schema, urls
from keepstep.launch.config.schema import key_of
from keepstep.trainer.config import Config, synonyms

_CONF = Path(conf.__file__).parent
_FREE_FORM_KEYS = re.compile(
    r"(launcher\.(env|sbatch|srun|pod)|data\.columns|(model|loss|optim)\.custom|eval\.sets)[.=]"
)
_LENGTHS = ("steps", "tokens", "epochs")


def _if_pretrained(then: int | float, otherwise: int | float, _root_: DictConfig) -> int | float:
    return then if _root_.model.init == "pretrained" else otherwise


# Hydra 1.3 and OmegaConf 2.3 need these two, which their next releases deprecate.
warnings.filterwarnings("ignore", r"(The version_base parameter|register_new_resolver\(\)) is deprecated")
OmegaConf.register_new_resolver("if_pretrained", _if_pretrained, replace=True)


def override(key: str, text: str) -> str:
    """A Hydra override that sets `key` to this text, quoted so that any character is safe."""
    return f"{key}={QuotedString(text, Quote.single).with_quotes()}"


def compose(args: list[str]) -> list[tuple[Config, str | None]]:
    """Each run's config, with a name if the run is part of a sweep.

    A flag such as --cfg only prints, and the list is then empty.
    """
    return [(config, name) for config, name, _ in members(args, sweeps_unasked=False)]


def members(args: list[str], sweeps_unasked: bool = True) -> list[tuple[Config, str | None, list[str]]]:
    """Like `compose`, but also returns each run's overrides.

    With `sweeps_unasked`, KEY=A,B starts a sweep even without --multirun.
    """
    if "--" in args[:-1]:
        raise UserError("Only `keepstep run`, `resume` and `drill` take a script after --.")
    runs: list[tuple[dict[str, Any], str | None, list[str]]] = []

    @hydra.main(config_path=str(_CONF), config_name="config", version_base="1.3")
    def collect(config: DictConfig) -> None:
        hydra_config, name = HydraConfig.get(), None
        if hydra_config.mode == RunMode.MULTIRUN:
            varied = [_without_credentials(o) for o in hydra_config.overrides.task if o.partition("=")[0] in swept]
            name = re.sub(r"[^\w.,=+-]", "_", ",".join(varied).replace("++", ""))[-160:].lstrip(".") or "run"
        runs.append((_plain(config), name, [*folder, *hydra_config.overrides.task]))

    finder = argparse.ArgumentParser("keepstep", add_help=False, allow_abbrev=False)
    finder.add_argument("--config-dir", "-cd")
    found, args = finder.parse_known_args(["--cfg" if arg == "-c" else arg for arg in args])  # -c alone would match -cd
    folder = [f"--config-dir={found.config_dir}"] if found.config_dir else []
    # argparse needs the overrides to be contiguous, so the sweep flag goes first.
    args = sorted(map(_allow_new_key, folder + args), key=lambda arg: arg not in ("-m", "--multirun"))
    with _as_user_errors(), tempfile.TemporaryDirectory() as hydra_dir:
        completing = "-sc" in args or "--shell-completion" in args
        overrides = [] if completing else [arg for arg in args if "=" in arg and not arg.startswith("-")]
        swept = {text.partition("=")[0] for text in overrides if _parsed(text).is_sweep_override()}
        if swept and sweeps_unasked and args[0] not in ("-m", "--multirun"):
            args.insert(0, "--multirun")
        if folder:
            _warn_of_shadowed_files(Path(found.config_dir))
        env = {"HYDRA_FULL_ERROR": "1", "KEEPSTEP_HYDRA_DIR": hydra_dir}
        if "query=bash" in args:  # Hydra knows nothing of subcommands
            line = os.environ.get("COMP_LINE", "")
            env["COMP_LINE"], takes_overrides = re.subn(r"\s(run|check|drill|plan)(?=\s)", "", line, count=1)
            if not takes_overrides:
                return []
        with mock.patch.dict(os.environ, env), mock.patch.object(sys, "argv", ["keepstep", *args]):
            collect()
    return [(_typed(data), name, own) for data, name, own in runs]


def _without_credentials(override: str) -> str:
    return re.sub(r"https?://[^\s'\"]+", lambda url: urls.label(url[0]), override)


def given_keys(args: list[str]) -> set[str]:
    """The dotted keys that a run's overrides set, either directly or through the config files that they select."""
    folders = _config_dirs(args)
    keys, choices = set[str](), [_search_path(folders)]
    with _as_user_errors(), hydra.initialize_config_dir(str(_CONF), version_base="1.3"):
        for text in (arg for arg in args if not arg.startswith("-")):
            key, value = key_of(text), _parsed(text).value()
            if isinstance(value, dict):
                keys |= schema.flatten({key: value}).keys()
            elif not any((folder / key).is_dir() for folder in (_CONF, *folders)):
                keys.add(key)
            elif not text.startswith("~"):
                choices.append(text)
        chosen = OmegaConf.to_container(hydra.compose("given", choices))
    return keys | schema.flatten(cast(dict[str, Any], chosen)).keys()


def amend(config: LaunchConfig, overrides: list[str]) -> Config:
    """Applies overrides to a frozen config. Only the keys and groups that they name change."""
    folders = _config_dirs(overrides)
    overrides = [_allow_new_key(text) for text in overrides if not text.startswith("--config-dir=")]
    with _as_user_errors(), hydra.initialize_config_dir(str(_CONF), version_base="1.3"):
        if swept := [text for text in overrides if _parsed(text).is_sweep_override()]:
            raise UserError(f"{swept[0]} is a sweep, and a run takes one value. Quote a text: \"KEY='a,b'\"")
        keys = [_parsed(text).key_or_group for text in overrides]
        if "recipe" in keys:
            raise UserError("A recipe starts a run, and cannot change one. Give the changes as KEY=VALUE.")
        fresh = _plain(hydra.compose("config", [_search_path(folders), *overrides]))
    frozen = asdict(schema.parse(Config, asdict(config)))  # with defaults for the keys that a script has no use for
    if any(key.removeprefix("train.") in _LENGTHS for key in keys):
        frozen["train"] |= dict.fromkeys(_LENGTHS)
    for key in ("optim.kind" if key == "optim" else key for key in keys):  # the `optim` group sets only `optim.kind`
        *groups, leaf = key.split(".")
        old, new = frozen, fresh
        for group in groups:
            old, new = old.setdefault(group, {}), new.get(group, {})
        old.pop(leaf, None)
        if leaf in new:
            old[leaf] = deepcopy(new[leaf])
    return schema.parse(Config, frozen | {"resolved": asdict(config.resolved)}, hint=synonyms.hint)


def _config_dirs(args: list[str]) -> list[Path]:
    return [Path(arg.partition("=")[2]).absolute() for arg in args if arg.startswith("--config-dir=")]


def _search_path(folders: list[Path]) -> str:
    return f"hydra.searchpath=[{','.join(repr(f'file://{folder}') for folder in folders)}]"


def _plain(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _typed(data: dict[str, Any]) -> Config:
    if "resolved" in data:
        raise UserError("The keys under `resolved` are set by keepstep. Remove them from the config.")
    precision = data.get("precision")
    is_auto = isinstance(precision, dict) and precision.get("kind") == "auto"
    if is_auto:  # fp32 is a placeholder: `trainer.setup.defaults` picks the precision at launch
        data = data | {"precision": data["precision"] | {"kind": "fp32"}}
    return schema.parse(Config, data | {"resolved": {"precision_is_named": not is_auto}}, hint=synonyms.hint)


def _allow_new_key(arg: str) -> str:
    """Adds Hydra's ++ to an override of a free-form key, such as launcher.env.NAME, so that users need not."""
    return f"++{arg}" if _FREE_FORM_KEYS.match(arg) else arg


def _parsed(text: str) -> Any:
    return OverridesParser.create().parse_overrides([text])[0]


def _warn_of_shadowed_files(folder: Path) -> None:
    for path in folder.glob("*/*.yaml"):
        if (_CONF / path.relative_to(folder)).exists():
            warn(f"{path} is ignored, since keepstep has one of that name. Rename it.")


@contextmanager
def _as_user_errors() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:  # 2: Hydra has printed its usage
        if error.code != 2:
            raise
        raise UserError("Settings are KEY=VALUE, such as train.steps=10 or launcher.dry_run=true.") from None
    except OverrideParseException as error:
        key, equals, value = error.override.partition("=")
        remedy = (
            f"If the value is plain text, quote it: \"{key}='{value}'\""
            if equals
            else "Write it as KEY=VALUE, or put a script after --."
        )
        if value.startswith("[") and value.endswith("]"):
            quoted = ",".join(f'"{item}"' for item in value[1:-1].split(","))
            remedy = f"If it is a list of plain text, quote each item: '{key}=[{quoted}]'"
        raise UserError(f"Cannot read the override {error.override}. {remedy}") from None
    except MissingConfigException as error:
        if not error.options:
            raise UserError(str(error).split("\n\n")[0]) from None
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        hint = suggest(option, error.options)
        raise UserError(f"There is no {group}={option}.{hint} The options: {', '.join(error.options)}.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if match := re.match(r"Could not override '([^']+)'", str(error)):
            raise schema.unknown_key(Config, match[1], synonyms.hint) from None
        if "Ambiguous value" in str(error):
            hint = "Add --multirun to sweep over the values, or quote the text: \"KEY='a,b'\""
            raise UserError(f"{str(error).splitlines()[0]}. {hint}") from None
        raise UserError(str(error).split("\n\n")[0] or str(error.__cause__ or error.__context__)) from None
