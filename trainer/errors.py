"""Errors that are told in a few lines, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad config or input. The text names the cause and the remedy. Exit code 2."""


class Damage(Exception):
    """Stored bytes are not what was written. Exit code 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    words = list(known)
    same_leaf = [w for w in words if w.rpartition(".")[2] == word.rpartition(".")[2]]
    nearest = difflib.get_close_matches(word, same_leaf or words, n=1, cutoff=0 if same_leaf else 0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""
