"""Measures each rank's own compute time and non-finite values, before the collectives make all ranks look alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from keepstep.trainer.external.wrapper import first_tensor
from keepstep.trainer.parallel.models import LanguageModel
from keepstep.trainer.parallel.param_shard import local
from keepstep.utils.stopwatch import Activity, Lap, Stopwatch


class Meters:
    def __init__(self, stages: Sequence[LanguageModel], device: torch.device) -> None:
        self.stages, self.stopwatch = stages, Stopwatch(device)
        self._blocks = [block for stage in stages for block in stage.blocks]
        self.expert_modules: list[nn.Module] = []  # those that expert parallelism divides
        self.on_result: Callable[[Tensor, bool], None] | None = None  # gets the arguments of `note_result`
        self._gradient_hooks: list[RemovableHandle] = []
        self._produced_bad, self._received_bad = torch.zeros(2, dtype=torch.bool, device=device)
        for block in self._blocks:  # wrapping `forward` leaves out the block's hooks, where FSDP waits for other ranks
            block.forward = self._timed("forward", block.forward, "compute")
        for stage in stages:
            if not (stage.first and stage.last):
                stage.register_forward_hook(self._watch_stage)

    def expert_weights(self) -> set[nn.Parameter]:
        return {weight for module in self.expert_modules for weight in module.parameters()}

    def pace(self, lap: Lap) -> float:
        """The seconds of forward passes per block, which can be compared between any two ranks."""
        return lap["forward"] / len(self._blocks)

    def time_the_gaps(self) -> None:
        """Counts the time between modules as communication. Call it once the sharding hooks are installed."""
        for module in (*self.stages, *self._blocks):
            forward = self._with_backward_edges(module.forward)
            module.forward = self._timed("compute", forward, "communication") if module in self.stages else forward
            module.register_forward_pre_hook(self._switch_hook("communication"), prepend=True)

    def watch_gradients(self) -> None:
        """From now on each gradient is checked before it is reduced, at the cost of one more pass over it."""
        watched: dict[int, Tensor] = {}

        def watch(module: nn.Module, _: object) -> None:  # FSDP exposes the unsharded parameters only during the pass
            for parameter in module.parameters():
                if id(parameter) not in watched and parameter.requires_grad:
                    watched[id(parameter)] = parameter
                    self._gradient_hooks.append(parameter.register_hook(self._check_produced))

        for module in (*self.stages, *self._blocks, *self.expert_modules):
            self._gradient_hooks.append(module.register_forward_pre_hook(watch))

    def stop_watching_gradients(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    @property
    def produced_bad(self) -> bool:
        """Whether this rank produced a NaN or an infinity before it received one."""
        return bool(self._produced_bad)

    @property
    def received_bad(self) -> bool:
        return bool(self._received_bad)

    def note_result(self, tensor: Tensor, of_experts: bool = False) -> None:
        """Call it with what this rank is about to give to others within a pass: from its share, or from its experts."""
        self._check_produced(tensor.detach().sum())
        if self.on_result:
            self.on_result(tensor, of_experts)

    def note_received(self, tensor: Tensor) -> None:
        self._check_received(tensor.detach().sum())

    def forget(self) -> None:
        self._produced_bad.fill_(False)
        self._received_bad.fill_(False)

    def _watch_stage(self, _: nn.Module, args: tuple[Tensor, ...], out: Tensor) -> None:
        """Checks a stage's inputs and outputs. A NaN crosses the pipeline, but only its origin has finite inputs."""
        if out.requires_grad:
            self._check_received(args[0])
            self._check_produced(out)
            out.register_hook(self._check_received)
            if args[0].requires_grad:  # the pipeline reuses this tensor in later steps, so the hook must remove itself
                self._check_next_gradient(args[0])

    def _check_next_gradient(self, tensor: Tensor) -> None:
        def check(gradient: Tensor) -> None:
            self._check_produced(gradient)
            handle.remove()

        handle = tensor.register_hook(check)

    def _check_received(self, tensor: Tensor) -> None:
        self._received_bad |= ~local(tensor).isfinite().all()

    def _check_produced(self, tensor: Tensor) -> None:
        self._produced_bad |= ~local(tensor).isfinite().all() & ~self._received_bad

    def _timed(self, first: Activity, forward: Callable[..., Tensor], then: Activity) -> Callable[..., Tensor]:
        enter, leave = self._switch_hook(first), self._switch_hook(then)

        def timed(*args: Any, **kwargs: Any) -> Tensor:
            enter()
            out = forward(*args, **kwargs)
            leave()
            return out

        return timed

    def _with_backward_edges(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Adds hooks that split the backward pass's time into compute and communication.

        It relies on an output's hooks, FSDP's among them, running before those of its `grad_fn`.
        """

        def wait(_: object) -> None:
            self.stopwatch.switch("communication")

        def hooked(*args: Any, **kwargs: Any) -> Tensor:
            result = forward(*args, **kwargs)
            x, out = first_tensor((args, kwargs)), first_tensor(result)
            if out.grad_fn:
                out.register_hook(wait)
                out.grad_fn.register_prehook(lambda _: self.stopwatch.switch("compute"))
                if x.grad_fn:
                    x.register_hook(wait)
            return result

        return hooked

    def _switch_hook(self, activity: Activity) -> Callable[..., None]:
        return lambda *_: self.stopwatch.switch(activity) if torch.is_grad_enabled() else None
