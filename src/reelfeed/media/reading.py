"""The entry points: open, probe, verify and read."""

import math
import numbers
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.errors import MediaError, SettingsError
from reelfeed.media.base import WHITE, Colour, FrameRequest, Media, MediaInfo, Pixels, Samples
from reelfeed.media.files import (
    IMAGE_FORMATS,
    MAX_SAMPLE_RATE,
    MIN_SAMPLE_RATE,
    SIGNATURE_BYTES,
    MediaFile,
    NoPictureError,
    UnreadableError,
    as_media_error,
    check_frame_count,
    check_output_size,
    check_sample_count,
    identify,
    is_surely_file,
)
from reelfeed.media.timeline import Integers

Location = str | os.PathLike[str]

_USUAL_SAMPLE_RATE = 48000  # of files, which then need no resampling


@dataclass(frozen=True, eq=False)
class Clip:
    """The result of `read_clip`."""

    frames: Pixels
    """uint8 (T, 3, H, W)."""
    indices: Integers
    """(T,): the number of each frame in the file."""
    valid: NDArray[np.bool_]
    """(T,): False where the video had ended, and its last frame was repeated."""


def open_media(location: Location, *, background: Colour = WHITE, data: bytes | None = None) -> Media:
    """Opens a video, an animation, a folder of numbered frames or a still. Use it in a `with` block.

    `data` is the file's content, if the caller has fetched it. The location then only names it in errors.
    """
    location, background = os.fspath(location), _checked_colour(background)
    with as_media_error(location), ExitStack() as on_failure:
        if data is None and _is_folder(location):
            from reelfeed.media.folder import FrameFolder

            return FrameFolder(location, background)
        file = MediaFile(location, data)
        on_failure.callback(file.close)
        media = _open_file(file, background)
        on_failure.pop_all()
        return media


def probe(path: Location) -> MediaInfo:
    """Describes a file as it is displayed. Of a video, only the first frame is decoded.

    Args:
        path: A video, an image or a folder of numbered images, as a path or a URL.

    Returns:
        Its kind, size, number of frames, frame rate and duration.
    """
    with open_media(path) as media, as_media_error(media.location):
        media.check_complete()
        return media.info


def verify(location: Location, data: bytes | None = None) -> bool:
    """Decodes every frame, and raises a `MediaError` if one is damaged or missing. True if there is sound."""
    with open_media(location, data=data) as media, as_media_error(media.location):
        media.check_complete()
        media.decode_all()
        return media.has_audio


def verify_sound(location: Location, data: bytes | None = None) -> None:
    """Decodes all the sound that goes with the picture, and raises a `MediaError` if some is damaged."""
    with open_media(location, data=data) as media, as_media_error(media.location):
        num_samples = math.ceil(media.timeline.duration * _USUAL_SAMPLE_RATE)
        for _ in media.sound_pieces(Fraction(0), num_samples, _USUAL_SAMPLE_RATE):
            pass


def read_image(
    path: Location, height: int | None = None, width: int | None = None, *, background: Colour = WHITE
) -> Pixels:
    """Reads a still, or the first frame of a video.

    Args:
        path: A video, an image or a folder of numbered images, as a path or a URL.
        height: As in `read_frames`.
        width: As in `read_frames`.
        background: As in `read_frames`.

    Returns:
        sRGB pixels, uint8 (3, H, W).
    """
    frame: Pixels = read_frames(path, [0], height, width, background=background)[0]
    return frame


def read_frames(
    path: Location,
    indices: Integers | Sequence[int],
    height: int | None = None,
    width: int | None = None,
    *,
    background: Colour = WHITE,
) -> Pixels:
    """Reads frames by their numbers.

    Args:
        path: A video, an image or a folder of numbered images, as a path or a URL.
        indices: The frames to read, counted from 0, in any order and with repeats.
        height: The height to scale to. With `width`, the picture covers that size, keeps its aspect and is
            cropped at the centre. One side alone scales the whole picture.
        width: The width to scale to.
        background: The RGB colour that transparent areas show.

    Returns:
        Pixels, uint8 (T, 3, H, W).
    """
    if isinstance(indices, range):
        check_frame_count(len(indices))
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise SettingsError(
            f"`indices` must be a list of whole numbers, not {array.dtype} of shape {array.shape}."
        )
    check_frame_count(len(array))
    with open_media(path, background=background) as media:
        return _read(media, array, height, width)


