"""Typed settings. One dataclass field gives a keyword argument, a flag, a recipe key and their help.

Messages put the name of an option in backticks, as in `batch_size` or `pack=True`. The command line shows
those as flags.

An option states beside itself what it needs in order to have an effect, and `warn_of_unused` names each one
that was given in vain.
"""

import collections
import contextlib
import contextvars
import dataclasses
import difflib
import functools
import inspect
import logging
import numbers
import operator
import os
import textwrap
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from reelfeed.errors import SettingsError
from reelfeed.workers import find_rank

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

MOST_WORKERS = 1024
"""Of threads or processes."""

_MOST_CHOICES_LISTED = 30
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_wrap_entry = textwrap.TextWrapper(100, initial_indent=" " * 4, subsequent_indent=" " * 8).fill
_unreported = contextvars.ContextVar[set[str] | None]("unreported", default=None)
_held = contextvars.ContextVar[dict[str, str] | None]("held", default=None)
_type_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)
_log = logging.getLogger(__name__)

Resume = Literal["free", "launch", "data", "fixed"]
"""What an option may do when a run resumes.

free: it is remembered, and may change. launch: it describes the machine, and is not remembered.
data: it decides which samples a step holds, and changes only with `new_data`. fixed: it cannot change.
"""


class Need(NamedTuple):
    """A condition without which an option has no effect."""

    is_met: Callable[[Any], object]
    """Its argument has the other options, and facts about the data, the model and the machine, as attributes.
    A call that does not know one of those leaves the judgement to a call that does."""
    otherwise: str
    """Completes "`option` has no effect"."""


