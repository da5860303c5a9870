"""A plan: every sample that a dataset gives under some settings."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import ArrayLike, NDArray

from reelfeed.catalog import Catalog
from reelfeed.families import Model, ModelSpec
from reelfeed.planning.clips import Clips
from reelfeed.planning.clock import Clock
from reelfeed.planning.dataset import BaseDataset
from reelfeed.planning.settings import PlanSettings
from reelfeed.scheduling import Workload
from reelfeed.tables import byte_rows

# What changes a visit's pixels without showing in the plan's columns.
_VISIT_OPTIONS = (
    "clips",
    "num_clips",
    "clip_overlap",
    "spacing",
    "keyframe_starts",
    "fps",
    "duration_seconds",
    "background",
)
_BYTES_PER_VALUE = 2
_CHARACTERS_PER_TOKEN = 4
_CAPTIONS_AT_ONCE = 65536


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Plan(BaseDataset):
    """Samples in the order of their files. `skipped` has the `path` and `reason` of each file in none."""

    catalog: Catalog
    model: Model | None
    spec: ModelSpec | None
    settings: PlanSettings
    """With the model's defaults filled in. A layout may give some of its files other sizes and lengths."""
    clock: Clock
    clips: Clips
    """A row for each sample; `clips.row` is its file's row in the catalog."""
    buckets: NDArray[np.int64]
    bucket_ids: NDArray[np.int32]
    repeats: NDArray[np.int32]
    held_out: NDArray[np.bool_]
    reasons: pa.ChunkedArray
    """For each row of the catalog: why it is in no sample, or null."""

    def __repr__(self) -> str:
        return f"Plan({len(self)} samples in {len(self.buckets)} buckets, {len(self.skipped)} files skipped)"

    @property
    def skipped(self) -> pa.Table:
        return pa.table({"path": self.catalog.table["path"], "reason": self.reasons}).drop_null()

    @property
    def group_ids(self) -> NDArray[np.int32]:
        """Each sample's dataset, where one layout file lists several."""
        return np.asarray(self.catalog.table["group"].to_numpy()[self.clips.row])

    @functools.cached_property
    def fingerprint(self) -> str:
        shared = [dataclasses.astuple(self.clock), *(getattr(self.settings, name) for name in _VISIT_OPTIONS)]
        digest = xxhash.xxh3_64(json.dumps(shared).encode())
        files = self.files(np.arange(len(self)), "content_hash", "mask_hash", "label")
        arrays = [byte_rows(files[0]), byte_rows(files[1]), files[2].fill_null(-1).to_numpy()]
        for array in (*arrays, *self.clips[1:], self.buckets, self.bucket_ids, self.repeats, self.held_out):
            digest.update(np.ascontiguousarray(array).data)
        for captions in self._used_captions():
            digest.update("\1".join(map("\0".join, captions.to_pylist())).encode())
        return digest.hexdigest()

    def workload(self, split: str = "train") -> Workload:
        one_clip, num_clips = super().workload(split), self.settings.num_clips or 1
        return dataclasses.replace(
            one_clip, tokens=one_clip.tokens * num_clips, cost=one_clip.cost * num_clips
        )

    def files(self, sample_ids: ArrayLike, *columns: str) -> pa.Table:
        """Columns of the catalog, with a row for each of these samples."""
        return self.catalog.table.select(columns).take(self.clips.row[self.checked_ids(sample_ids)])

    def describe(self, sample_ids: ArrayLike) -> list[dict[str, Any]]:
        described: list[dict[str, Any]] = self.descriptions(sample_ids).to_pylist()
        return described

    def descriptions(self, sample_ids: ArrayLike) -> pa.Table:
        """`describe` as a table. Times are null for images; for clips drawn per visit they bound the draw."""
        clips = self.clips.take(self.checked_ids(sample_ids))
        files = self.files(sample_ids, "path", "captions", "width", "height", "rate_num", "rate_den")
        ends = np.minimum(clips.end_ticks, clips.start_ticks + clips.valid_frames * clips.step_ticks)
        if self.settings.is_drawn_per_visit:
            ends = clips.end_ticks
        ticks_per_second, is_image = self.clock.ticks_per_second(files), clips.end_ticks == 0
        return pa.table(
            {
                "path": files["path"],
                "start_seconds": pa.array(clips.start_ticks / ticks_per_second, mask=is_image),
                "end_seconds": pa.array(ends / ticks_per_second, mask=is_image),
                **{name: files[name] for name in ("captions", "width", "height")},
            }
        )

    def expected_cache_bytes(self) -> int | None:
        """In 16 bits. Exact for latents; the tokens of a caption are estimated from its length."""
        if self.spec is None:
            return None
        num_values = 0
        for shape, count in zip(self.buckets.tolist(), np.bincount(self.bucket_ids).tolist(), strict=True):
            num_values += count * sum(
                int(np.prod(field)) for field in self.spec.latent_fields(*shape).values()
            )
        lengths = [pc.binary_length(pc.unique(pc.list_flatten(some))) for some in self._used_captions()]
        tokens = pa.chunked_array(lengths).to_numpy() // _CHARACTERS_PER_TOKEN + 2
        for name, text_shape in self.spec.text_shapes.items():
            rows = len(tokens)
            if name in self.spec.text_padding:
                rows = int(np.minimum(tokens, self.spec.text_padding[name].length or tokens).sum())
            num_values += rows * abs(int(np.prod(text_shape)))
        return num_values * _BYTES_PER_VALUE

    def _used_captions(self) -> Iterator[pa.ChunkedArray]:
        """Those of the files that give samples, some at a time: all at once would double the catalog."""
        rows = np.flatnonzero(pc.is_null(self.reasons).to_numpy())
        for start in range(0, len(rows), _CAPTIONS_AT_ONCE):
            some = rows[start : start + _CAPTIONS_AT_ONCE]
            yield self.catalog.table["captions"][some[0] : some[-1] + 1].take(some - some[0])
