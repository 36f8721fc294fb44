"""`keepstep.attach_trainer`: a session for transformers' Trainer and its subclasses.

Callbacks are not enough for this: none runs after a step's evaluation, and none can change the position in the data. So
a few of the Trainer's methods are wrapped, on that one instance.
"""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from keepstep.attached.metrics import RESERVED
from keepstep.attached.session import AttachedSession
from keepstep.errors import UserError
from keepstep.integrations.trainer_state import TrainerLoop, batch_of, objects_of
from keepstep.worker import attach

Method = Callable[..., Any]

_OWN_NAMES = ("model", "optimizer", "scheduler", "scaler", "ref_model")
# Keys that are not copied from the Trainer's logs into a row of metrics, since the row has its own values for them.
_NOT_FROM_LOGS = (*RESERVED, "loss", "grad_norm", "learning_rate", "epoch")
_OWN_LOOP = "This Trainer has a loop of its own, which attach_trainer cannot follow. Use keepstep.attach there."


def attach_trainer(trainer: Any, **objects: Any) -> None:
    """Makes `trainer.train()` go on from the run's newest checkpoint, and report and save its steps.

    Call it on every rank, before `train`. Any `objects` are saved too, as by `attach`. Under plain python or torchrun
    it changes nothing.
    """
    if not all(hasattr(trainer, name) for name in ("_run_epoch", "get_resumed_dataloader")):
        kind = type(trainer).__name__
        raise UserError(f"attach_trainer needs a Trainer of transformers 5.27 or later, and was given a {kind}.")
    if taken := objects.keys() & set(_OWN_NAMES):
        raise UserError(f"attach_trainer saves the Trainer's {min(taken)} under that name. Give this object another.")
    session = _TrainerSession(trainer, objects)
    if attach.host:
        _refuse_unsupported(trainer)
        session.wrap_trainer(attach.host)


def _refuse_unsupported(trainer: Any) -> None:
    is_fsdp1 = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2
    unsupported = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP of version 1": is_fsdp1,
        "auto_find_batch_size": trainer.args.auto_find_batch_size,
    }
    for name, is_used in unsupported.items():
        if is_used:
            raise UserError(f"attach_trainer cannot resume a Trainer with {name}. Turn it off, or remove the call.")
    if hasattr(trainer, "_keepstep_session"):
        raise UserError("attach_trainer was called twice.")
    if trainer.is_in_train:
        raise UserError("Call attach_trainer before trainer.train().")