def setting(
    default: T,
    help: str,
    *,
    resume: Resume | None = None,
    needs: Sequence[Need] = (),
    is_path: bool = False,
    is_number: bool = False,
    from_text: Callable[[str], Any] | None = None,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
) -> T:
    """Declares a field of a `Settings` class. The bounds hold for each item of a tuple.

    A count that costs memory or time must state a `maximum`. Every option of `train` must state `resume`.
    With `is_number`, a text field also takes a number. With `from_text`, a field of numbers also takes text,
    which that function reads or refuses with a `ValueError` that says what it wants.
    """
    bounds = {"minimum": minimum, "above": above, "maximum": maximum}
    metadata = {"help": help, "resume": resume, "is_path": is_path, "is_number": is_number, **bounds}
    return dataclasses.field(default=default, metadata=metadata | {"needs": needs, "from_text": from_text})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its type and bounds.

    Fields may be bool, int, float, str, a `Literal` or a `tuple[X, ...]` of these, each optionally
    `| None`. A tuple field also takes a list, or one bare item; a str field also takes a path.
    """

    needs: ClassVar[Sequence[Need]] = ()
    """What every one of the fields needs."""

    def __new__(cls, **given: Any) -> Self:
        settings = super().__new__(cls)
        vars(settings)["_given"] = tuple(given)
        return settings

    def __post_init__(self) -> None:
        hints = _type_hints(type(self))
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _check(getattr(self, field.name), hints[field.name], field))

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Builds the settings from keyword arguments, naming the closest match of a misspelt one."""
        refuse_unknown(options, names_of(cls))
        return cls(**options)

    @classmethod
    def pick(cls, options: Mapping[str, Any]) -> Self:
        """Builds the settings from those of the options that are its fields."""
        return cls(**{name: options[name] for name in names_of(cls) if name in options})

    @classmethod
    def faults(cls, options: Mapping[str, Any]) -> dict[str, str]:
        """By name: why each of the options that is a field would be refused, taken alone."""
        found = {}
        for field in dataclasses.fields(cls):
            try:
                _check(options.get(field.name, field.default), _type_hints(cls)[field.name], field)
            except SettingsError as error:
                found[field.name] = str(error)
        return found

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were passed, even at their default. They win over a dataset's or a checkpoint's."""
        return {name: getattr(self, name) for name in vars(self)["_given"]}

    def replace(self, **changes: Any) -> Self:
        """Unlike `dataclasses.replace`, this does not count the other fields as given."""
        return type(self)(**self.given | changes)


def names_of(*classes: type[Settings]) -> list[str]:
    return [field.name for cls in classes for field in dataclasses.fields(cls)]


def names_in_use(*given: Settings) -> set[str]:
    """The fields that the other fields of their class do not leave without effect."""
    return {
        field.name
        for settings in given
        for field in dataclasses.fields(settings)
        if not _unmet((*settings.needs, *field.metadata["needs"]), _Facts(**vars(settings)))
    }


def warn_of_unused(given: Sequence[Settings], *situations: Mapping[str, Any]) -> None:
    """Names each given option whose needs are met in none of the situations, each a mapping of facts."""
    values = {name: value for settings in given for name, value in vars(settings).items()}
    unreported, unused = _unreported.get(), collections.defaultdict(list)
    for settings in given:
        for field in dataclasses.fields(settings):
            name, value = field.name, values[field.name]
            # A number that is spelt out asks for something, even the default. Other defaults do not.
            asks = value not in (None, "", ()) and (
                value != field.default or (value and type(value) in _WIDEST)
            )
            if not asks or name not in (settings.given if unreported is None else unreported):
                continue
            needs = (*settings.needs, *field.metadata["needs"])
            reasons = [
                _unmet(needs, _Facts(**{**values, **each}, option=name)) for each in situations or [{}]
            ]
            if all(reasons):
                unused[reasons[0]].append(name)
    for reason, names in unused.items():
        warn_of_no_effect(names, reason)


def warn_of_no_effect(names: Sequence[str], reason: str) -> None:
    if (unreported := _unreported.get()) is not None:
        unreported.difference_update(names)
    if (held := _held.get()) is not None:
        held.update(dict.fromkeys(names, reason))
    elif names:
        *most, last = (f"`{name}`" for name in names)
        subject = f"{', '.join(most)} and {last} have" if most else f"{last} has"
        warn_on_rank0(f"{subject} no effect {reason}.")


def warn_on_rank0(message: str) -> None:
    if find_rank()[0] == 0:
        _log.warning("Warning: %s", message)


@contextlib.contextmanager
def warning_only_of(names: Iterable[str]) -> Iterator[None]:
    """Around a call that hands options on, some of them not the user's. Each is warned of once at most."""
    outer = _unreported.get()
    token = _unreported.set(set(names) if outer is None else outer.intersection(names))
    try:
        yield
    finally:
        _unreported.reset(token)


@contextlib.contextmanager
def holding_unused(further: Iterable[str]) -> Iterator[dict[str, str]]:
    """Collects why options have no effect, in place of warning. `further` ones are also the user's."""
    outer, reasons = _unreported.get(), dict[str, str]()
    tokens = _unreported.set(None if outer is None else outer.union(further)), _held.set(reasons)
    try:
        yield reasons
    finally:
        _unreported.reset(tokens[0])
        _held.reset(tokens[1])


class _UnknownFactError(Exception):
    pass


