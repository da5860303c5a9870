"""The loader's saved state: where it stands, and what it must be loaded beside."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from reelfeed.errors import ReelfeedError, require_known_version
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import SCHEDULE_VERSION, Runs, Schedule, ScheduleSettings

STATE_VERSION = 1
# A state brings these along, because their defaults follow the number of ranks.
ADOPTED = ("batches_per_step", "balance_ranks")


class Position(NamedTuple):
    """The next step to hand over. The end of an epoch is the start of the next."""

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    epoch_in_pass: int = 0


def identify(datasets: Sequence[BaseDataset], schedule: Schedule, **options: Any) -> dict[str, Any]:
    """All that the order depends on, in JSON's types and of bounded size."""
    mixture = schedule.mixture
    fingerprints = [dataset.fingerprint for dataset in datasets]
    identity = {
        "schedule_version": SCHEDULE_VERSION,
        "data": f"{sum(map(len, datasets))} samples, {_digest(fingerprints)}",
        "bucket_costs": _digest([mixture.tokens.tolist(), mixture.cost.tolist()]),
        **{
            name: value
            for name, value in dataclasses.asdict(schedule.settings).items()
            if name not in ADOPTED
        },
        **options,
    }
    if schedule.runs:  # A cache that was encoded again has the same samples in other places.
        orders = [storage.order for storage in schedule.runs.storages]
        identity["stored_order"] = [
            each if each is None else xxhash.xxh3_64_hexdigest(each.data) for each in orders
        ]
    for name, value in identity.items():
        if isinstance(value, tuple | list):
            text = ", ".join(map(str, value))
            identity[name] = text if len(text) <= 60 else _digest(value)
    return identity


def save(position: Position, schedule: Schedule, identity: Mapping[str, Any]) -> dict[str, Any]:
    adopted = {name: getattr(schedule.settings, name) for name in ADOPTED}
    if schedule.runs:
        adopted["shuffle_buffer_bytes"] = schedule.runs.buffer_bytes
    return {"version": STATE_VERSION, **position._asdict(), **adopted, **identity}


def restore(state: Mapping[str, Any], identity: Mapping[str, Any]) -> tuple[Position, dict[str, int]]:
    """The position, and the settings that the state brings. Refuses a state of other data or settings."""
    if not isinstance(state, Mapping):
        raise ReelfeedError(f"A loader's state is the dict from state_dict(), not a {type(state).__name__}.")
    require_known_version("The loader's state", _count(state, "version", 1), STATE_VERSION)
    if (version := _count(state, "schedule_version", 1)) != SCHEDULE_VERSION:
        raise ReelfeedError(
            f"The state follows version {version} of the schedule, and this release has version "
            f"{SCHEDULE_VERSION}. Resume with the release that saved it, or start an epoch with set_epoch."
        )
    # A state lacks the options that were added after it was saved, and those had their defaults.
    # Every option that is not listed here is off by default.
    defaults = dataclasses.asdict(ScheduleSettings().for_world(1)) | {"split": "train"}
    state = {name: defaults.get(name, None if identity[name] else identity[name]) for name in identity} | {
        **state
    }
    differing = [name for name in identity if state[name] != identity[name]]
    if "data" in differing and "bucket_costs" in differing:
        differing.remove("bucket_costs")
    if "stored_order" in differing and {"data", "shuffle"}.intersection(differing):
        differing.remove("stored_order")
    if differing:
        differences = "; ".join(
            f"{name} was {state[name]!r} and is now {identity[name]!r}" for name in differing
        )
        raise ReelfeedError(
            f"The state was saved with other data or settings: {differences}. Build the loader as it was "
            "(rf.Cache(folder, name=...) opens an earlier manifest), or start an epoch with set_epoch."
        )
    position = Position(*(_count(state, name, 0) for name in Position._fields))
    return position, {name: _count(state, name, 1) for name in ADOPTED}


def restore_runs(state: Mapping[str, Any], runs: Runs) -> Runs:
    """The order stays that of the first buffer's size, whatever the size of this one."""
    return Runs(_count(state, "shuffle_buffer_bytes", 1, 2**63), runs.storages)


def damaged(name: str, value: Any) -> ReelfeedError:
    return ReelfeedError(
        f"The loader's state is damaged: its {name} is {value!r}. Load what state_dict() returned, unchanged."
    )


def _count(state: Mapping[str, Any], name: str, minimum: int, end: int = 2**31) -> int:
    value = state.get(name)
    if type(value) is not int or not minimum <= value < end:
        raise damaged(name, value)
    return value


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
