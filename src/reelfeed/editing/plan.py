"""The plan of samples that hold several media."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import ArrayLike, NDArray

from reelfeed.planning.clock import Ints
from reelfeed.planning.dataset import BaseDataset
from reelfeed.planning.plan import Plan
from reelfeed.planning.views import Ids, items_of
from reelfeed.scheduling import Workload, count_seeds
from reelfeed.scheduling.blocks import join_ranges

_DIGEST_MASK = (1 << 52) - 1  # A schedule holds a bucket's shape as floats.


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class EditingPlan(Plan):
    """The columns that it shares with any plan describe each sample's primary target."""

    media: Plan
    """Every media item of every sample, in order. `is_target` and `is_video` have a row for each too."""
    media_offsets: Ints
    """(N + 1,): where each sample's media begin."""
    is_target: NDArray[np.bool_]
    is_video: NDArray[np.bool_]
    messages: pa.Table
    """The catalog's `messages`."""
    tasks: tuple[str, ...]
    task_ids: NDArray[np.int32]

    @property
    def is_editing(self) -> bool:
        return True

    @property
    def is_stacked(self) -> bool:
        """Whether a batch holds samples whose media have equal sizes. Otherwise they are packed."""
        return bool(self.spec and self.spec.fps is None and self.model and self.model.takes_sources)

    @functools.cached_property
    def fingerprint(self) -> str:
        if self.parent is not None:
            return self.view_fingerprint()
        digest = xxhash.xxh3_64(f"{super().fingerprint}{self.media.fingerprint}{self.tasks}".encode())
        for array in (self.media_offsets, self.is_target, self.task_ids):
            digest.update(array.tobytes())
        for batch in self.messages.select(["text", "is_target"]).to_batches(65536):
            digest.update(str(batch.to_pydict()).encode())
        return digest.hexdigest()

    def take(self, sample_ids: Ids, cause: str, **values: Any) -> Self:
        items, offsets = items_of(self.media_offsets, sample_ids)
        return super().take(
            sample_ids,
            cause,
            media=self.media.take(items.astype(np.int32), cause),
            media_offsets=offsets,
            is_target=self.is_target[items],
            is_video=self.is_video[items],
            messages=self.messages,
            tasks=self.tasks,
            task_ids=self.task_ids[sample_ids],
        )

    def workload(self, split: str = "train") -> Workload:
        """Without dropout or a planner stream, which are the loader's and the encoder's options."""
        tokens = self.media.workload().tokens[self.media.bucket_ids]
        starts, layouts = self.media_offsets[:-1], None
        if self.is_stacked:
            sizes = self.media.buckets[self.media.bucket_ids]
            layouts = digest_layouts(sizes, ~self.is_target, starts)[:, None]
        return workload_by_tokens(self, split, np.add.reduceat(tokens, starts)[:, None], layouts=layouts)

    def count_source_text_tokens(self) -> Ints:
        """(N,): about how many tokens its sources add to each of a sample's texts."""
        per_source = self.model.text_tokens_per_source if self.model and self.is_stacked else 0
        return np.asarray(np.add.reduceat(~self.is_target * per_source, self.media_offsets[:-1]), np.int64)

    def expected_cache_bytes(self) -> int | None:
        """Texts that see the sources are stored for each caption of each sample, and for the empty one."""
        plain, tokens = super().expected_cache_bytes(), self.count_source_text_tokens()
        if plain is None or self.spec is None or not tokens.any():
            return plain
        num_texts = pc.list_value_length(self.column("captions")).fill_null(0).to_numpy() + 1
        width = sum(abs(math.prod(self.spec.text_shapes[name])) for name in self.spec.text_padding)
        return plain + 2 * width * int(tokens @ num_texts)

    def descriptions(self, sample_ids: ArrayLike) -> pa.Table:
        """Also each sample's `task`, and the paths of its `sources`."""
        ids = np.asarray(sample_ids, np.int64)
        counts = self.media_offsets[ids + 1] - self.media_offsets[ids]
        media = join_ranges(self.media_offsets[ids].astype(np.int32), counts.astype(np.int32))
        is_source = ~self.is_target[media]
        offsets = np.append(0, np.cumsum(is_source))[np.append(0, np.cumsum(counts))].astype(np.int32)
        paths = self.media.files(media[is_source], "path")[0].combine_chunks()
        described = super().descriptions(ids)
        described = described.append_column(
            "task", pa.array(self.tasks, pa.string()).take(self.task_ids[ids])
        )
        return described.append_column("sources", pa.ListArray.from_arrays(offsets, paths))

    def media_items(self) -> tuple[Plan, Ints]:
        return self.media, self.media_offsets

    def count_stored_clips(self) -> tuple[Ints, Ints]:
        """A clip of a file counts once, however many samples share it."""
        media = self.media
        clips = pa.table(
            {"row": media.clips.row, "start": media.clips.start_ticks, "bucket": media.bucket_ids}
        )
        distinct = clips.group_by(clips.column_names).aggregate([])["bucket"].to_numpy()
        return media.buckets, np.bincount(distinct)


def must_pack(dataset: BaseDataset) -> bool:
    """Whether a plan's samples are packed whatever `pack` says."""
    return isinstance(dataset, EditingPlan) and not dataset.is_stacked


def digest_layouts(sizes: NDArray[np.integer], is_source: NDArray[np.bool_], starts: Ints) -> Ints:
    """(N,): one number for the places and sizes (M, 3) of each sample's sources. Without any it is 0."""
    places = np.arange(len(sizes)) - starts.repeat(np.diff(starts, append=len(sizes)))
    digests = count_seeds(count_seeds(sizes[:, 1].astype(np.int64), sizes[:, 2].astype(np.int64)), places)
    return np.asarray(np.add.reduceat(digests * is_source, starts) & _DIGEST_MASK, np.int64)


def workload_by_tokens(
    data: BaseDataset,
    split: str,
    tokens: Ints,
    draw_cases: Callable[[Ints], Ints] | None = None,
    layouts: Ints | None = None,
) -> Workload:
    """Buckets by the primary target's shape and by all of a sample's tokens.

    `tokens` is (N, cases), with the largest case first. `draw_cases` gives the case of each visit's seed.
    `layouts`, of the same shape, keep apart the samples that cannot be stacked.
    """
    base = int(tokens.max()) + 1
    codes = data.bucket_ids[:, None].astype(np.int64) * base + tokens
    if layouts is None:
        codes, places = np.unique(codes, return_inverse=True)
        shapes = data.buckets[codes // base]
    else:
        digests, layout_ids = np.unique(layouts, return_inverse=True)
        codes, places = np.unique(codes * len(digests) + layout_ids.reshape(codes.shape), return_inverse=True)
        codes, layout_ids = np.divmod(codes, len(digests))
        shapes = np.column_stack([data.buckets[codes // base], digests[layout_ids]])
    bucket_ids = places.reshape(tokens.shape).astype(np.int32)
    return dataclasses.replace(
        BaseDataset.workload(data, split),
        bucket_ids=bucket_ids[:, 0],
        tokens=codes % base,
        cost=data.spec.flops(codes % base) if data.spec else (codes % base).astype(np.float64),
        shapes=shapes,
        visit_buckets=(lambda ids, seeds: bucket_ids[ids, draw_cases(seeds)]) if draw_cases else None,
    )
