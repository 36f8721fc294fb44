"""Scores of a run's checkpoints that are measured outside its training, such as a benchmark's.

Each record is a numbered file in `scores/`, created exclusively, so that any number of jobs may add theirs at once.
"""

import json
import time
from collections.abc import Mapping

from keepstep.run import files
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder

FORMAT = 1


def add(run: RunFolder, step: int, scores: Mapping[str, float]) -> None:
    run.scores.mkdir(exist_ok=True)
    text = json.dumps({"format": FORMAT, "time": time.time(), "step": step, "scores": scores})
    number = 1 + max(files.numbered(run.scores), default=0)
    while not files.create(run.scores / f"{number:06d}.json", text):
        number += 1


def read(run: RunFolder, skip: int = 0) -> list[JsonDict]:
    """The records, oldest first, after the first `skip`."""
    return [files.read_json(run.scores / f"{number:06d}.json") for number in files.numbered(run.scores)[skip:]]
