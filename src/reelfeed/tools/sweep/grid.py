"""From a recipe and its axes to a list of runs."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from reelfeed import storage
from reelfeed.cache import is_cache
from reelfeed.errors import SettingsError
from reelfeed.settings import Settings, setting, warn_of_unused, warning_only_of
from reelfeed.training.options import SETTINGS_CLASSES, Options
from reelfeed.training.shapes import SYNTHETIC_PREFIX, kind_of_data

Values = Mapping[str, Any]

MAX_RUNS = 1000
DEFAULT_STEPS = 20

_SYNTHETIC_SAMPLES = 100_000  # So many that a run does not meet the part-filled batches that end an epoch.
# A benchmark spends no time on these, unless its recipe asks.
_LEAN = {"save": False, "eval_samples": 0}
_NOT_OPTIONS = ("data", "model", "cache", "processes")
_BATCH_SIZES = ("batch_size", "batch_tokens")
_SAMPLE_SIZES = ("frames", "resolution", "max_pixels", "height", "width")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    """How runs are chosen and summarised. None of these changes what a run does."""

    warmup_steps: int = setting(5, "Steps at the start of each run that the figures leave out.", minimum=0)
    skip_larger: bool = setting(
        True, "Skip a run when a smaller one that is otherwise equal ran out of memory."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProcessSettings(Settings):
    processes: int = setting(1, "Processes of each run, on this machine.", minimum=1, maximum=1024)


_DEFAULTS: dict[str, Any] = {
    field.name: list(field.default) if isinstance(field.default, tuple) else field.default
    for cls in (*SETTINGS_CLASSES, ProcessSettings)
    for field in dataclasses.fields(cls)
} | _LEAN


@dataclasses.dataclass(frozen=True)
class Run:
    number: int  # from 1, in the order of the grid
    settings: Values  # those that were given, in JSON's types

    def value(self, name: str) -> Any:
        return self.settings.get(name, _DEFAULTS.get(name))

    @property
    def key(self) -> str:
        """A digest of the settings. Spelling out a default, or moving the cache, does not change it."""
        chosen = {name: value for name, value in self.settings.items() if value != _DEFAULTS.get(name)}
        chosen.pop("cache", None)
        return xxhash.xxh3_64_hexdigest(json.dumps(chosen, sort_keys=True).encode())

    @property
    def recipe(self) -> dict[str, Any]:
        """What `reelfeed train` is given."""
        return {name: value for name, value in (_LEAN | dict(self.settings)).items() if name != "processes"}

    @functools.cached_property
    def options(self) -> Options:
        return Options.of({name: value for name, value in self.recipe.items() if name not in _NOT_OPTIONS})

    def needs_no_less_memory_than(self, other: "Run") -> bool:
        """True if the two differ in sizes alone, and none of this run's is the smaller."""
        # Under a budget, larger samples make smaller batches.
        has_budget = self.value("batch_tokens") or self.value("base_resolution")
        sizes = _BATCH_SIZES if has_budget else _BATCH_SIZES + _SAMPLE_SIZES
        return all(
            self.value(name) == other.value(name)
            or (name in sizes and _is_at_least(self.value(name), other.value(name)))
            for name in {*self.settings, *other.settings}
        )


def expand(base: Values, axes: Sequence[Sequence[Values]], overrides: Values, warmup_steps: int) -> list[Run]:
    """Every combination of one choice from each axis, the last axis fastest, each checked and listed once."""
    count = math.prod(map(len, axes))
    if count > MAX_RUNS:
        raise SettingsError(f"The axes give {count:,} runs, over the limit of {MAX_RUNS:,}. Split the sweep.")
    runs: dict[str, Run] = {}
    for choices in itertools.product(*axes):
        chosen = {name: value for choice in choices for name, value in choice.items()}
        settings = {
            name: value for name, value in {**base, **chosen, **overrides}.items() if value is not None
        }
        if "epochs" not in settings:
            settings.setdefault("steps", DEFAULT_STEPS)
            if settings.get("data", "").startswith(SYNTHETIC_PREFIX):
                settings.setdefault("synthetic_samples", _SYNTHETIC_SAMPLES)
        run = Run(len(runs) + 1, json.loads(json.dumps(settings)))
        try:
            _check(run, warmup_steps)
        except SettingsError as error:
            where = f"Run {run.number} ({describe(run, list(chosen))}): " if chosen else ""
            raise SettingsError(f"{where}{error}") from error
        runs.setdefault(run.key, run)
    return list(runs.values())


def warn_of_unused_options(runs: Sequence[Run]) -> None:
    """Of those that no run uses. What depends on the data or the machine is in each run's log."""
    every = [list(vars(run.options).values()) for run in runs]
    kinds = {
        data: kind_of_data(data, is_cache(storage.absolute(data)))
        for data in {run.value("data") for run in runs}
    }
    situations = [
        {name: value for each in settings for name, value in vars(each).items()}
        | {"world_size": run.value("processes")}
        | kinds[run.value("data")]
        for run, settings in zip(runs, every, strict=True)
    ]
    for name in setting_names(runs):
        asking = (
            each for each, run in zip(every, runs, strict=True) if run.value(name) != _DEFAULTS.get(name)
        )
        with warning_only_of([name]):
            warn_of_unused(next(asking, every[0]), *situations)


def setting_names(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.settings))


def varying_names(runs: Sequence[Run]) -> list[str]:
    return [
        name for name in setting_names(runs) if any(run.value(name) != runs[0].value(name) for run in runs)
    ]


def spell(value: Any) -> str:
    """A setting as it is typed after its flag."""
    if isinstance(value, list):
        return ",".join(map(spell, value))
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def describe(run: Run, names: Sequence[str]) -> str:
    return ", ".join(f"{name}={spell(run.value(name)) or 'default'}" for name in names)


def _check(run: Run, warmup_steps: int) -> None:
    for name in ("data", "model"):
        if not run.value(name):
            raise SettingsError(
                f"No {name} is given. Add `{name}:` to the recipe, or --{name} to the command."
            )
    ProcessSettings(processes=run.value("processes"))
    _ = run.options
    if run.settings.get("steps", math.inf) <= warmup_steps:
        raise SettingsError(
            f"All {run.value('steps')} steps are among the {warmup_steps} of the warm-up, so none would be "
            "measured. Raise `steps`, or lower `warmup_steps`."
        )


def _is_at_least(size: int | list[int] | None, other: int | list[int] | None) -> bool:
    if isinstance(size, list) and isinstance(other, list):
        return len(size) == len(other) and all(map(_is_at_least, sorted(size), sorted(other)))
    return isinstance(size, int) and isinstance(other, int) and size >= other
