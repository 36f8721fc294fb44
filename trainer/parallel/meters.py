"""Measures what one rank does on its own, apart from the collectives that make all ranks look alike."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.model.decoder import Decoder


class Meters:
    def __init__(self, model: Decoder, device: torch.device) -> None:
        self._model, self._gpu = model, device.type == "cuda"
        self._stamps: list[Any] = []
        self._finite = torch.ones((), dtype=torch.bool, device=device)
        for block in model.layers:
            block.forward = self._timed(block.forward)  # inside the block's hooks, where FSDP waits for others

    def compute_seconds(self) -> float:
        """Of the blocks' forward passes since the last call. On a GPU, call it after the step's sync."""
        pairs, self._stamps = zip(self._stamps[::2], self._stamps[1::2], strict=True), []
        return float(sum(a.elapsed_time(b) / 1000 if self._gpu else b - a for a, b in pairs))

    def watch_gradients(self) -> None:
        """From now on each gradient is checked before it is reduced, at the cost of one more pass over it."""
        watched: dict[int, Tensor] = {}

        def check(gradient: Tensor) -> None:
            self._finite &= gradient.isfinite().all()

        def watch(module: nn.Module, _: object) -> None:  # under FSDP, whole parameters exist only now
            for parameter in module.parameters():
                if id(parameter) not in watched:
                    watched[id(parameter)] = parameter
                    parameter.register_hook(check)

        for module in (self._model, *self._model.layers):
            module.register_forward_pre_hook(watch)

    @property
    def gradients_went_bad(self) -> bool:
        return not self._finite

    def forget_gradients(self) -> None:
        self._finite.fill_(True)

    def _timed(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def timed(*args: Tensor) -> Tensor:
            self._stamp()
            out = forward(*args)
            self._stamp()
            return out

        return timed

    def _stamp(self) -> None:
        if torch.is_grad_enabled():
            event = self._gpu and torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            self._stamps.append(event or time.perf_counter())
