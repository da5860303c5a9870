"""From decoded sound, of any format, layout and rate, to stereo floats at one rate."""

import functools
import gc
import math
from collections.abc import Iterator

import av
import av.filter
import numpy as np
from av.audio.frame import AudioFrame
from numpy.typing import NDArray

from reelfeed.media.base import Piece
from reelfeed.media.files import damaged
from reelfeed.media.graph import free_graph

_HALF_POWER = math.sqrt(0.5)
# What each of FFmpeg's channels adds to the left and the right. Others, such as LFE, add nothing.
_SHARES = {
    **dict.fromkeys(("FL", "FLC", "DL", "BIL"), (1.0, 0.0)),
    **dict.fromkeys(("FR", "FRC", "DR", "BIR"), (0.0, 1.0)),
    **dict.fromkeys(("BL", "SL", "WL", "SDL", "TFL", "TBL", "TSL"), (_HALF_POWER, 0.0)),
    **dict.fromkeys(("BR", "SR", "WR", "SDR", "TFR", "TBR", "TSR"), (0.0, _HALF_POWER)),
    "FC": (_HALF_POWER, _HALF_POWER),
    **dict.fromkeys(("BC", "TC", "TFC", "TBC"), (0.5, 0.5)),
}
_MOST_USUAL_CHANNELS = 8  # Up to 7.1, the number of channels implies their order.
_PIECE_SECONDS = 10


class Run:
    """Frames of one form that follow each other without a gap. They are converted many at a time."""

    def __init__(self, first: AudioFrame, start_seconds: float, sample_rate: int) -> None:
        """`start_seconds` is when `first` begins, counted from the time of the output's sample 0."""
        self._form, self._rate = _form_of(first), first.sample_rate
        self._start_seconds, self._num_added = start_seconds, 0
        self._fifo = av.AudioFifo()
        self._resampler = av.AudioResampler("flt", rate=sample_rate, threads=1)
        # Starting where both rates have a sample makes neighbouring reads join up exactly.
        lead = round(-start_seconds * self._rate)
        self._num_unwanted = max(0, lead) % (self._rate // math.gcd(self._rate, sample_rate))
        self._position = round((self._num_unwanted - lead) * sample_rate / self._rate)

    @property
    def end_seconds(self) -> float:
        return self._start_seconds + self._num_added / self._rate

    def takes(self, frame: AudioFrame) -> bool:
        return _form_of(frame) == self._form

    def add(self, frame: AudioFrame) -> Iterator[Piece]:
        frame.pts = None
        self._fifo.write(frame)
        self._num_added += frame.samples
        if self._fifo.samples >= _PIECE_SECONDS * self._rate:
            yield from self._convert(self._take())

    def finish(self) -> Iterator[Piece]:
        if (rest := self._take()) is not None:
            yield from self._convert(rest)
        yield from self._convert(None)
        self.close()

    def close(self) -> None:
        for member in gc.get_referents(self._resampler):
            if isinstance(member, av.filter.Graph):
                free_graph(member)

    def _take(self) -> AudioFrame | None:
        if self._num_unwanted:
            self._fifo.read(self._num_unwanted, partial=True)
            self._num_unwanted = 0
        return self._fifo.read()

    def _convert(self, frame: AudioFrame | None) -> Iterator[Piece]:
        for each in self._resampler.resample(frame):
            channels = each.to_ndarray().astype(np.float32, copy=False).reshape(each.samples, -1).T
            if not np.isfinite(channels).all():
                raise damaged("its sound holds values that are not finite")
            if len(channels) > 2:  # `@` would wake BLAS's threads.
                channels = np.einsum("oc,cs->os", _mix_of(self._form[1], len(channels)), channels)
            yield self._position, np.broadcast_to(channels, (2, each.samples))
            self._position += each.samples


def _form_of(frame: AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


@functools.lru_cache(64)
def _mix_of(layout: str, num_channels: int) -> NDArray[np.float32]:
    """(2, channels). Each row sums to one, so the mix cannot clip."""
    is_unnamed = layout.endswith(" channels") and num_channels <= _MOST_USUAL_CHANNELS
    channels = av.AudioLayout(f"{num_channels}c" if is_unnamed else layout).channels
    mix = np.array([_SHARES.get(channel.name, (0, 0)) for channel in channels], np.float32).T
    if not mix.any(axis=1).all():  # Nothing says where they belong.
        return np.eye(2, num_channels, dtype=np.float32)
    return np.asarray(mix / mix.sum(axis=1, keepdims=True))
