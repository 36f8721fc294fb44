"""The state of transformers' Trainer, as objects that a session can save."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from keepstep.attached.sharding import local_digest, reshard
from keepstep.errors import UserError
from keepstep.integrations import deepspeed
from keepstep.integrations.attributes import ChangedAttributes, Modes

# The fields of TrainerState that change in training, or come from a checkpoint of the Trainer's own.
_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint", "logging_steps", "eval_steps", "save_steps"),
)
_ATTRIBUTES = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos"),
    *("_metrics", "_total_train_tokens"),  # TRL's
    *("_step", "_buffered_inputs", "entropy_coef", "_last_world_entropy"),  # of TRL's trainers that generate
)


def objects_of(trainer: Any) -> dict[str, Any]:
    """The Trainer's objects that a training step changes. Call it once the Trainer has made its optimizer."""
    objects = {"model": trainer.model, "optimizer": trainer.optimizer}
    if trainer.is_deepspeed_enabled:
        objects = deepspeed.objects_of(trainer.model_wrapped)
    if deepspeed.is_engine(objects["model"]):  # it keeps no copy of the weights
        objects["model"] = trainer.model
    if hasattr(trainer.model, "peft_config"):
        objects["model"] = AdapterWeights(trainer.model, objects["model"])
    objects["scheduler"] = trainer.lr_scheduler
    if trainer.accelerator.scaler is not None:
        objects["scaler"] = trainer.accelerator.scaler
    if getattr(trainer.args, "sync_ref_model", False):
        reference = trainer.ref_model
        objects["ref_model"] = deepspeed.objects_of(reference)["model"] if deepspeed.is_engine(reference) else reference
    return objects


def batch_of(trainer: Any) -> tuple[int, int]:
    """The size of a rank's micro-batches, and their number in a step."""
    return trainer.args.train_batch_size, trainer.args.gradient_accumulation_steps


class AdapterWeights:
    """A PEFT model without the frozen weights of its base, which the script loads by itself at each start."""

    def __init__(self, model: Any, weights: Any) -> None:
        """`weights` has the model's whole state dict: it is the model itself, or stands for it under DeepSpeed."""
        self._model, self._weights = model, weights
        reshard(model.modules())
        base = {name: weight for name, weight in self._parameters().items() if not self._is_adapter(name)}
        self._frozen = {name: weight for name, weight in base.items() if not weight.requires_grad}
        # PEFT trains a copy of each of `modules_to_save`. The original is unused, and may have been drawn at random.
        used = {name: weight for name, weight in self._frozen.items() if ".original_module." not in name}
        self.digests = {name: local_digest(getattr(weight, "ds_tensor", weight).data) for name, weight in used.items()}

    def state_dict(self) -> dict[str, Any]:
        # A callback may have unfrozen some weights.
        self._frozen = {name: w for name, w in self._frozen.items() if not w.requires_grad}
        return {name: value for name, value in self._weights.state_dict().items() if name not in self._frozen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._frozen = {name: weight for name, weight in self._frozen.items() if name not in state}
        if differing := sorted(self.state_dict().keys() ^ state.keys()):
            raise ValueError(f"{differing[0]} is in only one of the model and the checkpoint")
        self._weights.load_state_dict(state, strict=False)

    def check_base(self, saved_digests: dict[str, str]) -> None:
        for name in self._frozen.keys() & self.digests.keys():
            if saved_digests.get(name) != self.digests[name]:
                raise UserError(
                    f"The frozen weight {name} is not the one that the adapter was trained on. Load the same "
                    "revision of the base model, and set a seed before any random initialization."
                )

    def _parameters(self) -> dict[str, Any]:
        return dict(self._model.named_parameters(remove_duplicate=False))

    def _is_adapter(self, name: str) -> bool:
        """PEFT puts an adapter's name into the path of each of its weights."""
        return not self._model.peft_config.keys().isdisjoint(name.split("."))


class TrainerLoop:
    """The Trainer's counters, logs and callbacks."""

    def __init__(self, trainer: Any, model: Any, warn: Callable[[str], None]) -> None:
        self._trainer = trainer
        self._modes = Modes(trainer.model)
        self._callbacks = _savable_callbacks(trainer, warn)
        callbacks = trainer.callback_handler.callbacks
        self.own_callbacks = [callback for callback in callbacks if not _is_built_in(callback)]
        self.open_loaders: list[str] = []  # the names of the evaluation's loaders whose workers stay
        self.saved_ranks: int = trainer.args.world_size
        self.saved_batch = batch_of(trainer)
        self._adapter = model if isinstance(model, AdapterWeights) else None

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            # As one string, since the logs may hold any kind of value, and are long.
            "state": json.dumps({name: getattr(trainer.state, name) for name in _FIELDS}, default=_plain),
            "control": vars(trainer.control).copy(),
            "attributes": {name: getattr(trainer, name) for name in _ATTRIBUTES if hasattr(trainer, name)},
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
            "open_loaders": list(getattr(trainer, "_eval_dataloaders", ())),
            "modes": self._modes.state_dict(),
            "ranks": trainer.args.world_size,
            "batch": batch_of(trainer),
            "base": self._adapter.digests if self._adapter else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        self.saved_ranks = state["ranks"]
        self._modes.load_state_dict(state.get("modes", {}))
        self.saved_batch = state.get("batch", batch_of(trainer))
        self.open_loaders = state.get("open_loaders", [])
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        has_same_shards = self.saved_ranks == trainer.args.world_size or not is_sharded
        if self._adapter and has_same_shards:
            self._adapter.check_base(state["base"])
        vars(trainer.state).update(json.loads(state["state"]))
        vars(trainer.control).update(state["control"])
        vars(trainer).update(state["attributes"])
        trainer._tr_loss = trainer._tr_loss.to(trainer.args.device)
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        for name in self._callbacks.keys() & state["callbacks"].keys():
            self._callbacks[name].load_state_dict(state["callbacks"][name])


class _Exported:
    """A callback that is an `ExportableState`."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback

    def state_dict(self) -> Any:
        return self._callback.state().get("attributes", {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._callback).update(state)


def _savable_callbacks(trainer: Any, warn: Callable[[str], None]) -> dict[str, Any]:
    """What saves each callback's state, keyed by its class and a running number."""
    from transformers.trainer_callback import ExportableState

    named, counts = {}, Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        if hasattr(callback, "load_state_dict"):
            saver = callback
        elif isinstance(callback, ExportableState):
            saver = _Exported(callback)
        elif not _is_built_in(callback):
            saver = ChangedAttributes(callback, warn)
            saver.watch(has_loaded_checkpoint=trainer.state.global_step > 0)
        else:
            continue
        kind = type(callback).__name__
        counts[kind] += 1
        named[f"{kind} {counts[kind]}"] = saver
    return named


def _is_built_in(callback: Any) -> bool:
    """transformers' own callbacks print and report, and have no other state than what they export."""
    return type(callback).__module__.startswith("transformers.")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