class _TrainerSession(AttachedSession):
    """The session of a Trainer.

    A step ends just before the next step fetches its batches, or at the end of the epoch. So it includes any evaluation
    that follows it.
    """

    def __init__(self, trainer: Any, objects: dict[str, Any]) -> None:
        super().__init__(objects)
        self._trainer = trainer
        self._knows_place = self._knows_epoch = True
        self._losses: list[torch.Tensor] = []  # the losses of this step's micro-batches
        self._row: dict[str, Any] | None = None  # the metrics of a step that is computed, but not yet ended
        self._reported_logs = 0
        self._has_begun_epoch = False

    def wrap_trainer(self, host: attach.Host) -> None:
        self._host, trainer, handler = host, self._trainer, self._trainer.callback_handler
        trainer._keepstep_session = self
        self._had_persistent_workers = trainer.args.dataloader_persistent_workers
        trainer.args.dataloader_persistent_workers = False
        _wrap(trainer, "train", self._train)
        _wrap(handler, "on_train_begin", self._on_train_begin)
        _wrap(trainer, "_run_epoch", self._run_epoch)
        _wrap(trainer, "get_batch_samples", self._get_batch_samples)
        _wrap(trainer, "training_step", self._training_step)
        _wrap(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)
        _wrap(trainer, "evaluate", partial(self._in_section, "evaluation"))
        _wrap(trainer, "_save_checkpoint", partial(self._in_section, "Trainer's own save"))
        # The Trainer counts from epoch 0, so `_run_epoch` tells the callbacks, and only of the epochs that it runs.
        self._on_epoch_begin = handler.on_epoch_begin
        handler.on_epoch_begin = lambda args, state, control: control
        trainer.get_resumed_dataloader = lambda batches, skipped: batches

    def _train(self, train: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._host.session:
            raise UserError("A run follows one call of trainer.train(), with no other attach. Start a run for each.")
        if self._host.start.resuming:
            resume_from_checkpoint = None
        output = train(resume_from_checkpoint, *args, **kwargs)
        if not self._link:
            raise UserError(_OWN_LOOP)
        # The Trainer has added this loss to its total by now, and a later restart must not add it again.
        self._trainer._tr_loss.zero_()
        self.finish()
        return output

    def _on_train_begin(self, on_train_begin: Method, *args: Any, **kwargs: Any) -> Any:
        """Restores the checkpoint after the callbacks have run, since they may set up state that it must overwrite."""
        trainer = self._trainer
        trainer.control = on_train_begin(*args, **kwargs)
        self._objects = objects_of(trainer) | self._objects
        self._loop_state.framework = TrainerLoop(trainer, self._objects["model"])
        attach.connect(self._host, self)
        loop = self._loop_state.framework
        if loop.saved_ranks * math.prod(loop.saved_batch) != trainer.args.world_size * math.prod(batch_of(trainer)):
            self._warn(
                "The Trainer's global batch has changed. It goes on from its step, so it "
                f"repeats or skips some data, and ends at step {trainer.state.max_steps}."
            )
        if self._had_persistent_workers and not self._host.start.resuming:
            self._warn("dataloader_persistent_workers is turned off, since a restart would change its random draws.")
        if hasattr(trainer, "_buffered_inputs"):
            self._warn(f"The generations of a {type(trainer).__name__} are not saved, so a restart changes its result.")
        if self._host.start.resuming:
            trainer.args.eval_on_start = trainer.args.ignore_data_skip = False
            trainer._load_rng_state = lambda checkpoint: None
        return trainer.control

    def _run_epoch(self, run_epoch: Method, *, epoch: int, train_dataloader: Any, **kwargs: Any) -> None:
        trainer, batches = self._trainer, self._batches
        is_resumed = self._host.start.resuming and not self._has_begun_epoch
        if is_resumed:
            self._fit_place_to_batch(kwargs["num_update_steps_per_epoch"])
            if epoch < batches.epoch or trainer.control.should_training_stop:
                return
            place = {"epochs_trained": epoch, "steps_trained_in_current_epoch": batches.taken}
            kwargs |= {"resume_from_checkpoint": "keepstep", **place}
        elif not self._has_begun_epoch:  # the script may begin from one of the Trainer's own checkpoints
            batches.move_to(epoch, kwargs["steps_trained_in_current_epoch"])
        if not self._has_begun_epoch:
            self._has_begun_epoch, self._reported_logs = True, len(trainer.state.log_history)
        trainer.control = self._on_epoch_begin(trainer.args, trainer.state, trainer.control)
        if is_resumed and batches.taken and self._has_epoch_callback():
            assert self._link
            self._link.state.load()  # undoes the `on_epoch_begin` callbacks, whose effects the saved state already has
            self._fit_place_to_batch(kwargs["num_update_steps_per_epoch"])
        run_epoch(epoch=epoch, train_dataloader=batches.rest_of_epoch(train_dataloader), **kwargs)
        batches.end_epoch()
        self._end_computed_step()

    def _fit_place_to_batch(self, steps_per_epoch: int) -> None:
        """Recomputes the position in the data if the number of ranks or the batch size has changed.

        An epoch then has a different length, so the position is derived from the step, as the Trainer itself does.
        The same goes for a finished run that is extended, whose last epoch may have been cut short.
        """
        trainer, is_extended = self._trainer, self._reopened_at is not None
        if is_extended:
            trainer.control.should_training_stop = trainer.state.global_step >= trainer.state.max_steps
        loop = self._loop_state.framework
        if is_extended or (loop.saved_ranks, loop.saved_batch) != (trainer.args.world_size, batch_of(trainer)):
            epoch, steps = divmod(trainer.state.global_step, steps_per_epoch)
            self._batches.move_to(epoch, steps * trainer.args.gradient_accumulation_steps)

    def _has_epoch_callback(self) -> bool:
        """Whether any rank has a callback that overrides `on_epoch_begin`. All ranks must call it."""
        from transformers import TrainerCallback

        assert self._link
        methods = {type(callback).on_epoch_begin for callback in self._trainer.callback_handler.callbacks}
        return any(self._link.session.world.sum_over_ranks([bool(methods - {TrainerCallback.on_epoch_begin})]))

    def _get_batch_samples(self, get_batch_samples: Method, *args: Any, **kwargs: Any) -> Any:
        self._end_computed_step()
        return get_batch_samples(*args, **kwargs)

    def _training_step(self, training_step: Method, *args: Any, **kwargs: Any) -> Any:
        if not self._has_begun_epoch:
            raise UserError(_OWN_LOOP)
        loss = training_step(*args, **kwargs)
        self._losses.append(loss.detach())
        return loss

    def _log_save_evaluate(self, method: Method, total: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        """Wraps `_maybe_log_save_evaluate`, which the Trainer calls after each update and after each epoch."""
        if self._losses:
            self._row = self._measure_step(grad_norm) | {"lr": kwargs.get("learning_rate")}
            # Report the bad loss before the Trainer evaluates or saves the corrupted weights.
            if not math.isfinite(self._row["loss"] or 0):
                self._end_computed_step()
        method(total, grad_norm, *args, **kwargs)

    def _measure_step(self, grad_norm: Any) -> dict[str, float | None]:
        """Returns the mean loss over all ranks, and the gradient norm.

        A gradient that is not finite makes the loss NaN, so that the step is replayed. A loss that is not finite does
        no harm if the gradient is: a batch with no trained token has the loss 0/0.
        """
        assert self._link
        world = self._link.session.world
        own_loss, self._losses = float(sum(self._losses)), []
        norm = None if grad_norm is None else float(grad_norm)
        with self._link.pace.paused():
            total, norms = world.sum_over_ranks([own_loss if math.isfinite(norm or 0) else math.nan, norm or 0])
        is_harmless = not math.isfinite(total) and norm is not None and math.isfinite(norms)
        is_overflow = self._trainer.accelerator.optimizer_step_was_skipped  # routine with fp16 loss scaling
        return {"loss": None if is_overflow or is_harmless else total / world.size, "grad_norm": norm}

    def _in_section(self, name: str, method: Method, *args: Any, **kwargs: Any) -> Any:
        with self.section(name):
            return method(*args, **kwargs)

    def _end_computed_step(self) -> None:
        if self._row is None:
            return
        row, self._row, state = self._row, None, self._trainer.state
        for logs in state.log_history[self._reported_logs :]:
            row |= {k: v for k, v in logs.items() if k not in _NOT_FROM_LOGS and isinstance(v, numbers.Real)}
        self._reported_logs = len(state.log_history)
        if "eval_loss" in row:
            row["val_loss"] = row.pop("eval_loss")
        self.end_step(**row, epoch=state.epoch)


def _wrap(owner: Any, name: str, wrapper: Method) -> None:
    """Replaces the method `name` of `owner` with `wrapper`, which gets the original method as its first argument."""
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
