"""The adapter for transformers' Trainer and its subclasses.

Callbacks are not enough for this: none runs after a step's evaluation, and none can change the place in the data. So
it wraps two private methods, `_run_epoch` and `_maybe_log_save_evaluate`, on that one instance.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from keepstep.integrations import deepspeed
from keepstep.integrations.transformers_state import TrainerLoop, batch_of, objects_of
from keepstep.integrations.wrapping import LoaderProxy, Method, overrides, wrapped
from keepstep.worker.framework import FrameworkSession

# Parts of the names of optimizers whose state is more than tensors, or that update within the backward pass
_ODD_OPTIMIZERS = ("galore", "apollo", "lomo", "torch_4bit", "torch_8bit")
_NO_CHECKPOINT = "/dev/null"  # the Trainer skips batches only if it has a checkpoint's path. It finds no file there.


class TransformersAdapter:
    """A step ends just before the next one fetches its batches, so it includes the evaluation that follows it."""

    METHOD, CHECKPOINT_ARGUMENT = "train", "resume_from_checkpoint"

    @staticmethod
    def name_of(trainer: Any) -> str:
        return f"the {type(trainer).__name__} of {type(trainer).__module__.partition('.')[0].strip('_')}"

    @staticmethod
    def is_trial(trainer: Any) -> bool:
        """Whether this call only tries out settings for a later training."""
        return bool(trainer.hp_search_backend)

    @staticmethod
    def output_folders(trainer: Any) -> list[Any]:
        return [trainer.args.output_dir]

    @staticmethod
    def obstacle(trainer: Any) -> str | None:
        if not hasattr(trainer, "_run_epoch"):
            return "it needs transformers 5.6 or later"
        if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
            return "it uses FSDP of version 1"
        if trainer.args.auto_find_batch_size:
            return "auto_find_batch_size may begin the training anew"
        if any(part in trainer.args.optim for part in _ODD_OPTIMIZERS):
            return f"the state of {trainer.args.optim.value} cannot be saved"
        return None

    def __init__(self, session: FrameworkSession, trainer: Any, objects: dict[str, Any]) -> None:
        self._session, self._trainer, self._objects = session, trainer, objects
        self._losses: list[torch.Tensor] = []  # of this step's micro-batches
        self._reported_logs = 0
        self._has_decided = False  # whether to attach

    def run(self, train: Callable[[], Any]) -> Any:
        session, trainer = self._session, self._trainer
        with ExitStack() as stack:
            stack.enter_context(wrapped(trainer, "_run_epoch", self._run_epochs))
            stack.enter_context(wrapped(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate))
            stack.enter_context(wrapped(trainer, "training_step", self._training_step))
            stack.enter_context(wrapped(trainer, "prediction_step", self._prediction_step))
            if session.is_resuming:
                stack.enter_context(mock.patch.multiple(trainer.args, eval_on_start=False, ignore_data_skip=False))
            output = train()
        if session.is_attached:
            trainer._tr_loss.zero_()  # the Trainer has added it to its total, and a restart must not add it again
            session.finish()
        return output

    def _attach(self) -> bool:
        session, trainer = self._session, self._trainer
        self._has_decided = True
        if trainer.args.world_size != session.ranks:
            session.decline(f"it trains on {trainer.args.world_size} of the run's {session.ranks} ranks")
            return False
        if trainer.is_deepspeed_enabled and (part := deepspeed.obstacle(trainer.model_wrapped)):
            session.decline(f"its DeepSpeed engine has {part}")
            return False
        objects = objects_of(trainer)
        self._loop = TrainerLoop(trainer, objects["model"], session.warn)
        first_step, searched = trainer.state.global_step, {"callbacks": self._loop.own_callbacks}
        return session.restore(objects | self._objects, self._loop, first_step, searched)

    def _run_epochs(self, run_epoch: Method, *, epoch: int, train_dataloader: Any, **kwargs: Any) -> None:
        """Runs all remaining epochs in the Trainer's call for the first, since the Trainer would count from 0."""
        session, trainer, first_epoch = self._session, self._trainer, epoch
        if self._has_decided or not self._attach():
            run_epoch(epoch=epoch, train_dataloader=train_dataloader, **kwargs)
            return
        if session.is_resuming:
            self._resume(first_epoch, kwargs["num_update_steps_per_epoch"])
            kwargs["resume_from_checkpoint"] = _NO_CHECKPOINT
        else:  # the script may begin from one of the Trainer's own checkpoints
            session.move_to(first_epoch, kwargs["steps_trained_in_current_epoch"])
        epoch, taken = session.place
        kwargs |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": taken}
        self._reported_logs = len(trainer.state.log_history)
        loader = LoaderProxy(train_dataloader, self._batches)
        while epoch < trainer.state.num_train_epochs and not trainer.control.should_training_stop:
            if epoch != first_epoch and not session.place[1]:
                self._begin_epoch()
            with _no_skipping(trainer):
                run_epoch(epoch=epoch, train_dataloader=loader, **kwargs)
            session.end_epoch()
            self._end_step()
            epoch += 1
        trainer.control.should_training_stop = True

    def _begin_epoch(self) -> None:
        trainer = self._trainer
        trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)

    def _resume(self, first_epoch: int, steps_per_epoch: int) -> None:
        from transformers import TrainerCallback

        session, trainer, loop = self._session, self._trainer, self._loop
        epoch, taken = session.place
        if taken and epoch != first_epoch:  # the callbacks may set up the epoch in ways that are not saved
            self._begin_epoch()
            callbacks = trainer.callback_handler.callbacks
            session.reload(with_objects=overrides(callbacks, TrainerCallback, "on_epoch_begin"))
        loaders = [trainer.get_eval_dataloader(None if name == "eval" else name) for name in loop.open_loaders]
        session.reopen(getattr(loader, "base_dataloader", loader) for loader in loaders)
        if session.is_extended:
            trainer.control.should_training_stop = trainer.state.global_step >= trainer.state.max_steps
        then, now = (loop.saved_ranks, *loop.saved_batch), (session.ranks, *batch_of(trainer))
        # An epoch now has another length, or the last one was cut short. The Trainer too goes by the step then.
        if then != now or session.is_extended:
            epoch, steps = divmod(trainer.state.global_step, steps_per_epoch)
            session.move_to(epoch, steps * trainer.args.gradient_accumulation_steps)
        if math.prod(then) != math.prod(now):
            session.warn(
                "The Trainer's global batch has changed. It goes on from its step, so it "
                f"repeats or skips some data, and ends at step {trainer.state.max_steps}."
            )

    def _batches(self, loader: Any) -> Iterator[Any]:
        batches = self._session.batches_of(loader)
        while True:
            self._end_step()
            try:
                batch = next(batches)
            except StopIteration:
                return
            yield batch

    def _end_step(self) -> None:
        state = self._trainer.state
        new_logs, self._reported_logs = state.log_history[self._reported_logs :], len(state.log_history)
        logged = {name: value for logs in new_logs for name, value in logs.items() if name != "learning_rate"}
        if "eval_loss" in logged:
            logged["val_loss"] = logged.pop("eval_loss")
        self._session.end_computed_step(logged)

    def _training_step(self, training_step: Method, *args: Any, **kwargs: Any) -> Any:
        if not self._has_decided:
            self._has_decided = True
            self._session.decline("it has a training loop of its own")
        loss = training_step(*args, **kwargs)
        if self._session.is_attached:
            self._losses.append(loss.detach())
        return loss

    def _prediction_step(self, prediction_step: Method, *args: Any, **kwargs: Any) -> Any:
        self._session.show_progress()
        return prediction_step(*args, **kwargs)

    def _log_save_evaluate(self, method: Method, total: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls this after each update, and after each epoch."""
        if self._losses:
            loss, norm = self._measure_step(grad_norm)
            rate, epoch = kwargs.get("learning_rate"), self._trainer.state.epoch
            self._session.step_computed(loss=loss, grad_norm=norm, lr=rate, epoch=epoch)
            if not math.isfinite(loss or 0):  # report it before the Trainer evaluates or saves the corrupted weights
                self._end_step()
        method(total, grad_norm, *args, **kwargs)

    def _measure_step(self, grad_norm: Any) -> tuple[float | None, float | None]:
        """Returns the mean loss over all ranks, and the gradient norm.

        A gradient that is not finite makes the loss NaN, so that the step is replayed. A loss that is not finite does
        no harm if the gradient is: a batch with no trained token has the loss 0/0.
        """
        own_loss, self._losses = float(sum(self._losses)), []
        norm = None if grad_norm is None else float(grad_norm)
        total, norms = self._session.sum_over_ranks([own_loss if math.isfinite(norm or 0) else math.nan, norm or 0])
        is_harmless = not math.isfinite(total) and norm is not None and math.isfinite(norms)
        is_overflow = self._trainer.accelerator.optimizer_step_was_skipped  # routine with fp16 loss scaling
        return None if is_overflow or is_harmless else total / self._session.ranks, norm


def _no_skipping(trainer: Any) -> ExitStack:
    """Within it the Trainer skips no batches, since the session has. Older versions have only the function."""
    stack = ExitStack()
    stack.enter_context(mock.patch("transformers.trainer.skip_first_batches", lambda loader, _: loader))
    stack.enter_context(mock.patch.object(trainer, "get_resumed_dataloader", lambda loader, _: loader, create=True))
    return stack
