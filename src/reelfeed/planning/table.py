"""Which frames of which files, at what size: the part of a plan that says nothing of training."""

import bisect
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed.catalog import Catalog
from reelfeed.catalog.filtering import audio_flags
from reelfeed.catalog.table import Deferring
from reelfeed.errors import SettingsError
from reelfeed.planning.clips import Clips
from reelfeed.planning.clock import Clock, Ints
from reelfeed.planning.columns import ClipColumns, OwnColumns
from reelfeed.planning.settings import MAX_SIDE_PIXELS, PlanSettings
from reelfeed.planning.sound import SoundRule, Sounds, sounds_of
from reelfeed.scheduling.blocks import blocks
from reelfeed.tables import in_pieces, release_pages

BOX = "box"  # an own column of a plan that crops some borders: left, top, width and height


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class ClipTable(Deferring):
    """Clips of a catalog's files, each with its size. It is all that decoding and encoding need to know."""

    catalog: Catalog
    """The scan that lists the files."""
    settings: PlanSettings
    """With the model's defaults filled in. A dataset may give some of its files other sizes and lengths."""
    clips: Clips
    """A row for each clip; `clips.row` is its file's row in the catalog."""
    buckets: NDArray[np.int64]
    """(K, 3): the distinct shapes, as frames, height and width in pixels."""
    bucket_ids: NDArray[np.int32]
    """(N,): each clip's row in `buckets`."""
    own_columns: OwnColumns | None = None
    """What differs between the clips of one file, such as captions from an edits table."""

    @staticmethod
    def of(
        catalog: Catalog, settings: PlanSettings, clips: Clips, sizes: Ints | Iterator[Ints]
    ) -> "ClipTable":
        """The table of these clips at these heights and widths (N, 2), which may come `in_pieces`."""
        base = MAX_SIDE_PIXELS * 4  # above the long side of any bucket
        pieces = sizes if isinstance(sizes, Iterator) else in_pieces(sizes)
        parts = []
        for frames, some in zip(in_pieces(clips.frames), pieces, strict=True):
            own, places = np.unique((frames * base + some[:, 0]) * base + some[:, 1], return_inverse=True)
            parts.append((own, places.astype(np.int32)))
        codes = np.unique(np.concatenate([own for own, _ in parts]))
        buckets = np.stack([codes // base**2, codes // base % base, codes % base], axis=1)
        return ClipTable(
            catalog=catalog,
            settings=settings,
            clips=clips,
            buckets=buckets,
            bucket_ids=np.concatenate(
                [codes.searchsorted(own).astype(np.int32)[places] for own, places in parts]
            ),
        )

    @functools.cached_property
    def clock(self) -> Clock:
        """The unit of the clips' times."""
        return Clock.of(self.settings)

    @property
    def clip_columns(self) -> ClipColumns:
        return ClipColumns(self.catalog.chunks, self.clips.row, self.own_columns)

    def files(self, clip_ids: ArrayLike, *columns: str) -> pa.Table:
        """Columns of the catalog, with a row for each of these clips."""
        places = np.asarray(clip_ids, np.int64).reshape(-1)
        if (places < 0).any():
            raise SettingsError("The id -1 marks a filler, which has no file. Leave those rows out.")
        return self.clip_columns.take(places, *columns)

    @property
    def is_cropped(self) -> bool:
        """Whether `crop_borders` found any."""
        return self.clip_columns.is_own(BOX)

    def boxes(self, clip_ids: ArrayLike) -> Ints:
        """(n, 4) of left, top, width and height in displayed pixels: the picture that a clip is cut from."""
        if self.is_cropped:
            return np.array(pc.list_flatten(self.files(clip_ids, BOX)[0]).to_numpy(), np.int64).reshape(-1, 4)
        sides = [side.to_numpy() for side in self.files(clip_ids, "width", "height").columns]
        return np.stack([0 * sides[0], 0 * sides[1], *sides], axis=1).astype(np.int64)

    def has_borders(self, clip_ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each clip's box is less than its file's whole frame."""
        sides = [side.to_numpy() for side in self.files(clip_ids, "width", "height").columns]
        return np.asarray((self.boxes(clip_ids)[:, 2:] != np.stack(sides, axis=1)).any(axis=1))

    @property
    def sound_rule(self) -> SoundRule:
        has_model = getattr(self, "spec", None) is not None
        return SoundRule(self.settings.audio_rate or 0, has_model, self.settings.spacing == "even")

    def sounds(self, clip_ids: ArrayLike, silence_rate: int = 0) -> Sounds:
        """A plan without sound measures its silence at `silence_rate`, for a mix with others."""
        ids = np.asarray(clip_ids, np.int64).reshape(-1)
        names = {"kind", "rate_num", "rate_den", "has_audio"}.intersection(self.catalog.chunks.names)
        files = self.files(ids, *names)
        may_have_sound = np.asarray(audio_flags(files).fill_null(True)) & bool(self.settings.audio_rate)
        rule = self.sound_rule._replace(sample_rate=self.settings.audio_rate or silence_rate)
        return sounds_of(self.clips.take(ids), files, may_have_sound, rule, self.clock)

    def count_sounds(self) -> tuple[int, int]:
        """How many clips are audible, and how many are muted."""
        num_audible = num_muted = 0
        for block in blocks(len(self.bucket_ids) if self.settings.audio_rate else 0):
            sounds = self.sounds(np.arange(block.start, block.stop))
            num_audible += int(sounds.is_audible.sum())
            num_muted += int(sounds.is_muted.sum())
            release_pages()
        return num_audible, num_muted

    def count_clips(self, row: int) -> int:
        """How many come from one row of the catalog."""
        return bisect.bisect_right(self.clips.row, row) - bisect.bisect_left(self.clips.row, row)

    def column(self, name: str) -> pa.ChunkedArray:
        """One column of the catalog, with a row for every clip."""
        return self.clip_columns.column(name)