def read_clip(
    path: Location,
    num_frames: int,
    fps: float | Fraction | None = None,
    start_seconds: float | Fraction = 0,
    height: int | None = None,
    width: int | None = None,
    *,
    background: Colour = WHITE,
) -> Clip:
    """Reads evenly spaced frames of a video.

    Args:
        path: A video, an image or a folder of numbered images, as a path or a URL.
        num_frames: The number of frames. If the video ends first, its last frame is repeated.
        fps: The frame rate to resample to. Without it, consecutive frames are read.
        start_seconds: The time of the first frame.
        height: As in `read_frames`.
        width: As in `read_frames`.
        background: As in `read_frames`.

    Returns:
        The frames, their numbers in the file, and which of them lie within the video.
    """
    _check_positive("num_frames", num_frames)
    check_frame_count(num_frames)
    start = _exact("start_seconds", start_seconds)
    rate = None if fps is None else _exact("fps", fps)
    if rate == 0:
        raise SettingsError(f"`fps` must be above 0, not {fps!r}.")
    with open_media(path, background=background) as media:
        timeline = media.timeline
        indices, valid = timeline.select(start, 1 / rate if rate else Fraction(0), num_frames)
        if not valid[0]:
            raise _past_the_end(media, start)
        if rate is None:
            indices = indices + np.arange(num_frames)
            indices, valid = np.minimum(indices, timeline.num_frames - 1), indices < timeline.num_frames
        return Clip(_read(media, indices, height, width), indices, valid)


def read_audio(
    path: Location,
    start_seconds: float | Fraction = 0,
    duration_seconds: float | Fraction | None = None,
    sample_rate: int = 16000,
) -> Samples:
    """Reads a video's sound, as a player plays it beside the picture.

    A file without sound gives silence. Sound that does not decode raises a `MediaError`.

    Args:
        path: A video, or a file of sound alone, as a path or a URL.
        start_seconds: The time of the first sample. As in `read_clip`, the first frame is at 0.
        duration_seconds: How much to read. Zeros fill any time that has no sound. By default, it is all up to
            the end of the picture.
        sample_rate: The samples a second to resample to.

    Returns:
        Left and right, float32 (2, S), with full scale at 1. Mono is doubled, and surround is mixed down.
    """
    start = _exact("start_seconds", start_seconds)
    if not (isinstance(sample_rate, numbers.Integral) and MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE):
        raise SettingsError(
            f"`sample_rate` must be a whole number from {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,}, "
            f"not {sample_rate!r}."
        )
    sample_rate, num_samples = int(sample_rate), None
    if duration_seconds is not None:
        check_sample_count(num_samples := round(_exact("duration_seconds", duration_seconds) * sample_rate))
    try:
        media = open_media(path)
    except MediaError as error:
        if not isinstance(error.__cause__, NoPictureError):
            raise
        from reelfeed.media.sound_file import read_sound_file

        with as_media_error(error.path), closing(MediaFile(os.fspath(path))) as file:
            if (samples := read_sound_file(file, start, num_samples, sample_rate)) is None:
                raise
        return samples
    with media:
        if start and start >= media.timeline.duration:
            raise _past_the_end(media, start)
        if num_samples is None:
            check_sample_count(num_samples := round((media.timeline.duration - start) * sample_rate))
        out = np.empty((2, num_samples), np.float32)
        media.read_sound(start, out, sample_rate)
        return out


def _past_the_end(media: Media, start: Fraction) -> MediaError:
    return MediaError(
        media.location,
        f"It ends at {float(media.timeline.duration):g} s. Choose a `start_seconds` before that, "
        f"not {float(start):g}.",
    )


def _read(media: Media, indices: Integers, height: int | None, width: int | None) -> Pixels:
    for name, side in (("height", height), ("width", width)):
        if side is not None:
            _check_positive(name, side)
    box = None
    if height is None or width is None:
        info = media.info
        zoom = height / info.height if height else width / info.width if width else 1
        height, width = max(1, round(info.height * zoom)), max(1, round(info.width * zoom))
        box = (0, 0, info.width, info.height)
    check_output_size(len(indices), int(height), int(width))
    out = np.empty((len(indices), 3, height, width), np.uint8)
    media.read([FrameRequest(indices, out, box)])
    return out


def _is_folder(location: str) -> bool:
    if storage.local_path(location) is None:
        return not is_surely_file(location) and storage.is_folder(location)
    return os.path.isdir(location)


def _open_file(file: MediaFile, background: Colour) -> Media:
    if not file.size_bytes:
        raise UnreadableError("It is empty. Copy or download it again.")
    file.seek(0)
    format_name = identify(file.read_at(0, SIGNATURE_BYTES))
    if format_name in IMAGE_FORMATS:
        from reelfeed.media.animation import open_image

        return open_image(file, format_name, background)
    from reelfeed.media.video import Video

    return Video(file, format_name, background)


def _check_positive(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise SettingsError(f"`{name}` must be a whole number of at least 1, not {value!r}.")


def _exact(name: str, value: float | Fraction) -> Fraction:
    """The fraction that a float stands for: 3/10 for 0.3, and 30000/1001 for its quotient."""
    if not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
        raise SettingsError(f"`{name}` must be a finite number that is not negative, not {value!r}.")
    return value if isinstance(value, Fraction) else Fraction(float(value)).limit_denominator(10**6)


def _checked_colour(colour: Colour) -> Colour:
    if colour is WHITE:
        return WHITE
    levels = np.asarray(colour)
    if levels.shape != (3,) or levels.dtype.kind not in "iu" or levels.min() < 0 or levels.max() > 255:
        raise SettingsError(f"`background` must be three whole numbers from 0 to 255, not {colour!r}.")
    return int(levels[0]), int(levels[1]), int(levels[2])
