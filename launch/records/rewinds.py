"""Rewinds a run to an earlier step, and filters the metrics of a rewound run. Abandoned rows stay in the file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from keepstep.checkpoint.manifest import Manifest
from keepstep.launch.config import LaunchConfig, Rewind
from keepstep.launch.records import claims
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder

C = TypeVar("C", bound=LaunchConfig)


def going_back(run: RunFolder, config: C, manifest: Manifest | None, is_asked: bool) -> C:
    """Returns a config that resumes from the checkpoint `manifest`, or with None from the start, ignoring newer steps.

    `is_asked` says that the user has chosen the step, with `resume --step`.
    """
    step, samples = (manifest.step, manifest.samples) if manifest else (0, 0)
    attempt, earlier = claims.latest_number(run), config.resolved.rewind
    # An earlier rewind that the user asked for still counts if no job has run since.
    is_asked |= bool(earlier and earlier.is_asked and earlier.attempt == attempt)
    return replace(config, resolved=replace(config.resolved, rewind=Rewind(attempt, step, samples, is_asked)))


def kept_rows(rows: Sequence[JsonDict], config: LaunchConfig) -> list[JsonDict]:
    return [row for row in rows if not config.abandons(row.get("attempt", 0), row["step"])]


def last_step(rows: Sequence[JsonDict], config: LaunchConfig) -> int:
    """The step that the run is at, from the tail of its metrics."""
    if kept := kept_rows(rows, config):
        return int(kept[-1]["step"])
    return config.resolved.rewind.step if config.resolved.rewind else 0
