"""What every kind of open media offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from reelfeed.errors import MediaError, SettingsError
from reelfeed.media.files import UnreadableError, as_media_error, check_frame_count
from reelfeed.media.geometry import Box, Geometry, Orientation, PixelBox, cover_box
from reelfeed.media.timeline import Integers, Timeline

# Part of every cache key. Raise it with any change to the frames or pixels that a request gives, except
# for a scaler that stays above 40 dB against FFmpeg's accurate bicubic.
DECODE_VERSION = 1
SOUND_VERSION = 1  # The same, for what is made from sound.

Pixels = NDArray[np.uint8]
Samples = NDArray[np.float32]  # (2, S): left and right
Piece = tuple[int, Samples]  # the number of its first sample, and its samples
Colour = tuple[int, int, int]
WHITE: Colour = (255, 255, 255)


@dataclass(frozen=True)
class MediaInfo:
    """A file as it is displayed. A still has one frame, and a rate and duration of 0."""

    kind: Literal["image", "video"]
    width: int
    height: int
    num_frames: int
    rate: Fraction
    """Frames a second; the mean, if the rate varies."""
    duration: Fraction
    """Seconds from the start of the first frame to the end of the last."""
    has_audio: bool = False
    """Whether it has a sound track."""

    @property
    def fps(self) -> float:
        """`rate` as a float."""
        return float(self.rate)

    @property
    def duration_seconds(self) -> float:
        """`duration` as a float."""
        return float(self.duration)


@dataclass(frozen=True, eq=False)
class FrameRequest:
    """Frames to write into the caller's buffer, in any order and with repeats."""

    indices: Integers | Sequence[int]  # (T,)
    out: Pixels  # (T, 3, H, W)
    box: Box | None = None  # left, top, width, height in displayed pixels; None covers and centres
    flip: bool = False  # mirrors left and right
    # For video that is not scaled: converts as decord does, which repeats each chroma sample. That is twenty
    # times as fast, if `out` has its channels last in memory.
    repeats_chroma: bool = False


class View(NamedTuple):
    """What to do with a stored picture: crop, scale to `width` x `height`, then turn."""

    box: PixelBox
    width: int
    height: int
    orientation: Orientation

    @classmethod
    def of(cls, request: FrameRequest, geometry: Geometry, canvas: tuple[int, int]) -> "View":
        height, width = request.out.shape[2:]
        box = request.box or cover_box(*canvas, width, height)
        left, top, right, bottom = box[0], box[1], box[0] + box[2], box[1] + box[3]
        if not (0 <= left < right <= canvas[0] + 0.5 and 0 <= top < bottom <= canvas[1] + 0.5):
            raise UnreadableError(
                f"The box {tuple(box)} does not lie inside the picture of {canvas[0]}x{canvas[1]}. "
                "If the file has changed, scan it again."
            )
        if geometry.orientation.transpose:
            width, height = height, width
        return cls(
            geometry.stored_box(box, canvas), width, height, geometry.orientation.mirrored(request.flip)
        )


# For each wanted frame, in rising order: the requests that want it, each with the rows of `out` to fill.
Wanted = dict[int, dict[FrameRequest, list[int]]]


def paste(pieces: Iterable[Piece], out: Samples) -> bool:
    """Returns whether there were any."""
    out[:], has_any = 0, False
    for position, samples in pieces:
        out[:, position : position + samples.shape[1]], has_any = samples, True
    return has_any


class Media(ABC):
    """An open video, animation, folder of frames or still. One thread uses it at a time."""

    location: str
    timeline: Timeline
    has_audio = False
    audio_error: str | None = None  # why its sound cannot be read, if opening it has shown that

    @property
    def info(self) -> MediaInfo:
        """For a video this decodes a frame, unless one was read before. `timeline` costs nothing."""
        with as_media_error(self.location):
            width, height = self._displayed_size()
        timeline = self.timeline
        kind: Literal["image", "video"] = "video" if timeline.tick else "image"
        return MediaInfo(
            kind, width, height, timeline.num_frames, timeline.rate, timeline.duration, self.has_audio
        )

    def read(self, requests: Sequence[FrameRequest]) -> None:
        """Serves all the requests in one pass over the file."""
        wanted: Wanted = {}
        for request in requests:
            for row, index in enumerate(self._checked_indices(request)):
                wanted.setdefault(index, {}).setdefault(request, []).append(row)
        if wanted:
            with as_media_error(self.location):
                self._read(dict(sorted(wanted.items())))

    def read_sound(self, start: Fraction, out: Samples, sample_rate: int) -> bool:
        """Fills `out` with what plays from `start` seconds on. False if no sound lies in that time."""
        with as_media_error(self.location):
            return paste(self.sound_pieces(start, out.shape[1], sample_rate), out)

    def sound_pieces(self, start: Fraction, num_samples: int, sample_rate: int) -> Iterable[Piece]:
        """The same sound, a few seconds at a time. Silence lies between them, and they may overlap."""
        return ()

    @property
    @abstractmethod
    def bytes_read(self) -> int: ...

    @abstractmethod
    def check_complete(self) -> None:
        """Raises if the file's end or another part is missing, where opening it does not show that."""

    @abstractmethod
    def decode_all(self) -> None:
        """Raises if any frame is damaged or missing."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _displayed_size(self) -> tuple[int, int]: ...

    @abstractmethod
    def _read(self, wanted: Wanted) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _checked_indices(self, request: FrameRequest) -> list[int]:
        check_frame_count(len(request.indices))
        indices: list[int] = np.asarray(request.indices).tolist()
        out = request.out
        if out.dtype != np.uint8 or out.ndim != 4 or out.shape[:2] != (len(indices), 3):
            raise SettingsError(f"out must be uint8 ({len(indices)}, 3, H, W), not {out.dtype} {out.shape}.")
        last = self.timeline.num_frames - 1
        for index in indices:
            if not 0 <= index <= last:
                raise MediaError(self.location, f"It has no frame {index}. Choose from 0 to {last}.")
        return indices
