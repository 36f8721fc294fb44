"""A DeepSpeed engine, as objects that a session can save. Each tensor is stored under its weight's name and shape."""

import gc
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from keepstep.attached import forgotten
from keepstep.checkpoint.partition import Partition
from keepstep.errors import UserError
from keepstep.integrations import zero

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def is_engine(obj: object) -> bool:
    module = sys.modules.get("deepspeed.runtime.engine")
    return module is not None and issubclass(type(obj), module.DeepSpeedEngine)


def with_engines_unpacked(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each engine with its parts. Raises UserError for a part that is attached without its engine."""
    if "deepspeed.runtime.engine" not in sys.modules:
        return dict(objects)
    engines = {name: obj for name, obj in objects.items() if is_engine(obj)}
    others = {name: obj for name, obj in objects.items() if name not in engines}
    unpacked: dict[str, Any] = {}
    for name, engine in engines.items():
        if reason := obstacle(engine):
            raise UserError(f"attach({name}=...) cannot save a DeepSpeed engine with {reason}.")
        is_main = name in ("engine", "model") and len(engines) == 1
        parts = objects_of(engine)
        names = {part: part if is_main and part not in others else f"{name}.{part}" for part in parts}
        for given, part in _parts_among(others, engine).items():
            del others[given]
            names[part] = given
        if not is_main or name == "model":
            names["model"] = name
        unpacked |= {names[part]: obj for part, obj in parts.items()}
    _refuse_lone_parts(others)
    return unpacked | others


def obstacle(engine: Any) -> str | None:
    """What this engine has that its objects cannot save."""
    optimizer = engine.optimizer
    found = {
        "tensor or pipeline parallelism": engine.mp_world_size > 1 or engine.pipeline_parallelism,
        "expert parallelism": engine.has_moe_layers,
        "offloading to NVMe": engine.zero_nvme_offload_optimizer()
        or getattr(optimizer, "params_in_nvme_and_cpu", False),
        "an optimizer that is only partly offloaded": getattr(optimizer, "partial_offload", 1) != 1,
        "MiCS": getattr(engine._config, "mics_shard_size", 0) > 0,
    }
    return next((name for name, is_used in found.items() if is_used), None)


def objects_of(engine: Any) -> dict[str, Any]:
    """`model`, `optimizer` and `scheduler`, as far as the engine has them, and its `counters`."""
    inner = getattr(engine.optimizer, "optimizer", None)
    layout = zero.Layout(engine.optimizer) if isinstance(inner, Optimizer) else None
    if layout:
        objects = {"model": Weights(engine, layout), "optimizer": MasterOptimizer(engine, layout)}
    elif engine.zero_optimization_partition_weights():  # for inference alone
        objects = {"model": Weights(engine, None)}
    else:
        objects = {"model": engine, "optimizer": engine.optimizer}
    objects |= {"scheduler": engine.lr_scheduler, "counters": Counters(engine)}
    return {name: obj for name, obj in objects.items() if hasattr(obj, "load_state_dict")}


class Weights:
    """The module's state, with the fp32 master copy of each trained weight."""

    def __init__(self, engine: Any, layout: zero.Layout | None) -> None:
        self.module, self._layout = engine.module, layout

    def state_dict(self) -> dict[str, Any]:
        return {name: self._stored(value) for name, value in self.module.state_dict(keep_vars=True).items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        present = self.state_dict()
        if strict and (differing := sorted(present.keys() ^ state.keys())):
            raise ValueError(f"{differing[0]} is in only one of the model and the checkpoint")
        for name, saved in state.items():
            _fill(present[name], saved)
        if self._layout:
            self._layout.update_working_weights()

    def _stored(self, value: Any) -> Any:
        if self._layout and (place := self._layout.places.get(value)):
            return place.within(place.flat)
        return zero.partition_of(value) if hasattr(value, "ds_tensor") else value


class MasterOptimizer(Optimizer):
    """The optimizer that DeepSpeed runs on its flat master tensors, with its state cut into the weights' parts."""

    def __init__(self, engine: Any, layout: zero.Layout) -> None:
        self.wrapper, self.optimizer = engine.optimizer, engine.optimizer.optimizer
        self.param_groups, self.state = self.optimizer.param_groups, self.optimizer.state
        names = {weight: name for name, weight in engine.module.named_parameters()}
        self._places = {names[weight]: place for weight, place in layout.places.items()}

    def state_dict(self) -> dict[str, Any]:
        flats: dict[Tensor, list[str]] = {}
        weights = {}
        for name, place in self._places.items():
            flats.setdefault(place.flat, []).append(name)
            weights[name] = {key: place.within(value) for key, value in self._elementwise(place.flat).items()}
        return {
            "weights": weights,
            # What is not laid out like the weights, such as Adam's count of steps
            "shared": [{"weights": names, "state": self._shared(flat)} for flat, names in flats.items()],
            "groups": [{key: value for key, value in group.items() if key != "params"} for group in self.param_groups],
        }

    def prepare_to_load(self, saved: Mapping[str, Any]) -> None:
        """An optimizer makes its state in its first step, and a load needs it now."""
        for name, place in self._places.items():
            state = self.state[place.flat]
            for key, tensor in saved["weights"].get(name, {}).items():
                if key not in state:
                    state[key] = torch.zeros_like(place.flat, dtype=tensor.dtype)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        shared = {name: entry["state"] for entry in state_dict["shared"] for name in entry["weights"]}
        for name, place in self._places.items():
            for key, saved in state_dict["weights"][name].items():
                _fill(place.within(self.state[place.flat][key]), saved)
            # Another number of ranks may divide the weights among more flat tensors, which must not share a count.
            self.state[place.flat] |= {k: v.clone() if isinstance(v, Tensor) else v for k, v in shared[name].items()}
        for group, settings in zip(self.param_groups, state_dict["groups"], strict=True):
            group.update(settings)

    def _elementwise(self, flat: Tensor) -> dict[str, Tensor]:
        state = self.state.get(flat, {})
        return {key: t for key, t in state.items() if isinstance(t, Tensor) and t.shape == flat.shape and key != "step"}

    def _shared(self, flat: Tensor) -> dict[str, Any]:
        elementwise = self._elementwise(flat)
        return {key: value for key, value in self.state.get(flat, {}).items() if key not in elementwise}


class Counters:
    """The engine's counts of steps, and FP16's loss scale."""

    def __init__(self, engine: Any) -> None:
        self._engine, optimizer = engine, engine.optimizer
        self._scaler = getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)

    def state_dict(self) -> dict[str, Any]:
        scale = {name: getattr(self._scaler, name) for name in _LOSS_SCALE if hasattr(self._scaler, name)}
        return {name: getattr(self._engine, name) for name in _COUNTERS} | scale

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self._engine if name in _COUNTERS else self._scaler, name, value)

    def has_pending_gradients(self) -> bool:
        engine = self._engine
        if engine._is_gradient_accumulation_boundary is not None:  # the script says which passes end a step
            return False
        is_counted = getattr(engine._config, "managed_gradient_accumulation", True)
        return bool(is_counted and engine.micro_steps % engine.gradient_accumulation_steps())


