"""A video file as a player shows it."""

import struct
from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np
from av.video.frame import VideoFrame

from reelfeed.media.base import Colour, FrameRequest, Media, Piece, View, Wanted
from reelfeed.media.colour import ColourTags
from reelfeed.media.decoder import Decoder, Frames
from reelfeed.media.files import MediaFile, UnreadableError, check_frame_size
from reelfeed.media.geometry import Geometry, Orientation
from reelfeed.media.graph import FilterChain
from reelfeed.media.scaler import Scaler, retag
from reelfeed.media.sound import NO_DECODER
from reelfeed.media.soundtrack import Soundtrack
from reelfeed.media.timeline import Integers
from reelfeed.media.track import Track


class Video(Media):
    def __init__(self, file: MediaFile, format_name: str | None, background: Colour) -> None:
        self.location, self._file, self._background = file.location, file, background
        self._decoder = Decoder(file, format_name)
        track = self._decoder.track
        self.timeline, self.has_audio = track.index.timeline, track.has_audio
        self.audio_error = NO_DECODER if track.has_audio and not track.can_decode_audio else None
        self._geometry: Geometry | None = None  # of the first frame
        self._soundtrack: Soundtrack | None = None

    @property
    def bytes_read(self) -> int:
        return self._file.bytes_read

    @property
    def comment(self) -> str | None:
        return self._decoder.container.metadata.get("comment")

    def sound_pieces(self, start: Fraction, num_samples: int, sample_rate: int) -> Iterable[Piece]:
        if self.audio_error:
            raise UnreadableError(self.audio_error)
        if not self.has_audio:
            return ()
        self._soundtrack = self._soundtrack or Soundtrack(self._file, self._decoder)
        return self._soundtrack.pieces(start, num_samples, sample_rate)

    def check_complete(self) -> None:
        self._decoder.check_complete()

    def decode_all(self) -> None:
        self._decoder.decode_all()

    def close(self) -> None:
        self._decoder.close()
        self._file.close()

    def _displayed_size(self) -> tuple[int, int]:
        if self._geometry is None:
            for _, frame in self._decoder.frames(np.zeros(1, np.int64)):
                self._geometry = self._geometry_of(frame, is_first=True)
        assert self._geometry is not None
        return self._geometry.displayed_size

    def _read(self, wanted: Wanted) -> None:
        self.render(np.fromiter(wanted, np.int64), wanted.__getitem__, lambda index: None)

    def render(
        self,
        indices: Integers,
        targets_of: Callable[[int], dict[FrameRequest, list[int]]],
        on_written: Callable[[int], None],
    ) -> None:
        """Writes each frame into the rows that want it. Like `Decoder.frames`, it may go back."""
        scalers: dict[FrameRequest, Scaler] = {}
        scalers_fit = None
        try:
            for index, frame in self._pictures(indices):
                kind = (frame.width, frame.height, frame.format.name, ColourTags.given(frame))
                if kind != scalers_fit:
                    _close_all(scalers)
                    scalers_fit, tags = kind, ColourTags.of(frame)
                retag(frame, tags)
                for request, rows in targets_of(index).items():
                    if request not in scalers:
                        scalers[request] = self.make_scaler(frame, tags, request)
                    scalers[request].write(frame, request.out[rows[0]])
                    for row in rows[1:]:
                        request.out[row] = request.out[rows[0]]
                on_written(index)
        finally:
            _close_all(scalers)

    def rough_frames(self, choose: Callable[[Track], Integers]) -> Frames:
        """Frames that are good for measuring only. They are as stored, so neither turned nor deinterlaced."""
        for index, frame in self._decoder.rough_frames(choose(self._decoder.track)):
            self._geometry = self._geometry or self._geometry_of(frame, is_first=True)
            yield index, frame

    def view_of(self, frame: VideoFrame, request: FrameRequest) -> View:
        first = geometry = self._geometry
        assert first is not None and geometry is not None
        if (frame.width, frame.height) != (first.width, first.height):
            geometry = self._geometry_of(frame, is_first=False)
        return View.of(request, geometry, first.displayed_size)

    def make_scaler(self, frame: VideoFrame, tags: ColourTags, request: FrameRequest) -> Scaler:
        view = self.view_of(frame, request)
        return Scaler(frame, tags, view, self._decoder.codec.name, self._background, request.repeats_chroma)

    def _pictures(self, indices: Integers) -> Frames:
        """The progressive frames at `indices`. It starts over if a frame shows that more are needed."""
        for index, frame in self._decoder.frames(indices):
            if self._geometry is None:
                # Any frame of the header's size tells the geometry, which saves decoding the first.
                if index and (frame.width, frame.height) != self._decoder.track.first_size:
                    self._displayed_size()
                    yield from self._pictures(indices)
                    return
                self._geometry = self._geometry_of(frame, is_first=True)
            if frame.interlaced_frame:
                yield from self._deinterlaced(indices)
                return
            yield index, frame

    def _deinterlaced(self, indices: Integers) -> Frames:
        last, wanted = self.timeline.num_frames - 1, set(indices.tolist())
        recent: dict[int, VideoFrame] = {}
        for index, frame in self._decoder.frames(
            np.unique(np.clip([indices - 1, indices, indices + 1], 0, last))
        ):
            recent = {other: recent[other] for other in (index - 2, index - 1) if other in recent}
            recent[index] = frame
            for ready in (index - 1, index) if index == last else (index - 1,):
                if ready in wanted and ready in recent:
                    yield ready, _deinterlace(recent.get(ready - 1), recent[ready], recent.get(ready + 1))

    def _geometry_of(self, frame: VideoFrame, is_first: bool) -> Geometry:
        in_container, in_stream = (
            self._decoder.track.first_pixel_aspect,
            self._decoder.codec.sample_aspect_ratio,
        )
        aspect = (in_container or in_stream) if is_first else (in_stream or in_container)
        pixel_aspect = Fraction(aspect.numerator, aspect.denominator) if aspect else Fraction(1)
        geometry = Geometry(frame.width, frame.height, _orientation(frame), pixel_aspect)
        check_frame_size(*geometry.displayed_size)
        return geometry


def _orientation(frame: VideoFrame) -> Orientation:
    """The quarter turn and mirroring that come closest to the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    x_from_x, y_from_x, _, x_from_y, y_from_y = struct.unpack_from("5i", matrix)
    if abs(x_from_x) + abs(y_from_y) >= abs(y_from_x) + abs(x_from_y):
        return Orientation(False, x_from_x < 0, y_from_y < 0)
    return Orientation(True, x_from_y < 0, y_from_x < 0)


def _deinterlace(before: VideoFrame | None, frame: VideoFrame, after: VideoFrame | None) -> VideoFrame:
    """The picture at the time of the frame's first field."""
    if not frame.interlaced_frame:
        return frame
    size = (frame.width, frame.height, frame.format.name)
    window = [
        other
        for other in (before, frame, after)
        if other and (other.width, other.height, other.format.name) == size
    ]
    with FilterChain(frame, [("bwdif", "mode=send_frame")]) as chain:
        for position, other in enumerate(window):
            other.pts = position
            chain.push(other)
        chain.push(None)
        if window[0] is not frame:
            chain.pull()
        return chain.pull()


def _close_all(scalers: dict[FrameRequest, Scaler]) -> None:
    while scalers:
        scalers.popitem()[1].close()
