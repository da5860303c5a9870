"""The loader's saved state: where it stands, and what it must be loaded beside."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from reelfeed.errors import ReelfeedError, require_known_version
from reelfeed.loading.mixing import Mix
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import SCHEDULE_VERSION, Mixture, Schedule, ScheduleSettings, Storage
from reelfeed.settings import names_of

STATE_VERSION = 2
# A state brings these along, because their defaults follow the number of ranks.
ADOPTED = ("batches_per_step", "balance_ranks")
_OF_MIX = ("weights", "repeats", "samples_per_epoch")
_CHANGEABLE = {"data", "bucket_costs", "batch_sizes", "stored_order", *_OF_MIX, *names_of(ScheduleSettings)}


class Position(NamedTuple):
    """The next step to hand over. The end of an epoch is the start of the next."""

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    epoch_in_pass: int = 0


def identify(datasets: Sequence[BaseDataset], schedule: Schedule, **options: Any) -> dict[str, Any]:
    """All that the order depends on, in JSON's types and of bounded size."""
    identity = {
        "schedule_version": SCHEDULE_VERSION,
        "data": name_data(datasets),
        "bucket_costs": digest_costs(schedule.mixture),
        **{
            name: value
            for name, value in dataclasses.asdict(schedule.settings).items()
            if name not in ADOPTED
        },
        **options,
    }
    if schedule.runs:  # A cache that was encoded again has the same samples in other places.
        identity["stored_order"] = list(map(digest_order, schedule.runs.storages))
    for name, value in identity.items():
        if isinstance(value, tuple | list):
            text = ", ".join(map(str, value))
            identity[name] = text if len(text) <= 60 else _digest(value)
    return identity


def name_data(datasets: Sequence[BaseDataset]) -> str:
    return f"{sum(map(len, datasets))} samples, {_digest([dataset.fingerprint for dataset in datasets])}"


def digest_costs(mixture: Mixture) -> str:
    sizes = [mixture.batch_sizes.tolist()] if mixture.batch_sizes.any() else []
    return _digest([mixture.tokens.tolist(), mixture.cost.tolist(), *sizes])


def digest_order(storage: Storage) -> str | None:
    return None if storage.order is None else xxhash.xxh3_64_hexdigest(storage.order.data)


def save(
    position: Position, schedule: Schedule, identity: Mapping[str, Any], history: str, epoch_lag: int
) -> dict[str, Any]:
    """Without changes it has version 1, which earlier releases load by passing over the later keys."""
    extras = {name: getattr(schedule.settings, name) for name in ADOPTED}
    if schedule.runs:
        extras["shuffle_buffer_bytes"] = schedule.runs.buffer_bytes
    if epoch_lag:
        extras["epoch_lag"] = epoch_lag
    version = 1 if schedule.start is None else STATE_VERSION
    return {"version": version, **position._asdict(), **extras, **identity, "history": history}


def read(state: Mapping[str, Any]) -> tuple[Position, dict[str, int], int]:
    """The position, the settings that the state brings, and how far the loop's count of epochs lags."""
    if not isinstance(state, Mapping):
        raise ReelfeedError(f"A loader's state is the dict from state_dict(), not a {type(state).__name__}.")
    require_known_version("The loader's state", _count(state, "version", 1), STATE_VERSION)
    if (version := _count(state, "schedule_version", 1)) != SCHEDULE_VERSION:
        raise ReelfeedError(
            f"The state follows version {version} of the schedule, and this release has version "
            f"{SCHEDULE_VERSION}. Resume with the release that saved it, or start an epoch with set_epoch."
        )
    position = Position(*(_count(state, name, 0) for name in Position._fields))
    epoch_lag = _count(state, "epoch_lag", 0) if "epoch_lag" in state else 0
    return position, {name: _count(state, name, 1) for name in ADOPTED}, epoch_lag


def has_changed(state: Mapping[str, Any], identity: Mapping[str, Any], allow_changes: bool) -> bool:
    """Whether the state is of other data or settings. Refuses those that are not allowed, or cannot be."""
    state = _with_defaults(state, identity)
    differing = [name for name in identity if state[name] != identity[name]]
    if "data" in differing and "bucket_costs" in differing:
        differing.remove("bucket_costs")
    if "stored_order" in differing and {"data", "shuffle"}.intersection(differing):
        differing.remove("stored_order")
    fixed = [name for name in differing if name not in _CHANGEABLE]
    if fixed or (differing and not allow_changes):
        differences = "; ".join(
            f"{name} was {state[name]!r} and is now {identity[name]!r}" for name in fixed or differing
        )
        remedy = (
            ", since not even `allow_changes` keeps the place across that"
            if fixed
            else " (rf.Cache(folder, name=...) opens an earlier manifest). Or pass `allow_changes=True` to "
            "load_state_dict, which goes on with the samples that have not been seen"
        )
        raise ReelfeedError(
            f"The state was saved with other data or settings: {differences}. "
            f"Build the loader as it was{remedy}."
        )
    return bool(differing)


def read_buffer_bytes(state: Mapping[str, Any]) -> int:
    """The order stays that of the first buffer's size, whatever the size of this one."""
    return _count(state, "shuffle_buffer_bytes", 1, 2**63)


def read_options(state: Mapping[str, Any], mix: Mix) -> dict[str, Any]:
    """Those of the schedule and the mix, from a state without a history. Its long lists are mere digests."""
    options = dataclasses.asdict(ScheduleSettings()) | dict.fromkeys(_OF_MIX)
    options |= {name: state[name] for name in options if name in state}
    for name in ("base_resolution", "weights", "repeats"):
        if (text := options[name]) == _digest(own := getattr(mix, name, None)):
            options[name] = own
        elif text is not None:
            try:
                options[name] = tuple(json.loads(f"[{text}]"))
            except ValueError:
                raise ReelfeedError(
                    f"The state's place cannot be kept, since an earlier release saved too little of its "
                    f"`{name}`. Load it with those that it had, save it again, and then change them."
                ) from None
    return options


def _with_defaults(state: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    # A state lacks the options that were added after it was saved, and those had their defaults.
    # Every option that is not listed here is off by default.
    defaults = dataclasses.asdict(ScheduleSettings().for_world(1)) | {"split": "train"}
    return {name: defaults.get(name, None if identity[name] else identity[name]) for name in identity} | {
        **state
    }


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
