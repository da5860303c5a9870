"""What the trainer must know of a dataset's sound before it reads a batch."""

import contextlib

import numpy as np
from numpy.typing import NDArray

from reelfeed.cache import Cache
from reelfeed.catalog.filtering import audio_flags
from reelfeed.encoding import worker
from reelfeed.encoding.audio import frame_rates
from reelfeed.errors import MediaError
from reelfeed.planning import BaseDataset, Plan
from reelfeed.tables import in_pieces
from reelfeed.workers import SupervisedPool

__all__ = ["frame_rates", "trains_sound"]

_MOST_TRIED = 200  # Under `trust_table`, only opening a file shows whether it has sound.


def trains_sound(dataset: BaseDataset) -> bool:
    """Whether any sample that is not held out has sound, in the data of a model with sound."""
    if isinstance(dataset, Cache):
        possible = np.flatnonzero(np.asarray(dataset.arrays["is_audible"]) & ~np.asarray(dataset.held_out))
        return any(_is_stored_with_sound(dataset, sample) for sample in _spread(possible))
    if not isinstance(dataset, Plan):
        return True  # Synthetic latents have it.
    unprobed = [np.empty(0, np.int64)]
    for some in in_pieces(np.flatnonzero(~np.asarray(dataset.held_out))):
        if len(possible := some[dataset.sounds(some).is_audible]):
            names = {"kind", "has_audio"}.intersection(dataset.catalog.chunks.names)
            if audio_flags(dataset.files(possible, *names)).null_count < len(possible):
                return True
            unprobed.append(np.unique(dataset.clips.row[possible]))
    rows = _spread(np.unique(np.concatenate(unprobed)))
    return bool(rows) and _any_has_sound(dataset, rows)


def _spread(numbers: NDArray[np.int64]) -> list[int]:
    places = np.linspace(0, len(numbers) - 1, min(len(numbers), _MOST_TRIED))
    return list(map(int, numbers[places.round().astype(np.int64)]))


def _is_stored_with_sound(cache: Cache, sample: int) -> bool:
    slot, flag = cache.slots["audio"], bytearray(1)
    entry = int(slot.entries[slot.start(np.array([sample]))][0])
    cache.read_into(entry, next(each for each in cache.fields(entry) if each.name == "has_audio"), flag)
    return bool(flag[0])


def _any_has_sound(plan: Plan, rows: list[int]) -> bool:
    with SupervisedPool(1, plan.catalog.settings.time_limit_seconds) as pool:
        for location in plan.catalog.chunks.take(rows, "location")[0].to_pylist():
            with contextlib.suppress(MediaError):  # Whoever reads its clips reports it.
                if pool.call(worker.has_sound, location):
                    return True
    return False
