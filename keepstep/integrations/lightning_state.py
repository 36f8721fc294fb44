"""The state of Lightning's Trainer, as objects that a session can save."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from keepstep.integrations import deepspeed
from keepstep.integrations.attributes import ChangedAttributes, Modes
from keepstep.integrations.wrapping import overrides


def objects_of(trainer: Any) -> dict[str, Any]:
    objects = {"model": trainer.lightning_module}
    objects |= _numbered("optimizer", trainer.optimizers)
    if deepspeed.is_engine(trainer.model):
        objects = deepspeed.objects_of(trainer.model)
    objects |= _numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs])
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        objects["scaler"] = scaler
    return objects


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{name}_{number + 1}" if number else name: obj for number, obj in enumerate(objects)}


class FitState:
    """The loops' counters, the logged metrics, the callbacks, the data module, and the module's plain attributes."""

    def __init__(self, trainer: Any, package: Any, warn: Callable[[str], None]) -> None:
        self._trainer, self._package, self._warn = trainer, package, warn
        self._fit_loop = trainer.fit_loop
        # These name their folder after the logger's version, which is another after a restart.
        self._moving = [saver for saver in trainer.checkpoint_callbacks if getattr(saver, "dirpath", "") is None]
        self._attributes: dict[str, ChangedAttributes] = {}
        self._saved_sums: dict[str, dict[str, Any]] = {}  # of the metrics that have not been logged since the restart
        self._last_reload: float = 0
        self.saved_batches: float = 0  # in an epoch
        self.was_in_epoch = self.has_validated = False

    def own_callbacks(self) -> list[Any]:
        """Those that are not Lightning's."""
        home = self._package.__name__
        return [each for each in self._trainer.callbacks[1:] if not type(each).__module__.startswith(f"{home}.")]

    def logged(self) -> dict[str, Any]:
        """The latest value of each metric. `callback_metrics` would compute those of the epoch, on all ranks."""
        return dict(self._trainer._logger_connector._callback_metrics)

    def watch(self) -> None:
        for attributes in self._attribute_savers().values():
            attributes.watch(has_loaded_checkpoint=self._trainer.ckpt_path is not None)

    def state_dict(self) -> dict[str, Any]:
        trainer, counters = self._trainer, self._fit_loop.state_dict()
        counters["state_dict"].pop("combined_loader", None)  # the session keeps the place in the data
        return {
            "counters": counters,
            "modes": self._modes.state_dict(),
            "batches": trainer.num_training_batches,
            "last_reload": self._fit_loop._last_train_dl_reload_epoch,
            "should_stop": trainer.should_stop,
            "logged": self.logged(),
            "sums": self._saved_sums | {name: metric.metric_state for name, metric in self._epoch_metrics().items()},
            "callbacks": {
                callback.state_key: state for callback in trainer.callbacks if (state := callback.state_dict())
            },
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule else {},
            "attributes": {name: saver.state_dict() for name, saver in self._attribute_savers().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, fit_loop = self._trainer, self._fit_loop
        fit_loop.load_state_dict(state["counters"])
        self._modes.load_state_dict(state["modes"])
        for loop in _loops_within(fit_loop):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
        self.was_in_epoch = fit_loop.epoch_progress.current.started > fit_loop.epoch_progress.current.processed
        self.has_validated = fit_loop.epoch_loop.val_loop.batch_progress.current.ready > 0
        self.saved_batches, self._last_reload = state["batches"], state["last_reload"]
        self._saved_sums, trainer.should_stop = dict(state["sums"]), state["should_stop"]
        trainer._logger_connector._callback_metrics.update(state["logged"])
        for callback in trainer.callbacks:
            if saved := state["callbacks"].get(callback.state_key):
                if callback in self._moving:
                    callback.dirpath = saved["dirpath"]
                callback.load_state_dict(copy.copy(saved))
        if state["datamodule"]:
            trainer.datamodule.load_state_dict(state["datamodule"])
        for name, saver in self._attribute_savers().items():
            saver.load_state_dict(state["attributes"].get(name, {}))

    def restore_last_reload(self) -> None:
        """Call it once Lightning has made the resumed epoch's loader, which it would otherwise not make."""
        self._fit_loop._last_train_dl_reload_epoch = self._last_reload

    def move_to(self, batches: int) -> None:
        current = self._fit_loop.epoch_loop.batch_progress.current
        current.ready = current.started = current.processed = current.completed = batches

    def add_saved_sums(self) -> None:
        """Lightning makes a metric when it is first logged. Its sums from before the restart are then added."""
        metrics = self._epoch_metrics() if self._saved_sums else {}
        for name in metrics.keys() & self._saved_sums.keys():
            metric = metrics[name]
            is_extreme = metric.meta.is_max_reduction or metric.meta.is_min_reduction
            for key, saved in self._saved_sums.pop(name).items():
                present = getattr(metric, key)
                setattr(metric, key, metric.meta.reduce_fx(saved, present) if is_extreme else saved + present)
        if self._trainer.is_last_batch:
            self._saved_sums = {}

    @cached_property
    def _modes(self) -> Modes:
        return Modes(self._trainer.lightning_module)

    def _epoch_metrics(self) -> dict[str, Any]:
        """The training's metrics that are reduced over an epoch."""
        results = self._fit_loop.epoch_loop._results
        return {
            name: each for name, each in results.items() if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }

    def _attribute_savers(self) -> dict[str, ChangedAttributes]:
        if not self._attributes:
            module, base = self._trainer.lightning_module, self._package.Callback
            self._attributes["model"] = ChangedAttributes(module, self._warn, vars(self._package.LightningModule()))
            for name, part in module.named_modules():
                if hasattr(type(part), "metric_state"):  # torchmetrics leaves its sums out of a state dict
                    self._attributes[f"model.{name}"] = ChangedAttributes(part, self._warn, ["_cache", "training"])
            for number, callback in enumerate(self.own_callbacks(), 1):
                if not overrides([callback], base, "state_dict"):
                    self._attributes[f"{type(callback).__name__} {number}"] = ChangedAttributes(callback, self._warn)
        return self._attributes


def _loops_within(loop: Any) -> Iterator[Any]:
    yield loop
    for part in vars(loop).values():
        if hasattr(part, "_restarting"):
            yield from _loops_within(part)
