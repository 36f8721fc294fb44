"""Parses and formats durations, sizes and cadences, and formats lists of names.

A parser's ValueError says what form is expected.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_NUMBER = r"(\d+(?:\.\d+)?) ?"
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def seconds(text: str) -> float:
    if match := re.fullmatch(_NUMBER + "(s|m|min|h|d)", text):
        value = float(match[1]) * _SECONDS[match[2]]
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        value = sum(int(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    else:
        raise ValueError("needs a unit, as in 90s, 15m, 12h or 2d, or the form '12:00:00' (quoted in YAML)")
    if not value:
        raise ValueError("must be longer than zero")
    return value


def size(text: str) -> int:
    """Parses a size into bytes. As in SLURM, the units are powers of 1024."""
    if text == "0":
        return 0
    if match := re.fullmatch(_NUMBER + "([KMGT])(?:I?B)?", text.upper()):
        return int(float(match[1]) * (1024 << 10 * "KMGT".index(match[2])))
    raise ValueError("needs a unit, as in 500M or 64G")


@dataclass(frozen=True)
class Every:
    """A cadence. With no field set it means never."""

    steps: int = 0
    seconds: float = 0
    auto: bool = False


def every(value: int | str) -> Every:
    if value in ("auto", "never"):
        return Every(auto=value == "auto")
    if isinstance(value, int) and value > 0:
        return Every(steps=value)
    try:
        return Every(seconds=seconds(str(value)))
    except ValueError:
        raise ValueError("must be a number of steps, a duration such as 90s or 15m, auto or never") from None


def show_seconds(count: float) -> str:
    unit = next((unit for unit in ("d", "h", "min") if count >= 2 * _SECONDS[unit]), "s")
    return f"{count / _SECONDS[unit]:.0f} {unit}"


def show_size(count: float) -> str:
    power = max(0, min(4, (int(count).bit_length() - 1) // 10))
    return f"{count / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def show_names(names: Sequence[str]) -> str:
    """Lists the first few, so that a message about a large job stays short."""
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
