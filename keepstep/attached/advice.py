"""Finds common reasons why a restarted script would not match an uninterrupted run bit for bit."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader


def warnings(objects: Mapping[str, Any], training_loader: Any) -> Iterator[str]:
    optimizers = [obj for obj in objects.values() if isinstance(obj, Optimizer)]
    is_scheduled = any("initial_lr" in group for optimizer in optimizers for group in optimizer.param_groups)
    if is_scheduled and not any(_has_key(obj.state_dict(), "last_epoch") for obj in objects.values()):
        yield "The optimizer has a scheduler that is not attached, so a restart would begin its schedule anew."
    covered = training_loader, getattr(training_loader, "base_dataloader", None)
    for found in gc.get_objects():
        is_persistent = issubclass(type(found), DataLoader) and found.persistent_workers
        if is_persistent and found.generator is None and not any(found is loader for loader in covered):
            yield (
                "A DataLoader with persistent_workers draws from torch's generator once in each process, so a restart "
                "would change all later draws. Give it generator=torch.Generator(), or no persistent workers."
            )
            return


def _has_key(state: Any, key: str) -> bool:
    if isinstance(state, Mapping):
        return key in state or any(_has_key(value, key) for value in state.values())
    return isinstance(state, list | tuple) and any(_has_key(value, key) for value in state)