class _Facts(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise _UnknownFactError(name)


def _unmet(needs: Iterable[Need], facts: _Facts) -> str:
    for need in needs:
        with contextlib.suppress(_UnknownFactError):
            if not need.is_met(facts):
                return need.otherwise
    return ""


def read_text(path: str, option: str, most_mb: int = 1) -> str:
    """The file that an option names: UTF-8, or UTF-16 with a byte-order mark."""
    import webencodings

    from reelfeed import storage

    try:
        if storage.size_bytes(path) > most_mb << 20:
            raise SettingsError(f"`{option}` {path} is over the limit of {most_mb} MB. Is it the right file?")
        return str(webencodings.decode(storage.read_bytes(path), "utf-8", errors="strict")[0])
    except OSError as error:
        raise SettingsError(f"`{option}` {path} cannot be read: {error.strerror}. Check its path.") from error
    except UnicodeDecodeError as error:
        raise SettingsError(
            f"`{option}` {path} is not UTF-8 (byte {error.start}). Save it as UTF-8."
        ) from error


def refuse_unknown(options: Iterable[str], known: Sequence[str]) -> None:
    for name in options:
        if name not in known:
            raise SettingsError(f"There is no option {name!r}. {suggest(name, known)}".rstrip())


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for an unknown name: a likely misspelling, or else the choices if they are few."""
    choices = list(choices)
    if close := difflib.get_close_matches(word, choices, n=1, cutoff=0.75):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if len(choices) <= _MOST_CHOICES_LISTED else ""


def takes_options(*classes: type[Settings]) -> Callable[[Function], Function]:
    """Spells a function's `**options` out as the fields of these classes, for `help()` and the manual.

    Its docstring must end with an `Args:` section, which gets an entry for each. Editors and mypy read the
    same options from `_options.pyi`, which `make generated` writes.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = {name: each for name, each in signature.parameters.items() if name != "options"}
        entries = [inspect.getdoc(function) or ""]
        for cls in classes:
            hints = typing.get_type_hints(cls)
            for field in dataclasses.fields(cls):
                accepted = _accepted(hints[field.name], field)
                accepted = float | accepted if field.metadata["is_number"] else accepted
                option = inspect.Parameter(field.name, _KEYWORD, default=field.default, annotation=accepted)
                if (
                    parameters.setdefault(field.name, option) is option
                    or f"    {field.name}: " not in entries[0]
                ):
                    entries.append(_wrap_entry(f"{field.name}: {field.metadata['help']}"))
        vars(function)["__signature__"] = signature.replace(parameters=list(parameters.values()))
        function.__annotations__.pop("options", None)
        vars(function)["option_names"] = [name for name in parameters if name not in signature.parameters]
        function.__doc__ = "\n".join(entries)
        return function

    return decorate


def _accepted(hint: Any, field: dataclasses.Field[Any]) -> Any:
    """What a caller may pass for a field of this type."""
    accepted = without_none(hint)
    if typing.get_origin(accepted) is tuple:
        item = _accepted(typing.get_args(accepted)[0], field)
        accepted = item | types.GenericAlias(Sequence, item)
    elif field.metadata["is_path"]:
        accepted = str | os.PathLike[str]
    elif field.metadata["from_text"]:
        accepted |= str
    return accepted | None if type(None) in typing.get_args(hint) else accepted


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
        if value not in (choices := typing.get_args(hint)):
            listed = ", ".join(map(str, choices))
            raise SettingsError(f"`{field.name}` cannot be {value!r}. Choose from: {listed}.")
        return choices[choices.index(value)]
    if hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if field.metadata.get("is_number") and isinstance(value, numbers.Real):
        return str(value)
    if isinstance(value, str) and (from_text := field.metadata.get("from_text")):
        try:
            value = from_text(value)
        except ValueError as error:
            raise SettingsError(f"`{field.name}` must be {error}, not {value!r}.") from None

    kind, wanted = _KINDS[hint]
    if not isinstance(value, kind) or (isinstance(value, bool) and hint is not bool):
        raise SettingsError(f"`{field.name}` must be {wanted}, not {value!r}.")
    for bound, words, holds in _BOUNDS:
        limit = field.metadata.get(bound)
        if limit is not None and not holds(value, limit):
            raise SettingsError(f"`{field.name}` must be {words} {limit}, not {value!r}.")
    bits = _WIDEST.get(hint)
    if bits and field.metadata["maximum"] is None and not -(2**bits) < value < 2**bits:
        raise SettingsError(f"`{field.name}` must be a finite number below 2^{bits}, not {value!r}.")
    return hint(value)


_KINDS: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}
_WIDEST = {int: 63, float: 127}  # Powers of two: torch holds these numbers as int64 and float32.
_BOUNDS: tuple[tuple[str, str, Callable[[Any, Any], bool]], ...] = (
    ("minimum", "at least", operator.ge),
    ("above", "above", operator.gt),
    ("maximum", "at most", operator.le),
)
