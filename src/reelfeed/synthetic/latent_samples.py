"""Random latents and texts of any shapes, read like a cache and made up as they are read."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from reelfeed import families
from reelfeed.cache import Field, Slot
from reelfeed.errors import SettingsError
from reelfeed.families import ModelSpec
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import count_seeds, derive_seeds

_SIDE_BITS = 20
TEXT_TOKENS = range(40, 121)


def latents(
    shapes: ArrayLike, model: str | os.PathLike[str] = "tiny:wan2.1-t2v", *, seed: int = 0
) -> "SyntheticLatents":
    """A dataset of random float32 latents and texts, which a `Loader` reads as it does a cache.

    Args:
        shapes: (N, 3): the frames, height and width of each sample, in pixels.
        model: The model whose shapes of latents and texts to use. No weights are read.
        seed: The seed of every sample.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise SettingsError(f"`seed` must be a whole number from 0 up, not {seed!r}.")
    return SyntheticLatents(_as_rows(shapes), families.load(model).spec, int(seed))


class SyntheticLatents(BaseDataset):
    """Entry i holds the latents of sample i, entry N + i its text, and entry 2N the empty text."""

    spec: ModelSpec
    is_remote = False
    valid_frames: NDArray[np.int32] | None = None

    def __init__(
        self, shapes: NDArray[np.int64], spec: ModelSpec, seed: int, text_tokens: range = TEXT_TOKENS
    ) -> None:
        self._text_tokens = text_tokens
        self.spec, self._seed, count = spec, seed, len(shapes)
        # Sorting one number for each sample is many times as fast as sorting rows.
        sizes = (1 << _SIDE_BITS,) * 3
        keys = np.ravel_multi_index(tuple(shapes.T), sizes)
        distinct = np.unique(keys)
        self.buckets = np.column_stack(np.unravel_index(distinct, sizes))
        for size in self.buckets.tolist():
            spec.check_size(*size)
        self.bucket_ids = distinct.searchsorted(keys).astype(np.int32)
        self.repeats = np.ones(count, np.int32)
        self.held_out = np.zeros(count, bool)
        entries = np.arange(2 * count, dtype=np.int32)
        self.slots = {"latents": Slot(entries[:count]), "texts": Slot(entries[count:])}
        self.empty_text: int | None = 2 * count

    def __repr__(self) -> str:
        return f"SyntheticLatents({len(self)} samples for {self.spec.family})"

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64(json.dumps([self._seed, self.spec.to_dict(), self.buckets.tolist()]).encode())
        digest.update(self.bucket_ids.data)
        return digest.hexdigest()

    def describe(self, sample_ids: ArrayLike) -> list[dict[str, Any]]:
        return [
            {"path": f"synthetic/{sample_id}", "start_seconds": None, "end_seconds": None, "captions": []}
            for sample_id in np.asarray(sample_ids).tolist()
        ]

    def fields(self, entry: int) -> tuple[Field, ...]:
        if entry < len(self):
            size = self.buckets[self.bucket_ids[entry]].tolist()
            return _as_fields(self.spec.latent_fields(*size)) + self._audio_fields(size[0])
        num_tokens = self._text_tokens[int(count_seeds(self._seed, entry)) % len(self._text_tokens)]
        num_tokens = 1 if entry == self.empty_text else num_tokens
        shapes = dict(self.spec.text_shapes)
        for name, padding in self.spec.text_padding.items():
            shapes[name] = (min(num_tokens, padding.length or num_tokens), *shapes[name][1:])
        return _as_fields(shapes)

    def _audio_fields(self, frames: int) -> tuple[Field, ...]:
        if not (audio := self.spec.audio):
            return ()
        shape = int(audio.count_latents(frames, self.spec.fps)), audio.latent_channels
        return *_as_fields({"audio_latents": shape, "fps": ()}), Field.at(0, "has_audio", "bool", ())

    def read_into(self, entry: int, field: Field, buffer: Any, fetched: object = None) -> None:
        if self.spec.audio and field.name in ("fps", "has_audio"):
            value = self.spec.fps if field.name == "fps" else self.buckets[self.bucket_ids[entry], 0] > 1
            np.frombuffer(buffer, field.dtype)[0] = value
            return
        seed = int(count_seeds(derive_seeds(self._seed, field.name), entry))
        np.random.default_rng(seed).standard_normal(dtype=np.float32, out=np.frombuffer(buffer, np.float32))


def _as_fields(shapes: Mapping[str, tuple[int, ...]]) -> tuple[Field, ...]:
    return tuple(Field.at(0, name, "float32", shape) for name, shape in shapes.items())


def _as_rows(shapes: ArrayLike) -> NDArray[np.int64]:
    remedy = "Give at least one row of frames, height and width, such as [[33, 480, 832]]."
    try:
        given = np.asarray(shapes)
    except ValueError as error:
        raise SettingsError(f"The rows of shapes differ in length. {remedy}") from error
    if given.ndim != 2 or given.shape[1] != 3 or not len(given) or given.dtype.kind not in "iuf":
        raise SettingsError(f"shapes must be (N, 3) numbers, not {given.shape} of {given.dtype}. {remedy}")
    is_valid = (given >= 1) & (given < 1 << _SIDE_BITS)
    if given.dtype.kind == "f":
        is_valid &= given == np.floor(given)
    if not is_valid.all():
        raise SettingsError(
            f"shapes has the row {given[~is_valid.all(axis=1)][0].tolist()}. "
            f"Sizes are whole numbers from 1 to {(1 << _SIDE_BITS) - 1:,}."
        )
    return given.astype(np.int64, copy=False)
