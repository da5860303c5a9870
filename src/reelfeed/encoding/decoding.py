"""Decoding a plan's samples ahead of the VAE, in supervised processes."""

import dataclasses
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed import media
from reelfeed.catalog.probing import require_unchanged, slow_seconds
from reelfeed.errors import MediaError
from reelfeed.planning import Plan
from reelfeed.planning.clock import Clock
from reelfeed.workers import SupervisedPool, map_ahead

if TYPE_CHECKING:
    from torch import Tensor

SampleIds = NDArray[np.intp]

_PASS_PIXELS = 170_000_000  # half a gigabyte of frames
_AHEAD_PIXELS = 350_000_000
_MOST_PASSES_AHEAD = 256


class Decoded(NamedTuple):
    sample_id: int
    pixels: "Tensor | None"
    """uint8 (T, 3, H, W), or None if the file failed."""
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class DecodeGroups:
    """Samples, grouped so that each group is read from one file in one pass."""

    sample_ids: SampleIds
    bounds: NDArray[np.intp]
    pixels: NDArray[np.int64]
    """Of each group."""

    @classmethod
    def of(cls, plan: Plan, sample_ids: SampleIds) -> "DecodeGroups":
        ids = sample_ids[np.lexsort((plan.clips.start_ticks[sample_ids], plan.clips.row[sample_ids]))]
        pixels = plan.buckets.prod(1)[plan.bucket_ids[ids]]
        opens_file = np.diff(plan.clips.row[ids], prepend=-1) != 0
        before = np.cumsum(pixels) - pixels
        before_in_file = before - np.maximum.accumulate(before * opens_file)
        starts = np.flatnonzero(opens_file | (np.diff(before_in_file // _PASS_PIXELS, prepend=0) != 0))
        return cls(ids, np.append(starts, len(ids)), np.add.reduceat(pixels, starts))

    def share(self, plan: Plan, rank: int, world_size: int) -> NDArray[np.intp]:
        """One rank's groups: about as many pixels as every other's, and equal shapes together."""
        dearest_first = np.argsort(-self.pixels, kind="stable")
        # Dealt forth and back, so that no rank always gets the dearest of a round.
        turns = np.arange(len(dearest_first)) % (2 * world_size)
        own: NDArray[np.intp] = dearest_first[np.minimum(turns, 2 * world_size - 1 - turns) == rank]
        return own[np.argsort(-plan.bucket_ids[self.sample_ids[self.bounds[own]]], kind="stable")]

    def members(self, group: int) -> SampleIds:
        return self.sample_ids[self.bounds[group] : self.bounds[group + 1]]


def decode_ahead(
    plan: Plan, passes: DecodeGroups, groups: NDArray[np.intp], num_workers: int, pin_memory: bool
) -> Generator[Decoded, None, None]:
    """The samples of these groups, in order."""
    num_ahead = max(
        num_workers + 1, min(_MOST_PASSES_AHEAD, _AHEAD_PIXELS // int(passes.pixels[groups].max()))
    )
    with SupervisedPool(num_workers, plan.catalog.settings.time_limit_seconds) as pool:
        for decoded in map_ahead(
            lambda group: _decode_pass(pool, plan, passes.members(group), pin_memory),
            groups,
            num_workers,
            num_ahead,
        ):
            yield from decoded


def _decode_pass(pool: SupervisedPool, plan: Plan, sample_ids: SampleIds, pin_memory: bool) -> list[Decoded]:
    import torch

    file = plan.catalog.table.slice(plan.clips.row[sample_ids[0]], 1).to_pylist()[0]
    clips = plan.clips.take(sample_ids)
    buffers = [
        torch.empty((frames, 3, height, width), dtype=torch.uint8, pin_memory=pin_memory)
        for frames, height, width in plan.buckets[plan.bucket_ids[sample_ids]].tolist()
    ]
    share_read = ((clips.step_ticks * clips.valid_frames).sum() + 1) / (clips.end_ticks[0] + 1)
    try:
        pool.call(
            _read_clips,
            file["location"],
            file["stamp"],
            file["content_hash"].hex(),
            plan.settings.background,
            dataclasses.astuple(plan.clock),
            np.stack([clips.start_ticks, clips.step_ticks, clips.valid_frames], axis=1).tolist(),
            outputs=[buffer.numpy() for buffer in buffers],
            extra_seconds=slow_seconds(
                file["size_bytes"], share_read * file["num_frames"] * file["height"] * file["width"]
            ),
        )
    except MediaError as error:
        return [Decoded(sample_id, None, error.reason) for sample_id in sample_ids.tolist()]
    return list(map(Decoded, sample_ids.tolist(), buffers))


def _read_clips(
    location: str,
    stamp: str,
    content_hash: str,
    background: list[int],
    clock: list[Any],
    clips: list[tuple[int, int, int]],
    outputs: Sequence[NDArray[np.uint8]],
) -> None:
    """Runs in a worker process."""
    red, green, blue = background
    with media.open_media(location, background=(red, green, blue)) as opened:
        opened.read(
            [
                media.FrameRequest(Clock(*clock).select(opened.timeline, *clip, len(out)), out)
                for clip, out in zip(clips, outputs, strict=True)
            ]
        )
    # These pixels would be stored under the key of the content that was scanned.
    require_unchanged(location, stamp, content_hash)
