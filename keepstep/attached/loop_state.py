"""The state that a session saves beside the user's objects: the random generators and the position in the data."""

import json
from typing import Any

import torch
from torch.utils._pytree import tree_map

from keepstep.attached import generators
from keepstep.attached.data.batches import Batches
from keepstep.attached.generators import Generators, States
from keepstep.attached.loop_watch import LoopWatch

_PACKED = "small tensor"
_MOST_PACKED_BYTES = 1024


class LoopState:
    """A script may draw an epoch's order before it calls `batches`, as in `batches(torch.randperm(n).split(8))`.

    So a restart in the middle of a pass first gives it the generators that it had before that draw, and `batches` then
    sets those of the saved step.
    """

    def __init__(self, batches: Batches) -> None:
        self._batches, self.watch = batches, LoopWatch()
        self._restored: dict[str, Any] | None = None
        self._before_batches: States = {}  # the generators when the script last left keepstep's code, outside a pass
        self.framework: Any = None  # the state of a loop that is not the script's own, such as transformers' Trainer
        self.last_loaded: dict[str, Any] = {}  # kept only for a framework, which may need it again
        self.training: int | None = None  # a hash that tells this training from a script's other ones

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "generators": generators.get_state(),
            "before_batches": generators.to_text(self._before_batches if self._batches.is_reading else {}),
            "batches": self._batches.state_dict(),
            "watch": self.watch.state_dict(),
        }
        if self.framework:
            state["framework"] = tree_map(_packed, self.framework.state_dict())
            state["training"] = self.training
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if ("framework" in state) != bool(self.framework):
            raise ValueError(
                "a run cannot change between attach and an attached Trainer. "
                "To go on with attach inside a Trainer, resume with script.attach=never"
            )
        if self.framework:
            self.last_loaded = state
            self.framework.load_state_dict(tree_map(_unpacked, state["framework"], is_leaf=_is_packed))
        self._batches.load_state_dict(state["batches"])
        self.watch.load_state_dict(state.get("watch", self.watch.state_dict()))
        self._restored = state.get("generators") or generators.get_state()
        generators.set_state(self._restored)
        Generators().set(json.loads(state.get("before_batches", "{}")))

    def note_generators(self) -> None:
        """Call it whenever the script goes on with its own code."""
        if not self._batches.is_reading:
            self._before_batches = generators.global_states()

    def restore_generators_again(self) -> None:
        """Resets the random generators to their restored state, just before the loop starts.

        The script may have drawn numbers between `attach` and its loop. The checkpoint already reflects those draws, so
        repeating them after a restart must not advance the generators.
        """
        if self._restored:
            generators.set_state(self._restored)
        self._restored = None

    def forget_restored_generators(self) -> None:
        self._restored = None


def _packed(value: Any) -> Any:
    """A small tensor as plain data.

    A framework's metrics come and go, and each change in the set of tensors would reallocate all snapshots.
    """
    if type(value) is not torch.Tensor or not 0 < value.nbytes <= _MOST_PACKED_BYTES:
        return value
    data = value.detach().flatten().cpu().clone().view(torch.uint8).numpy().tobytes()
    return {_PACKED: (data, value.dtype, tuple(value.shape), value.device.type)}


def _is_packed(value: Any) -> bool:
    return type(value) is dict and _PACKED in value


def _unpacked(value: Any) -> Any:
    if not _is_packed(value):
        return value
    data, dtype, shape, device = value[_PACKED]
    tensor = torch.frombuffer(bytearray(data), dtype=dtype).view(shape).clone()
    return tensor.to(device if torch.cuda.is_available() else "cpu")
