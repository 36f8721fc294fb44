"""The fault-tolerance library: all that a training process imports. It has no Hydra, no model and no scheduler.

`launch`, `trainer` and `conf` are links to the folders at the top of the repository, so that one name is installed.
"""

import importlib
from typing import TYPE_CHECKING

from keepstep.errors import CorruptCheckpointError, RunError, StorageUnavailable, UserError

__version__ = "0.2.0"

__all__ = [
    "AttachedSession",
    "CorruptCheckpointError",
    "FrameworkSession",
    "Partition",
    "RunError",
    "Session",
    "StorageUnavailable",
    "UserError",
    "attach",
    "attach_trainer",
    "load_checkpoint",
    "variables",
]

# These names need torch, which is slow to import. Agents and commands do not need it, so they load on first use.
_LAZY = {
    "attach": "keepstep.integrations.attach",
    "attach_trainer": "keepstep.integrations.trainers",
    "load_checkpoint": "keepstep.checkpoint.objects",
    "variables": "keepstep.attached.variables",
    "AttachedSession": "keepstep.attached.session",
    "FrameworkSession": "keepstep.worker.framework",
    "Partition": "keepstep.checkpoint.partition",
    "Session": "keepstep.session",
}

if TYPE_CHECKING:
    from keepstep.attached.session import AttachedSession
    from keepstep.attached.variables import variables
    from keepstep.checkpoint.objects import load_checkpoint
    from keepstep.checkpoint.partition import Partition
    from keepstep.integrations.attach import attach
    from keepstep.integrations.trainers import attach_trainer
    from keepstep.session import Session
    from keepstep.worker.framework import FrameworkSession
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'keepstep' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)
