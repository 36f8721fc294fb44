"""The state of transformers' Trainer, as objects that a session can save."""

import json
from collections import Counter
from typing import Any

from keepstep.attached.state import local_digest
from keepstep.errors import UserError

# The fields of TrainerState that change in training, or come from a checkpoint of the Trainer's own.
_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint", "logging_steps", "eval_steps", "save_steps"),
)
_ATTRIBUTES = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos"),
    *("_metrics", "_total_train_tokens"),  # TRL's
)


def objects_of(trainer: Any) -> dict[str, Any]:
    """The Trainer's objects that a training step changes. Call it once the Trainer has made its optimizer."""
    is_peft = hasattr(trainer.model, "peft_config")
    model = AdapterWeights(trainer.model) if is_peft else trainer.model
    objects = {"model": model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    if trainer.accelerator.scaler is not None:
        objects["scaler"] = trainer.accelerator.scaler
    if getattr(trainer.args, "sync_ref_model", False):
        objects["ref_model"] = trainer.ref_model
    return objects


def batch_of(trainer: Any) -> tuple[int, int]:
    """The size of a rank's micro-batches, and their number in a step."""
    return trainer.args.train_batch_size, trainer.args.gradient_accumulation_steps


class AdapterWeights:
    """A PEFT model without the frozen weights of its base, which the script loads by itself at each start."""

    def __init__(self, model: Any) -> None:
        self._model = model
        base = {name: weight for name, weight in self._parameters().items() if not self._is_adapter(name)}
        self._frozen = {name: weight for name, weight in base.items() if not weight.requires_grad}
        # PEFT trains a copy of each of `modules_to_save`. The original is unused, and may have been drawn at random.
        used = {name: weight for name, weight in self._frozen.items() if ".original_module." not in name}
        self.digests = {name: local_digest(weight.data) for name, weight in used.items()}

    def state_dict(self) -> dict[str, Any]:
        # A callback may have unfrozen some weights.
        self._frozen = {name: w for name, w in self._frozen.items() if not w.requires_grad}
        return {name: value for name, value in self._model.state_dict().items() if name not in self._frozen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._frozen = {name: weight for name, weight in self._frozen.items() if name not in state}
        if differing := sorted(self.state_dict().keys() ^ state.keys()):
            raise ValueError(f"{differing[0]} is in only one of the model and the checkpoint")
        self._model.load_state_dict(state, strict=False)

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

    def __init__(self, trainer: Any, model: Any) -> None:
        self._trainer = trainer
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
            "callbacks": {name: _state_of(callback) for name, callback in self._callbacks().items()},
            "ranks": trainer.args.world_size,
            "batch": batch_of(trainer),
            "base": self._adapter.digests if self._adapter else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        self.saved_ranks = state["ranks"]
        self.saved_batch = state.get("batch", batch_of(trainer))
        has_same_shards = self.saved_ranks == trainer.args.world_size or not trainer.is_fsdp_enabled
        if self._adapter and has_same_shards:
            self._adapter.check_base(state["base"])
        vars(trainer.state).update(json.loads(state["state"]))
        vars(trainer.control).update(state["control"])
        vars(trainer).update(state["attributes"])
        trainer._tr_loss = trainer._tr_loss.to(trainer.args.device)
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        for name, callback in self._callbacks().items():
            if name in state["callbacks"] and hasattr(callback, "load_state_dict"):
                callback.load_state_dict(state["callbacks"][name])
            elif name in state["callbacks"]:
                vars(callback).update(state["callbacks"][name])

    def _callbacks(self) -> dict[str, Any]:
        """The callbacks whose state can be saved, keyed by class name and a running number."""
        from transformers.trainer_callback import ExportableState

        named, counts = {}, Counter[str]()
        for callback in self._trainer.callback_handler.callbacks:
            if hasattr(callback, "load_state_dict") or isinstance(callback, ExportableState):
                name = type(callback).__name__
                counts[name] += 1
                named[f"{name} {counts[name]}"] = callback
        return named


def _state_of(callback: Any) -> Any:
    return callback.state_dict() if hasattr(callback, "load_state_dict") else callback.state().get("attributes", {})


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
