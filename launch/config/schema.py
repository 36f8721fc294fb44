"""Turns plain data into a config's typed dataclasses, or says which key is wrong."""

import dataclasses
import math
import re
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from keepstep.errors import UserError, suggest

T = TypeVar("T")
Hint = Callable[[str], str | None]  # gives advice on an unknown key, if it has any


def must(be: str, holds: Callable[[Any], object]) -> Callable[[Any], None]:
    """Makes a validator for `Annotated`. Any function that raises ValueError can serve as one."""

    def check(value: Any) -> None:
        if not holds(value):
            raise ValueError(f"must be {be}")

    return check


Count = Annotated[int, must("between 1 and 1e18", lambda v: 1 <= v <= 10**18)]
Natural = Annotated[int, must("between 0 and 2^64", lambda v: 0 <= v < 2**64)]
Positive = Annotated[float, must("above 0", lambda v: v > 0)]
NonNegative = Annotated[float, must("0 or more", lambda v: v >= 0)]
Fraction = Annotated[float, must("between 0 and 1", lambda v: 0 <= v <= 1)]
BelowOne = Annotated[float, must("at least 0 and below 1", lambda v: 0 <= v < 1)]
Line = Annotated[str, must("one line of text, not empty", re.compile(r"[^\x00-\x1f]+").fullmatch)]
Name = Annotated[str, must("letters, digits, _, . and -", re.compile(r"\w[\w.-]*", re.ASCII).fullmatch)]
Variable = Annotated[str, must("a variable's name", re.compile(r"[A-Za-z_]\w*", re.ASCII).fullmatch)]
# `_target_` names a function, and the other keys are its arguments.
Call = dict[Variable, int | float | bool | Line | list[int | float]]


def key_of(override: str) -> str:
    """The key that an override sets, such as train.steps for ++train.steps=10."""
    return re.split("[=@]", override.lstrip("+~"))[0]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} becomes {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def parse(cls: type[T], data: Mapping[str, Any], *, strict: bool = True, hint: Hint = lambda _: None) -> T:
    """Builds the dataclass `cls`. Missing keys take their defaults. Unknown keys are an error only if `strict`."""

    def convert(kind: Any, value: Any, key: str) -> Any:
        origin, args = get_origin(kind), get_args(kind)
        if kind is Any:
            return value
        if origin is Annotated:
            value = convert(args[0], value, key)
            args[1](value)
            return value
        if origin in (Union, types.UnionType):
            if value is None and type(None) in args:
                return None
            kinds = [arg for arg in args if arg is not type(None)]
            *others, last = [k for k in kinds if (get_origin(k) is list) == isinstance(value, list)] or kinds
            for arg in others:
                with suppress(ValueError):  # try the union's next type; the last one's error is reported
                    return convert(arg, value, key)
            return convert(last, value, key)
        if origin is Literal:
            must(" or ".join(args), lambda v: v in args)(value)
            return value
        if origin is list:
            return [convert(args[0], item, key) for item in (value if isinstance(value, list) else [value])]
        if origin is not dict and not dataclasses.is_dataclass(kind):
            return _scalar(kind, value)
        must("a group of keys", lambda v: isinstance(v, Mapping))(value)
        if origin is dict:
            return {entry(args[0], k, key): entry(args[1], v, f"{key}.{k}") for k, v in value.items()}
        hints, prefix = get_type_hints(kind, include_extras=True), f"{key}." if key else ""
        for name in value:
            if strict and name not in hints:
                raise unknown_key(cls, f"{prefix}{name}", hint, [prefix + valid for valid in hints])
        for each in dataclasses.fields(kind):
            if each.name not in value and each.default is each.default_factory is dataclasses.MISSING:
                raise ValueError(f"needs `{each.name}`")
        return kind(**{k: entry(hints[k], v, prefix + k) for k, v in value.items() if k in hints})

    def entry(kind: Any, value: Any, key: str) -> Any:
        try:
            return convert(kind, value, key)
        except (ValueError, OverflowError) as error:
            raise UserError(f"{key or 'The config'} is {value!r}, but it {error}.") from None

    return cast(T, entry(cls, data, ""))


def unknown_key(cls: Any, key: str, hint: Hint, siblings: Sequence[str] = ()) -> UserError:
    """The error for an unknown key, with a suggestion.

    `siblings` are the valid keys at the same level. They are needed for a key inside a list, since the default config
    does not show those keys.
    """
    defaults = dataclasses.asdict(cls())
    valid = [key for key in (*flatten(defaults), *defaults, *siblings) if not key.startswith("resolved")]
    advice = hint(key) or suggest(key, valid) or " `keepstep run --help GROUP` explains a group's keys."
    return UserError(f"Unknown key {key}.{advice}")


def _scalar(kind: type, value: Any) -> Any:
    if kind is bool:
        must("true or false", lambda v: isinstance(v, bool))(value)
        return value
    if kind is str:
        must("text", lambda v: isinstance(v, str | int | float))(value)
        return str(value).lower() if isinstance(value, bool) else str(value)
    if type(value) is int:
        return kind(value)
    with suppress(ValueError):  # text that is no number gets the message below
        number = float(value) if isinstance(value, float | str) else math.nan
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    raise ValueError("must be a whole number" if kind is int else "must be a number")
