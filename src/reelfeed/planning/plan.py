"""A plan: every sample that a dataset gives under some settings."""

import dataclasses
import functools
import json
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, SupportsIndex, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import ArrayLike, NDArray

from reelfeed.catalog.filtering import COLUMN, file_facts, user_columns
from reelfeed.datasets.filters import SCORES
from reelfeed.datasets.records import add_reasons
from reelfeed.families import Model, ModelSpec
from reelfeed.planning.arrays import Computed, Taken
from reelfeed.planning.clips import Clips
from reelfeed.planning.clock import Ints
from reelfeed.planning.keys import keys_of
from reelfeed.planning.measured import MeasuredFiles
from reelfeed.planning.table import ClipTable
from reelfeed.planning.views import OF_BUCKET, Ids, Selectable, duration_of
from reelfeed.scheduling import Storage, Workload
from reelfeed.tables import byte_rows, in_pieces, join_texts, release_pages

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
_STRETCHES_MEASURED, _STRETCH_SAMPLES = 32, 128
_CAPTIONS = pa.list_(pa.large_string())
_CAPTIONS_AT_ONCE = 65536  # The fingerprint depends on it.
SKIPPED_CLIPS = pa.schema(
    {"path": pa.string(), "start_seconds": pa.float64(), "end_seconds": pa.float64(), "reason": pa.string()}
)
_SAVED = "reelfeed.api.saved"  # It lies above this package, as it also knows plans for editing.
_SCORING = "reelfeed.encoding.scoring"  # So does this, as it decodes.


