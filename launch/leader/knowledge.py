"""What one attempt passes on to the next."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainer.checkpoint.cadence import TIERS
from trainer.checkpoint.manifest import Key


@dataclass
class Knowledge:
    order: Sequence[str]  # the nodes, by rank
    damaged: dict[Key, str] = field(default_factory=dict)
    copy_seconds: dict[str, float] = field(default_factory=dict)
    saved_at: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TIERS, time.monotonic()))
    stop_cause: str | None = None
