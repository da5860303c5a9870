"""Typed settings. One dataclass field gives a keyword argument, a flag, a recipe key and their help."""

import dataclasses
import difflib
import numbers
import operator
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar

from reelfeed.errors import SettingsError

T = TypeVar("T")


def setting(
    default: T,
    help: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
) -> T:
    """Declares a field of a `Settings` class. The bounds hold for each item of a tuple."""
    metadata = {"help": help, "minimum": minimum, "above": above, "maximum": maximum}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its type and bounds.

    Fields may be bool, int, float, str, a `Literal` or a `tuple[X, ...]` of these, each optionally
    `| None`. A tuple field also takes a list, or one bare item; a str field also takes a path.
    """

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _check(getattr(self, field.name), hints[field.name], field))

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Builds the settings from keyword arguments, naming the closest match of a misspelt one."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in names:
                raise SettingsError(f"There is no option {name!r}. {suggest(name, names)}")
        return cls(**options)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for an unknown name."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."


def without_none(hint: Any) -> Any:
    """`X` for `X | None`."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return next(option for option in typing.get_args(hint) if option is not type(None))
    return hint


def _check(value: Any, hint: Any, field: dataclasses.Field[Any]) -> Any:
    if value is None and type(None) in typing.get_args(hint):
        return None
    hint = without_none(hint)
    if typing.get_origin(hint) is tuple:
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return tuple(_check(item, typing.get_args(hint)[0], field) for item in items)
    if typing.get_origin(hint) is Literal:
        if value not in typing.get_args(hint):
            choices = ", ".join(map(str, typing.get_args(hint)))
            raise SettingsError(f"{field.name} cannot be {value!r}. Choose from: {choices}.")
        return value
    if hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)

    kind, wanted = _KINDS[hint]
    if not isinstance(value, kind) or (isinstance(value, bool) and hint is not bool):
        raise SettingsError(f"{field.name} must be {wanted}, not {value!r}.")
    for bound, words, holds in _BOUNDS:
        limit = field.metadata.get(bound)
        if limit is not None and not holds(value, limit):
            raise SettingsError(f"{field.name} must be {words} {limit}, not {value!r}.")
    value = hint(value)
    if hint is int and field.metadata.get("maximum") is None and abs(value) >= 2**63:
        raise SettingsError(f"{field.name} must be below 2^63, not {value!r}.")
    return value


_KINDS: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}
_BOUNDS: tuple[tuple[str, str, Callable[[Any, Any], bool]], ...] = (
    ("minimum", "at least", operator.ge),
    ("above", "above", operator.gt),
    ("maximum", "at most", operator.le),
)
