"""`keepstep.attach_trainer`, and the choice of an adapter for a framework's Trainer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from keepstep.attached import sharding
from keepstep.errors import UserError
from keepstep.integrations.lightning import LightningAdapter
from keepstep.integrations.transformers import TransformersAdapter
from keepstep.worker import hosting
from keepstep.worker.framework import FrameworkSession

# By the module that defines the class `Trainer`
ADAPTERS: dict[str, type[TransformersAdapter | LightningAdapter]] = {
    "transformers.trainer": TransformersAdapter,
    "lightning.pytorch.trainer.trainer": LightningAdapter,
    "pytorch_lightning.trainer.trainer": LightningAdapter,
}
_OWN_NAMES = ("model", "optimizer", "scheduler", "scaler", "ref_model")


def attach_trainer(trainer: Any, **objects: Any) -> None:
    """Attaches a Trainer of transformers or Lightning, and saves the `objects` too, as `attach` would.

    Call it on every rank, before `train` or `fit`. A Trainer that cannot be followed then fails the run. Under plain
    python or torchrun it does nothing.
    """
    if not hosting.host:
        return
    adapters = [ADAPTERS[base.__module__] for base in type(trainer).__mro__ if base.__module__ in ADAPTERS]
    if not adapters:
        raise UserError(f"attach_trainer takes a Trainer of transformers or Lightning, not a {type(trainer).__name__}.")
    if taken := objects.keys() & set(_OWN_NAMES):
        raise UserError(f"attach_trainer saves the Trainer's {min(taken)} under that name. Give this object another.")
    if hosting.host.is_in_framework:
        raise UserError("Call attach_trainer before the training begins.")
    method = adapters[0].METHOD
    if method in vars(trainer):
        raise UserError("attach_trainer was called twice.")
    setattr(trainer, method, functools.partial(followed(getattr(type(trainer), method), adapters[0], objects), trainer))


def followed(
    train: Callable[..., Any], adapter: type[TransformersAdapter | LightningAdapter], objects: dict[str, Any] | None
) -> Callable[..., Any]:
    """Wraps the method that trains. `objects` is None if the script has not asked for that."""

    @functools.wraps(train)
    def train_in_session(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        host = hosting.host
        if not host or host.is_in_framework or adapter.is_trial(trainer):
            return train(trainer, *args, **kwargs)
        has_own_session = host.session and not isinstance(host.session, FrameworkSession)
        if objects is None and (has_own_session or not host.start.attaches):
            return train(trainer, *args, **kwargs)
        session = FrameworkSession(host, adapter.name_of(trainer), is_asked_for=objects is not None)
        if reason := "a run follows only its first training" if host.session else adapter.obstacle(trainer):
            session.decline(reason)
            return train(trainer, *args, **kwargs)
        call = inspect.signature(train).bind(trainer, *args, **kwargs)
        if session.is_resuming:  # from the run's checkpoint, and not from one of the framework's
            call.arguments.pop(adapter.CHECKPOINT_ARGUMENT, None)
            call.arguments.get("kwargs", {}).pop(adapter.CHECKPOINT_ARGUMENT, None)
        model = call.arguments.get("model", trainer.model)  # Lightning's is an argument
        session.identify(_samples_of_weights(model), type(trainer).__name__, adapter.output_folders(trainer))
        host.is_in_framework = True
        try:
            return adapter(session, trainer, objects or {}).run(lambda: train(*call.args, **call.kwargs))
        finally:
            host.is_in_framework = False

    return train_in_session


def _samples_of_weights(model: Any) -> list[Any]:
    if model is None:  # after a search for hyperparameters, until `train` calls the Trainer's model_init
        return []
    weights = {name: w for name, w in model.named_parameters() if type(w) is nn.Parameter and not w.is_meta}
    return [sample for _, sample in sharding.signatures(weights).values()]
