"""The adapter for Lightning's Trainer, under both of its package names.

Lightning's own resuming takes its loader from the start, and treats an epoch's edges in several ways. So a restart
does not use it. It lets Lightning begin the saved epoch as usual, and then sets the loops' counters to the saved batch.
"""

import importlib
import math
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack
from typing import Any

from keepstep.integrations import deepspeed
from keepstep.integrations.lightning_state import FitState, objects_of
from keepstep.integrations.wrapping import LoaderProxy, Method, overrides, wrapped
from keepstep.worker.framework import FrameworkSession

_START_HOOKS = "on_train_start", "on_train_epoch_start"


class LightningAdapter:
    """A step is the batches up to an update. It ends before the next batch is fetched, so after any validation."""

    METHOD, CHECKPOINT_ARGUMENT = "fit", "ckpt_path"

    @staticmethod
    def name_of(trainer: Any) -> str:
        return "Lightning's Trainer"

    @staticmethod
    def is_trial(trainer: Any) -> bool:
        """Whether this is a fit of the Tuner's, which only tries out settings for a later one."""
        return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)

    @staticmethod
    def output_folders(trainer: Any) -> list[Any]:
        return [trainer.default_root_dir, *(getattr(saver, "dirpath", "") for saver in trainer.checkpoint_callbacks)]

    @staticmethod
    def obstacle(trainer: Any) -> str | None:
        package = _package_of(trainer)
        tuners = package.callbacks.BatchSizeFinder, package.callbacks.LearningRateFinder
        if not package.__version__.startswith("2."):
            return "it needs Lightning 2"
        if isinstance(trainer.strategy, package.strategies.FSDPStrategy):
            return "it uses FSDP of version 1. ModelParallelStrategy has version 2"
        if any(isinstance(callback, tuners) for callback in trainer.callbacks):
            return "this fit searches for a rate or a batch size"
        return None

    def __init__(self, session: FrameworkSession, trainer: Any, objects: dict[str, Any]) -> None:
        self._session, self._trainer, self._objects = session, trainer, objects
        self._package, self._fit_loop = _package_of(trainer), trainer.fit_loop
        self._state = FitState(trainer, self._package, session.warn)
        self._losses: list[Any] = []  # of this step's batches
        self._updates = 0  # the Trainer's global step when the last step was computed
        self._logged: dict[str, Any] = {}
        self._has_begun = False  # the first epoch of this attempt
        # Lightning is opening the followed pass, or the first pass ahead of time. The script may open the loader too.
        self._is_opening = self._is_setting_up = False

    def run(self, fit: Callable[[], Any]) -> Any:
        trainer, epoch_loop = self._trainer, self._fit_loop.epoch_loop
        self._use_the_runs_ranks()
        # A subclass, since a LambdaCallback that the module configures would replace one of that class.
        callback = type("Keepstep", (self._package.callbacks.LambdaCallback,), {})(
            on_train_start=lambda *_: self._attach(),
            on_train_batch_end=self._note_batch,
            on_validation_batch_end=lambda *_, **__: self._session.show_progress(),
            on_train_epoch_end=lambda *_: self._session.end_epoch(),
            on_train_end=lambda *_: self._end_training(),
        )
        with ExitStack() as stack:
            trainer.callbacks.insert(0, callback)
            stack.callback(lambda: trainer.callbacks.remove(callback))
            stack.enter_context(wrapped(trainer.strategy, "process_dataloader", self._process_dataloader))
            stack.enter_context(wrapped(self._fit_loop, "setup_data", self._setup_data))
            stack.enter_context(wrapped(self._fit_loop, "run", self._run_fit_loop))
            stack.enter_context(wrapped(epoch_loop, "on_run_start", self._begin_epoch))
            stack.enter_context(wrapped(epoch_loop, "advance", self._advance))
            return fit()

    def _use_the_runs_ranks(self) -> None:
        """The script may have asked Lightning to take its ranks from SLURM, to requeue the job, or to spawn."""
        environments = importlib.import_module(f"{self._package.__name__}.plugins.environments")
        trainer, environment = self._trainer, environments.TorchElasticEnvironment()
        trainer._accelerator_connector.cluster_environment = environment
        if hasattr(trainer.strategy, "cluster_environment"):
            if trainer.num_devices * trainer.num_nodes == self._session.ranks:  # else its launcher says what is wrong
                trainer.strategy._launcher = None
            trainer.strategy.cluster_environment = environment

    def _attach(self) -> None:
        session, trainer = self._session, self._trainer
        if reason := self._late_obstacle():
            session.decline(reason)
            return
        searched = {"callbacks": self._state.own_callbacks(), "fit_loop": self._fit_loop}
        is_manual = not trainer.lightning_module.automatic_optimization  # each optimizer then counts in global_step
        first_step = self._fit_loop.total_batch_idx + 1 if is_manual else trainer.global_step
        if session.restore(objects_of(trainer) | self._objects, self._state, first_step, searched):
            trainer.should_stop &= not session.is_extended
            session.show_progress()

    def _late_obstacle(self) -> str | None:
        trainer, ranks = self._trainer, self._session.ranks
        if trainer.world_size != ranks:
            return f"it trains on {trainer.world_size} of the run's {ranks} ranks. Set its devices and num_nodes"
        if type(trainer.train_dataloader) is not LoaderProxy:
            return "it trains on several loaders at once"
        if type(self._fit_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
            return "its training_step takes dataloader_iter"
        if deepspeed.is_engine(trainer.model) and (part := deepspeed.obstacle(trainer.model)):
            return f"its DeepSpeed engine has {part}"
        return None

    def _process_dataloader(self, process: Method, loader: Any) -> Any:
        loader = process(loader)
        return LoaderProxy(loader, self._batches) if self._trainer.training else loader

    def _setup_data(self, setup_data: Method) -> None:
        self._is_setting_up = not self._has_begun
        setup_data()
        self._is_setting_up = False

    def _batches(self, loader: Any) -> Iterator[Any]:
        if self._is_setting_up and self._session.is_resuming:
            return iter(())
        if (self._is_opening or self._is_setting_up) and type(self._trainer.train_dataloader) is LoaderProxy:
            return self._session.batches_of(loader, reads_ahead=not _has_length(loader))
        batches: Iterator[Any] = iter(loader)  # it is not followed, or is new, and Lightning will open it once more
        return batches

    def _begin_epoch(self, on_run_start: Method, fetcher: Any) -> None:
        """Lightning has called the hooks for the epoch's start, and is about to open the loader."""
        session = self._session
        is_first, self._has_begun = not self._has_begun, True
        if session.is_attached and is_first:
            self._state.watch()
            if session.is_resuming:
                self._resume()
            self._updates = self._trainer.global_step
        self._end_step()
        self._is_opening = session.is_attached
        if session.is_resuming and is_first and self._trainer.current_epoch == 0:  # Lightning opens it for the others
            iter(fetcher)
        on_run_start(fetcher)
        self._is_opening = False

    def _resume(self) -> None:
        session, trainer, state = self._session, self._trainer, self._state
        if not state.was_in_epoch:  # the run is extended
            return
        self._undo_start_hooks()
        state.restore_last_reload()
        if state.has_validated:
            loaders = trainer.val_dataloaders
            session.reopen(loaders if isinstance(loaders, list | tuple) else [loaders])
        then, now = state.saved_batches, trainer.num_training_batches
        if then != now and session.place[1] and math.isfinite(then + now):
            taken = session.place[1] * now // then
            taken -= taken % trainer.accumulate_grad_batches
            session.move_to(trainer.current_epoch, taken)
            state.move_to(taken)
            session.warn(f"An epoch had {then} batches, and now has {now}. It goes on at the same share of them.")

    def _undo_start_hooks(self) -> None:
        trainer, package = self._trainer, self._package
        harmless = package.callbacks.ProgressBar, package.callbacks.Checkpoint
        callbacks = [callback for callback in trainer.callbacks[1:] if not isinstance(callback, harmless)]
        has_hooks = overrides(callbacks, package.Callback, *_START_HOOKS)
        has_hooks |= overrides([trainer.lightning_module], package.LightningModule, *_START_HOOKS)
        self._session.reload(with_objects=has_hooks)

    def _advance(self, advance: Method, *args: Any, **kwargs: Any) -> None:
        self._end_step()
        advance(*args, **kwargs)

    def _note_batch(self, trainer: Any, _module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if not self._session.is_attached:
            return
        self._state.add_saved_sums()
        if (loss := outputs.get("loss") if isinstance(outputs, dict) else outputs) is not None:
            self._losses.append(loss)  # Lightning has divided it by the number of batches in a step
        if trainer.global_step == self._updates:
            return
        metrics = {"epoch": trainer.current_epoch}
        if self._losses:
            loss = sum(each.item() for each in self._losses)
            is_overflow = getattr(trainer.precision_plugin, "scaler", None) and not math.isfinite(loss)
            metrics["loss"] = None if is_overflow else loss
        self._updates, self._losses = trainer.global_step, []
        self._session.step_computed(**metrics)

    def _end_step(self) -> None:
        before, self._logged = self._logged, self._state.logged()
        self._session.end_computed_step({name: v for name, v in self._logged.items() if v is not before.get(name)})

    def _end_training(self) -> None:
        if self._session.is_attached and self._session.is_resuming and not self._has_begun:
            self._undo_start_hooks()
        self._end_step()
        self._session.show_progress()

    def _run_fit_loop(self, run: Method) -> None:
        run()
        if self._session.is_attached:  # before Lightning moves the model off its device
            self._session.finish()


def _package_of(trainer: Any) -> Any:
    modules = [base.__module__ for base in type(trainer).__mro__ if base.__module__.endswith(".trainer.trainer")]
    return importlib.import_module(modules[-1].removesuffix(".trainer.trainer"))


def _has_length(loader: Any) -> bool:
    try:
        return isinstance(loader, Sized) and len(loader) >= 0
    except (TypeError, NotImplementedError):  # a DataLoader on a stream
        return False