def _fill(present: Any, saved: Any) -> None:
    if not isinstance(present, Partition):  # which has been filled in place
        present.detach().copy_(saved)


def _parts_among(objects: Mapping[str, Any], engine: Any) -> dict[str, str]:
    """Which of its parts each of these objects is, if it is one."""
    optimizers = engine.optimizer, getattr(engine.optimizer, "optimizer", None)
    parts = {id(engine.module): "model", id(engine.lr_scheduler): "scheduler"}
    parts |= {id(optimizer): "optimizer" for optimizer in optimizers}
    parts |= {id(obj): "optimizer" for obj in objects.values() if _wraps(obj, "optimizer", engine.optimizer)}
    parts |= {id(obj): "scheduler" for obj in objects.values() if _wraps(obj, "scheduler", engine.lr_scheduler)}
    return {name: parts[id(obj)] for name, obj in objects.items() if id(obj) in parts}


def _wraps(obj: object, attribute: str, part: object) -> bool:
    """Whether this is Accelerate's wrapper around that part."""
    return type(obj).__module__.startswith("accelerate.") and getattr(obj, attribute, obj) is part


def _refuse_lone_parts(objects: Mapping[str, Any]) -> None:
    """DeepSpeed trains its own copy of the weights, which the module and the optimizer alone do not restore."""
    for engine in filter(is_engine, gc.get_objects()):
        if not hasattr(getattr(engine, "optimizer", None), "optimizer"):  # it has no such copy
            continue
        parts = {id(engine.optimizer), id(engine.optimizer.optimizer), *map(id, engine.module.modules())}
        for name, obj in objects.items():
            if parts & forgotten.ids_within({name: obj}) and not hasattr(obj, "get_last_lr"):
                raise UserError(
                    f"attach({name}=...) is a part of a DeepSpeed engine, and would not restore it. "
                    "Attach the whole engine in place of its parts: keepstep.attach(engine=engine)."
                )
