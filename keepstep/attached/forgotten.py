"""Looks for state that changes in training and is not attached. It is *adopted*, which attaches it, or refused.

Optimizers, schedulers and scalers that exist at `attach` are adopted there. A module is adopted once its weights or
buffers are seen to change. What is made after `attach` could not be restored, and is refused at the first step.
"""

import gc
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from keepstep.attached import finding, sharding
from keepstep.attached.data.reader import inner_of
from keepstep.checkpoint import tree
from keepstep.checkpoint.objects import INTERNAL
from keepstep.errors import UserError


class Forgotten:
    def __init__(self, attached: Mapping[str, Any], roots: Mapping[str, Any]) -> None:
        """Searches from the script's variables, and from `roots`."""
        variables = {**roots, **finding.script_variables()}
        self._attached = attached
        self.adopted: dict[str, Any] = {}  # by the script's name for each
        # The modules that may yet be adopted. `ObjectState` takes those that its checkpoint holds.
        self.modules: dict[str, ModuleTensors] = {}
        self._signatures: dict[str, dict[str, tuple[int, bytes]]] = {}
        covered = ids_within(attached)
        found = {name: obj for name, obj in finding.reachable(variables).items() if id(obj) not in covered}
        for path, obj in found.items():
            name = path.replace("/", " ") + ("'" if path in (*attached, INTERNAL) else "")
            if is_among(obj, covered):
                continue
            if issubclass(type(obj), nn.Module):
                self.modules[name] = ModuleTensors(obj, covered)
                covered |= set(map(id, obj.modules()))
            elif issubclass(type(obj), Optimizer | LRScheduler | GradScaler) and _is_worth_saving(obj):
                self.adopted[name] = obj
                covered |= ids_within({name: obj})
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def watch(self, saved: Mapping[str, Any], is_first_start: bool) -> None:
        """Call it once the state is restored, with the objects that are saved."""
        self._signatures = {name: module.signatures() for name, module in self.modules.items() if name not in saved}
        if is_first_start:
            self._hook = register_optimizer_step_pre_hook(lambda optimizer, *_: self._stepped.add(optimizer))

    def changed_modules(self) -> dict[str, "ModuleTensors"]:
        """The modules that have changed since `watch`, each only once. Call it before each snapshot."""
        changed = {}
        for name, before in list(self._signatures.items()):
            module = self.modules[name]
            if keys := {key for key, signature in module.signatures().items() if signature != before.get(key)}:
                tensors = module.tensors()
                module.saves_weights = any(isinstance(tensors[key], nn.Parameter) for key in keys)
                changed[name] = module
                del self._signatures[name]
        return changed

    def look_after_first_step(self, training_loader: Any) -> tuple[list[str], list[str]]:
        """Returns why a restart would change the result: the certain reasons, and the possible ones."""
        self._hook.remove()
        watched = LRScheduler, GradScaler, DataLoader
        live = [weakref.ref(found) for found in gc.get_objects() if issubclass(type(found), watched)]
        certain = list(self._unsaved(live))
        if certain:
            gc.collect()  # they may have been garbage
            certain = list(self._unsaved(live))
        covered = training_loader, inner_of(training_loader)
        loaders = [found for ref in live if isinstance(found := ref(), DataLoader)]
        others = [loader for loader in loaders if not any(loader is own for own in covered)]
        draws_once = any(loader.persistent_workers and loader.generator is None for loader in others)
        return certain, [_PERSISTENT] if draws_once else []

    def _unsaved(self, live: list["weakref.ref[Any]"]) -> Iterator[str]:
        saved = {**self._attached, **self.adopted}
        covered = ids_within(saved)
        modules = [obj for obj in finding.reachable(saved).values() if issubclass(type(obj), nn.Module)]
        weights = {id(weight) for module in modules for weight in module.parameters()}
        weights |= {id(weight) for module in self.modules.values() for weight in module.tensors().values()}
        for obj in [*self._stepped, *(ref() for ref in live)]:
            if is_among(obj, covered):
                continue
            if isinstance(obj, Optimizer):
                matters = any(id(weight) in weights and state for weight, state in obj.state.items())
            elif isinstance(obj, GradScaler):
                matters = obj.is_enabled() and obj._scale is not None
            else:
                matters = isinstance(obj, LRScheduler) and is_among(obj.optimizer, covered)
            if matters:
                names = (name for name, found in finding.reachable(finding.script_variables()).items() if found is obj)
                name, kind = next(names, "..."), type(obj).__name__
                word = next(word for base, word in _WORDS.items() if isinstance(obj, base))
                yield (
                    f"The script's {kind} is not attached, so a restart would begin it anew. "
                    f"Make it before `attach`, and add it: keepstep.attach(..., {word}={name})"
                )


_WORDS = {Optimizer: "optimizer", LRScheduler: "scheduler", GradScaler: "scaler"}
_PERSISTENT = (
    "A DataLoader with persistent_workers draws from torch's generator once in each process, so a restart "
    "would change all later draws. Give it generator=torch.Generator(), or no persistent workers."
)


class ModuleTensors:
    """The weights and buffers of a module, without those of the submodules that another object saves."""

    def __init__(self, module: nn.Module, covered: set[int]) -> None:
        self._parts = {path: part for path, part in module.named_modules() if id(part) not in covered}
        self.saves_weights = True  # False if only its buffers change, as in a frozen network's BatchNorm

    def tensors(self) -> dict[str, Tensor]:
        sharding.reshard(self._parts.values())
        found = {}
        for path, part in self._parts.items():
            for key, tensor in (part._parameters | part._buffers).items():
                is_plain = type(tensor).__name__ in ("Tensor", "Parameter", "DTensor")
                is_plain &= not hasattr(tensor, "ds_id")  # ZeRO-3 gathers and frees such a weight, which is no change
                if (
                    tensor is not None
                    and is_plain
                    and not tensor.is_meta
                    and key not in part._non_persistent_buffers_set
                ):
                    found[f"{path}.{key}".removeprefix(".")] = tensor
        return {key: tensor for key, tensor in found.items() if tensor.layout == torch.strided}

    def signatures(self) -> dict[str, tuple[int, bytes]]:
        return sharding.signatures(self.tensors())

    def state_dict(self) -> dict[str, Tensor]:
        return {key: t for key, t in self.tensors().items() if self.saves_weights or not isinstance(t, nn.Parameter)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        tensors = self.tensors()
        for key, saved in state.items():
            tensors[key].detach().copy_(saved)
        self.saves_weights = any(isinstance(tensors[key], nn.Parameter) for key in state)


def ids_within(objects: Mapping[str, Any]) -> set[int]:
    """The ids of all that these objects are taken to save."""
    ids = set()
    for obj in finding.reachable(objects, only_saved=True).values():
        ids |= set(map(id, obj.modules())) if issubclass(type(obj), nn.Module) else {id(obj)}
        if issubclass(type(obj), Optimizer):
            ids.add(id(obj.param_groups))
    return ids


def is_among(obj: Any, ids: set[int]) -> bool:
    """A framework's wrapper around an optimizer counts as that optimizer, whose groups it shows."""
    return id(obj) in ids or (issubclass(type(obj), Optimizer) and id(obj.param_groups) in ids)


def _is_worth_saving(obj: Any) -> bool:
    try:
        state = obj.state_dict()
        tree.encode(state, ("",), {})
    except (UserError, RuntimeError, NotImplementedError):  # `_unsaved` names it, if it is used
        return False
    return bool(state)  # a scaler that is off has none
