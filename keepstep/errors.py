"""The errors that keepstep raises on purpose. A command prints them in a few lines, with no traceback."""

import difflib
import sys
from collections.abc import Iterable


class UserError(Exception):
    """The config or the input is wrong. The text names the cause and the remedy. Exit code 2."""


class RunError(Exception):
    """The input was valid, and the work failed. Exit code 1."""


class CorruptCheckpointError(RunError):
    """Storage answered, and a part of the checkpoint is missing or has the wrong hash."""


class StorageUnavailable(OSError):
    """Storage kept failing, or stalled. Nothing is known of the file, so nothing may be deleted or given up."""


class StorageStalled(StorageUnavailable, TimeoutError):
    """Storage gave no answer in time."""


def warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)


def suggest(word: str, candidates: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or an empty string if none is near.

    Dotted keys must be near in their last part, or else any two keys of one group would look alike.
    """
    leaves = {each: each.rpartition(".")[2] for each in candidates}
    near = difflib.get_close_matches(word.rpartition(".")[2], leaves.values(), n=1, cutoff=0.75)
    nearest = difflib.get_close_matches(word, [each for each, leaf in leaves.items() if leaf in near], n=1, cutoff=0)
    return f" Did you mean {nearest[0]}?" if nearest else ""
