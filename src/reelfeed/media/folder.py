"""A folder of numbered images, which is a video."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import cached_property

import numpy as np

from reelfeed import storage
from reelfeed.errors import MediaError
from reelfeed.media.base import Colour, Media, Wanted
from reelfeed.media.files import (
    IMAGE_EXTENSIONS,
    IMAGE_FORMATS,
    SIGNATURE_BYTES,
    MediaFile,
    UnreadableError,
    as_media_error,
    identify,
)
from reelfeed.media.still import Still
from reelfeed.media.timeline import Timeline

FOLDER_RATE = Fraction(30)  # A folder does not say how fast it plays.


class FrameFolder(Media):
    def __init__(self, location: str, background: Colour) -> None:
        self.location, self._background, self._bytes_read = location, background, 0
        names = [
            name
            for name, is_folder in storage.list_folder(location)
            if not is_folder and _is_frame(*os.path.splitext(name))
        ]
        if not names:
            raise UnreadableError(
                "It is a folder without numbered images. Name a file, or a folder of frames."
            )
        self._names = sorted(names, key=_natural_order)
        self.timeline = Timeline.constant(len(names), FOLDER_RATE, np.arange(len(names)))

    @property
    def bytes_read(self) -> int:
        return self._bytes_read

    def check_complete(self) -> None:
        with self._frame(-1) as still:  # An extraction that was cut off has damaged the last frame.
            still.check_complete()

    def decode_all(self) -> None:
        for index in range(len(self._names)):
            with self._frame(index) as still:
                still.decode_all()

    def close(self) -> None:
        """Each frame's file is closed once it has been read."""

    @cached_property
    def _first_size(self) -> tuple[int, int]:
        with self._frame(0) as still:
            return still.info.width, still.info.height

    def _displayed_size(self) -> tuple[int, int]:
        return self._first_size

    def _read(self, wanted: Wanted) -> None:
        canvas = self._first_size
        for index, targets in wanted.items():
            with self._frame(index) as still:
                still.write(targets, canvas)

    @contextmanager
    def _frame(self, index: int) -> Iterator[Still]:
        name = self._names[index]
        try:
            with as_media_error(name), closing(MediaFile(storage.join(self.location, name))) as file:
                format_name = identify(file.read_at(0, SIGNATURE_BYTES))
                if format_name not in IMAGE_FORMATS:
                    raise UnreadableError("It is not an image. Replace or remove it.")
                with Still(file, format_name, self._background) as still:
                    yield still
                self._bytes_read += file.bytes_read
        except MediaError as error:
            raise MediaError(self.location, f"Frame {name}: {error.reason}") from error


def _is_frame(stem: str, extension: str) -> bool:
    return (
        extension.lower() in IMAGE_EXTENSIONS
        and not stem.startswith((".", "/"))
        and bool(re.search(r"\d", stem))
    )


def _natural_order(name: str) -> list[str | int]:
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", name))]
