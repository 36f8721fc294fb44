"""Adapts well-known libraries to a worker, as soon as they are imported, or at once if they are preloaded."""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from keepstep.integrations import launchers, trainers
from keepstep.worker.script import Script

Hook = Callable[[Any], None]


def install(script: Script, attaches: bool) -> None:
    hooks: dict[str, Hook] = {
        "accelerate.commands.launch": partial(launchers.adapt_accelerate, script),
        "trl.cli.commands.training": partial(launchers.adapt_trl, script),
    }
    if attaches:
        hooks |= dict.fromkeys(trainers.ADAPTERS, _follow_trainer)
    for name in hooks.keys() & sys.modules.keys():
        hooks.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(hooks))
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):  # it read the rank when it was preloaded
        lightning.rank_zero_only.rank = int(os.environ["RANK"])


def _follow_trainer(module: Any) -> None:
    adapter = trainers.ADAPTERS[module.__name__]
    setattr(module.Trainer, adapter.METHOD, trainers.followed(getattr(module.Trainer, adapter.METHOD), adapter, None))


class _AfterImport:
    """A finder that finds nothing by itself. It calls a module's hook after the usual loader has run the module."""

    def __init__(self, hooks: dict[str, Hook]) -> None:
        self._hooks, self._is_searching = hooks, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._hooks or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader.exec_module = partial(self._run, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _run(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
        exec_module(module)
        if hook := self._hooks.get(module.__name__):  # a loader may serve several modules
            hook(module)