class SizedField(Protocol):
    """What planning needs of a field that `reelfeed.encoding.fields` declares."""

    def count_values(self, plan: "Plan") -> int: ...


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Plan(ClipTable, Selectable):
    """Every sample that a dataset gives: which frames of which file, at what size. `plan` makes one.

    Samples are numbered from 0 in the order of their files, and `len(plan)` counts them. Pass a plan to
    `encode` to fill a cache, or to a `Loader` to get batches of pixels. A plan holds no pixels itself.
    """

    model: Model | None
    """The model that it was made for, or None if it is for loading pixels."""
    spec: ModelSpec | None
    """That model's geometry."""
    repeats: NDArray[np.int32]
    """(N,): how often an epoch visits each sample."""
    held_out: NDArray[np.bool_]
    """(N,): whether `holdout` keeps each sample out of training."""
    reasons: pa.ChunkedArray
    """For each row of the catalog: why it is in no sample, or null."""
    skipped_clips: pa.Table = dataclasses.field(default_factory=SKIPPED_CLIPS.empty_table)
    """The `path`, `start_seconds`, `end_seconds` and `reason` of each clip that was cut and then left out."""
    fields: Sequence[SizedField] = dataclasses.field(default_factory=tuple)
    """What a cache will hold for each sample."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Those that `plan` was given."""
    location: str | None = dataclasses.field(default=None, init=False)
    """Where it was opened from, if it is a saved plan."""
    _remake: tuple[Callable[..., "Plan"], tuple[Any, ...]] | None = dataclasses.field(
        default=None, init=False
    )
    """The call that gives it again in another process, if it is a saved plan with further columns."""

    def __repr__(self) -> str:
        return f"Plan({len(self)} samples in {len(self.buckets)} buckets, {self.num_skipped} files skipped)"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A process that is sent a saved plan maps the same files."""
        if self.parent is not None:
            return self.parent.take, (self.parent_ids, "a filter")
        if self.location:
            return Plan.open, (self.location,)
        return self._remake or super().__reduce_ex__(protocol)

    def save(self, location: str | os.PathLike[str]) -> None:
        """Stores the plan with its catalog, so that no later job has to scan or plan. Call it on one rank.

        Args:
            location: A new or empty folder, or its URL. The plan appears there whole or not at all.
        """
        pkgutil.resolve_name(f"{_SAVED}:save_plan")(self, os.fspath(location))

    @staticmethod
    def open(location: str | os.PathLike[str]) -> "Plan":
        """Opens a plan that `save` stored. It is memory-mapped, and each piece is checked when first used.

        Args:
            location: Its folder or URL. A remote plan is copied once for each machine.

        Returns:
            A plan with the same samples and fingerprint. It needs the model's files only to be encoded.
        """
        opened: Plan = pkgutil.resolve_name(f"{_SAVED}:open_plan")(os.fspath(location))
        return opened

    def score(
        self,
        name: str,
        function: Callable[[Any], Any],
        *,
        identity: str | None = None,
        distributed: bool = False,
    ) -> Self:
        """Gives each sample a score of your own, as a column that `filter`, batches and caches then have.

        Args:
            name: The column's name.
            function: Takes uint8 pixels (B, T, 3, H, W) on the CPU, cut and cropped as they will train, and
                returns B numbers. It runs in this process, without gradients.
            identity: A name for the function, such as "aesthetic@1", under which its results are remembered.
                Change it whenever the function changes. Without one, every call scores every sample.
            distributed: All ranks of a torchrun job make this call, and share the work.

        Returns:
            A plan with the same samples and fingerprint, and one more column.
        """
        scored: Self = pkgutil.resolve_name(f"{_SCORING}:score_plan")(
            self, name, function, identity, distributed
        )
        return scored

    @property
    def skipped(self) -> pa.Table:
        """An Arrow table with the `path` and `reason` of each file that is in no sample."""
        return self.catalog.skipped_for(self.reasons)

    @functools.cached_property
    def num_skipped(self) -> int:
        return len(self.reasons) - int(self.reasons.null_count)

    @property
    def group_ids(self) -> NDArray[np.int32]:
        """Each sample's dataset, where one configuration file lists several."""
        if len(self.catalog.groups) == 1:
            return np.zeros(len(self), np.int32)
        return np.asarray(self.column("group").to_numpy())

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that changes whenever the samples, their order or their captions do."""
        if self.parent is not None:
            return self.view_fingerprint()
        shared = [dataclasses.astuple(self.clock), *(getattr(self.settings, name) for name in _VISIT_OPTIONS)]
        shared += filter(None, [self.settings.audio_rate])
        digest = xxhash.xxh3_64(json.dumps(shared).encode())
        for name in ("content_hash", "mask_hash", "label"):
            for files in self.catalog.chunks.walk(self.clips.row, name):
                array = files[0].fill_null(-1).to_numpy() if name == "label" else byte_rows(files[0])
                digest.update(np.ascontiguousarray(array).data)
        for array in (*self.clips[1:], self.buckets, self.bucket_ids, self.repeats, self.held_out):
            for piece in in_pieces(array):
                digest.update(np.ascontiguousarray(piece).data)
        for ids in in_pieces(np.arange(len(self))) if self.is_cropped else ():
            digest.update(self.boxes(ids).astype("<i8").tobytes())
        for captions in self.used_captions():
            texts = pc.binary_join(
                captions.combine_chunks().cast(_CAPTIONS), pa.scalar("\0", pa.large_string())
            )
            digest.update(join_texts(texts, "\1"))
        return digest.hexdigest()

    @property
    def sample_keys(self) -> NDArray[np.int64]:
        """(N,): a number that a clip has in every plan and cache. Indexing it costs only those samples."""
        return cast(NDArray[np.int64], Computed(len(self), self._keys))

    def _keys(self, sample_ids: Ints) -> Ints:
        return keys_of(self.descriptions(sample_ids) if self.is_editing else self.whereabouts(sample_ids))

    @functools.cached_property
    def column_types(self) -> dict[str, pa.DataType]:
        names = user_columns(self.clip_columns.names)
        return {name: self.files([], COLUMN + name)[0].type for name in names}

    def read_columns(self, sample_ids: Ints) -> pa.Table:
        return self.files(sample_ids, *(COLUMN + name for name in self.column_types))

    @functools.cached_property
    def columns_digest(self) -> str:
        """Of the columns' values. The fingerprint leaves them out, so that an edit costs no run its place."""
        digest = xxhash.xxh3_64(str(self.column_types).encode())
        for name in self.column_types:
            for values in self.clip_columns.walk(COLUMN + name):
                _digest_values(digest, values.combine_chunks())
        return digest.hexdigest()

    def scanned_with(self) -> tuple[str | None, Sequence[str]]:
        return self.catalog.settings.where, self.catalog.settings.exclude

    def filter_names(self) -> list[str]:
        return [*OF_BUCKET, *dict.fromkeys([*self.catalog.filter_names(), *self.column_types])]

    def facts(self, sample_ids: Ints, names: Sequence[str]) -> dict[str, pa.Array]:
        known = {*self.clip_columns.names, *self.column_types}
        unknown = [name for name in names if name in SCORES and name not in known]
        others = [name for name in names if name not in unknown]
        found = file_facts(self.clip_columns, self.catalog.label_names, sample_ids, others)
        if unknown:
            clips = self.clips.take(sample_ids)
            measured = MeasuredFiles(self.catalog, self.settings, np.unique(clips.row))
            measured.warn_of_failures()
            found |= {name: values for name, values in measured.scores(clips).items() if name in unknown}
        if "duration" in names and "duration" not in self.column_types:
            found["duration"] = duration_of(self.whereabouts(sample_ids))
        return found

    def take(self, sample_ids: Ids, cause: str, **values: Any) -> Self:
        def reasons() -> pa.ChunkedArray:
            is_unused = np.ones(len(self.catalog), bool)
            for rows in in_pieces(view.media_items()[0].clips.row):
                is_unused[rows] = False
            return add_reasons(self.reasons, pa.array(is_unused), f"Left out by {cause}.")

        view = type(self).deferring(
            {"model": lambda: self.model, "fields": lambda: self.fields, "reasons": reasons}
            | {"skipped_clips": lambda: self.skipped_clips},
            **{name: getattr(self, name) for name in ("catalog", "settings", "spec", "options", "location")},
            clips=Clips(*(cast(Ints, Taken(column, sample_ids)) for column in self.clips)),
            own_columns=self.own_columns and self.own_columns.take(sample_ids),
            **self.shared_by_views(sample_ids),
            **values,
        )
        return view

    def workload(self, split: str = "train") -> Workload:
        one_clip, num_clips = super().workload(split), self.settings.num_clips or 1
        return dataclasses.replace(
            one_clip, tokens=one_clip.tokens * num_clips, cost=one_clip.cost * num_clips
        )

    def describe_storage(self) -> Storage:
        """Samples lie in the order of their numbers. Their size is estimated from a few stretches."""
        starts = np.linspace(0, max(0, len(self) - _STRETCH_SAMPLES), _STRETCHES_MEASURED).astype(np.int64)
        ids = np.unique(starts[:, None] + np.arange(min(len(self), _STRETCH_SAMPLES)))
        one_per_file = ids[np.unique(self.clips.row[ids], return_index=True)[1]]
        return Storage((pc.sum(self.files(one_per_file, "size_bytes")[0]).as_py() or 0) / len(ids))

    def media_items(self) -> tuple[ClipTable, Ints | None]:
        """The clips of all samples, and where each sample's begin (N + 1,); None if each has exactly one."""
        return self, None

    def count_stored_clips(self) -> tuple[Ints, Ints]:
        """The shapes (K, 3) of the clips that a cache will hold, and how many it will hold of each."""
        return self.buckets, np.bincount(self.bucket_ids)

    def describe(self, sample_ids: ArrayLike) -> list[dict[str, Any]]:
        """Says where samples come from.

        Args:
            sample_ids: Numbers of samples, such as a batch's `sample_id` without the fillers' -1.

        Returns:
            For each sample, a dict with its file's `path`, `width` and `height`, its `captions`, and the
            `start_seconds` and `end_seconds` of its clip, which are None for an image.
        """
        described: list[dict[str, Any]] = self.descriptions(sample_ids).to_pylist()
        return described

    def descriptions(self, sample_ids: ArrayLike) -> pa.Table:
        """`describe` as a table. Times are null for images; for clips drawn per visit they bound the draw."""
        return self.whereabouts(self.checked_ids(sample_ids), "captions", "width", "height")

    def whereabouts(self, sample_ids: Ints, *further: str) -> pa.Table:
        """Each sample's path and times, and further columns of the catalog."""
        clips = self.clips.take(sample_ids)
        files = self.files(sample_ids, "path", "rate_num", "rate_den", *further)
        ends = np.minimum(clips.end_ticks, clips.start_ticks + clips.valid_frames * clips.step_ticks)
        if self.settings.is_drawn_per_visit:
            ends = clips.end_ticks
        ticks_per_second, is_image = self.clock.ticks_per_second(files), clips.end_ticks == 0
        return pa.table(
            {
                "path": files["path"],
                "start_seconds": pa.array(clips.start_ticks / ticks_per_second, mask=is_image),
                "end_seconds": pa.array(ends / ticks_per_second, mask=is_image),
                **{name: files[name] for name in further},
            }
        )

    def expected_cache_bytes(self) -> int | None:
        """About how large a cache of this plan is, at 16 bits a value. None for a plan with no model."""
        if self.spec is None:
            return None
        return _BYTES_PER_VALUE * sum(field.count_values(self) for field in self.fields)

    def used_captions(self) -> Iterator[pa.ChunkedArray]:
        """Those of the files that give samples, some at a time: all at once would double the catalog."""
        is_by_clip = self.clip_columns.is_own("captions")
        source = self.clip_columns if is_by_clip else self.catalog.chunks
        rows = np.arange(len(self)) if is_by_clip else np.flatnonzero(pc.is_null(self.reasons).to_numpy())
        for start in range(0, len(rows), _CAPTIONS_AT_ONCE):
            yield source.take(rows[start : start + _CAPTIONS_AT_ONCE], "captions")[0]
            release_pages()


def held_out(content_hashes: NDArray[np.uint8], share: float) -> NDArray[np.bool_]:
    """By content alone: a file's clips and copies stay on one side, whatever is added or renamed."""
    return np.ascontiguousarray(content_hashes[:, :4]).view("<u4")[:, 0] < share * 2**32


def _digest_values(digest: xxhash.xxh3_64, values: pa.Array) -> None:
    """Arrow's own bytes may differ for equal values."""
    digest.update(values.is_valid().to_numpy(zero_copy_only=False).tobytes())
    values = values.drop_null()
    if pa.types.is_struct(values.type):
        for field in values.flatten():
            _digest_values(digest, field)
    elif pa.types.is_nested(values.type):
        _digest_values(digest, pc.list_value_length(values))
        _digest_values(digest, values.flatten())
    elif pa.types.is_primitive(values.type):
        digest.update(values.to_numpy(zero_copy_only=False).tobytes())
    else:
        digest.update(join_texts(values.cast(pa.large_string()), "\0"))
