"""Decoding clips ahead of an encoder, in supervised processes."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed.catalog.probing import read_any_copy
from reelfeed.encoding.files import CLAIM_COLUMN
from reelfeed.encoding.stage import Places, SampleField
from reelfeed.encoding.worker import read_clips
from reelfeed.errors import MediaError
from reelfeed.media.scanned import slow_seconds
from reelfeed.planning import ClipTable
from reelfeed.scheduling.blocks import join_ranges
from reelfeed.workers import SupervisedPool, map_ahead, usable_cores

if TYPE_CHECKING:
    from torch import Tensor

_GROUP_PIXELS = 170_000_000  # half a gigabyte of frames
_AHEAD_PIXELS = 350_000_000
_MOST_GROUPS_AHEAD = 256
_MOST_DEFAULT_WORKERS = 8
_RUNS_PER_RANK = 16


class Decoded(NamedTuple):
    clip_id: int
    pixels: "Tensor | None"
    """uint8 (T, 3, H, W), or None if the file failed."""
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class DecodeGroups:
    """Clips, grouped so that each group is read from one file in one pass."""

    clip_ids: Places
    bounds: NDArray[np.intp]
    pixels: NDArray[np.int64]
    """Of each group."""

    @classmethod
    def of(cls, table: ClipTable, clip_ids: Places) -> "DecodeGroups":
        ids = clip_ids[np.lexsort((table.clips.start_ticks[clip_ids], table.clips.row[clip_ids]))]
        pixels = table.buckets.prod(1)[table.bucket_ids[ids]]
        opens_file = np.diff(table.clips.row[ids], prepend=-1) != 0
        before = np.cumsum(pixels) - pixels
        before_in_file = before - np.maximum.accumulate(before * opens_file)
        starts = np.flatnonzero(opens_file | (np.diff(before_in_file // _GROUP_PIXELS, prepend=0) != 0))
        return cls(ids, np.append(starts, len(ids)), np.add.reduceat(pixels, starts))

    def share(self, positions: NDArray[np.int64], rank: int, world_size: int) -> "DecodeGroups":
        """One rank's groups, in the order of the clips' `positions`: long runs, and its share of pixels."""
        order = np.argsort(np.minimum.reduceat(positions, self.bounds[:-1]), kind="stable")
        pixels = self.pixels[order]
        run_pixels = -(-pixels.sum() // (_RUNS_PER_RANK * world_size))
        _, starts, runs = np.unique((np.cumsum(pixels) - pixels) // run_pixels, True, True)
        # Rounded, so that runs of about equal cost stay in order and each rank gets some of every bucket.
        costliest_first = np.argsort(
            -np.rint(np.add.reduceat(pixels, starts) / run_pixels * 8), kind="stable"
        )
        # Assigned forth and back, so that no rank always gets the costliest of a round.
        turns = np.arange(len(starts)) % (2 * world_size)
        own = order[np.isin(runs, costliest_first[np.minimum(turns, 2 * world_size - 1 - turns) == rank])]
        sizes = np.diff(self.bounds)[own]
        members = join_ranges(self.bounds[own].astype(np.int32), sizes.astype(np.int32))
        return DecodeGroups(self.clip_ids[members], np.append(0, np.cumsum(sizes)), self.pixels[own])


class PixelField(SampleField):
    """A field that is made from each clip's frames. Its `read` takes them from `decoded`."""

    def share(self, missing: Places) -> Places:
        ranks = self.session.ranks
        groups = DecodeGroups.of(self.table, missing)
        self.groups = groups.share(self.positions(groups.clip_ids), ranks.rank, ranks.world_size)
        return self.groups.clip_ids

    def decoded(self, pin_memory: bool = False) -> contextlib.closing[Generator[Decoded, None, None]]:
        num_workers = self.session.settings.decode_workers or default_workers()
        return contextlib.closing(decode_ahead(self.table, self.groups, num_workers, pin_memory))


def default_workers() -> int:
    return min(usable_cores(), _MOST_DEFAULT_WORKERS)


def decode_ahead(
    table: ClipTable, groups: DecodeGroups, num_workers: int, pin_memory: bool
) -> Generator[Decoded, None, None]:
    """The clips of these groups, in order."""
    num_ahead = max(num_workers + 1, min(_MOST_GROUPS_AHEAD, _AHEAD_PIXELS // int(groups.pixels.max())))
    members = (groups.clip_ids[start:end] for start, end in itertools.pairwise(groups.bounds))
    with SupervisedPool(num_workers, table.catalog.settings.time_limit_seconds) as pool:
        decode = functools.partial(_decode_group, pool, table, pin_memory=pin_memory)
        for decoded in map_ahead(decode, members, num_workers, num_ahead):
            yield from decoded


def _decode_group(
    pool: SupervisedPool, table: ClipTable, clip_ids: Places, pin_memory: bool
) -> list[Decoded]:
    import torch

    row = int(table.clips.row[clip_ids[0]])
    file = table.catalog.chunks.take([row]).to_pylist()[0]
    clips = table.clips.take(clip_ids)
    buffers = [
        torch.empty((frames, 3, height, width), dtype=torch.uint8, pin_memory=pin_memory)
        for frames, height, width in table.buckets[table.bucket_ids[clip_ids]].tolist()
    ]
    share_read = ((clips.step_ticks * clips.valid_frames).sum() + 1) / (clips.end_ticks[0] + 1)
    picture = (
        table.boxes(clip_ids[0])[0].tolist() if table.is_cropped and table.has_borders(clip_ids[0]) else None
    )

    def read(location: str) -> None:
        pool.call(
            read_clips,
            location,
            file["stamp"],
            file["content_hash"].hex(),
            file["checksum"],
            file.get(CLAIM_COLUMN),
            table.settings.background,
            dataclasses.astuple(table.clock),
            np.stack([clips.start_ticks, clips.step_ticks, clips.valid_frames], axis=1).tolist(),
            picture,
            outputs=[buffer.numpy() for buffer in buffers],
            extra_seconds=slow_seconds(
                file["size_bytes"], share_read * file["num_frames"] * file["height"] * file["width"]
            ),
        )

    try:
        read_any_copy(table.catalog.chunks, row, read)
    except MediaError as error:
        return [Decoded(clip_id, None, error.reason) for clip_id in clip_ids.tolist()]
    return list(map(Decoded, clip_ids.tolist(), buffers))
