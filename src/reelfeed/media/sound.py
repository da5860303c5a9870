"""Decoding part of a sound track, with each sample at the time that its container gives it."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator

import av
from av.audio.frame import AudioFrame
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition

from reelfeed.media.base import Piece
from reelfeed.media.files import UnreadableError, damaged, describe
from reelfeed.media.index import BROADCAST_FORMATS
from reelfeed.media.stereo import Run

SoundPackets = Iterator["av.Packet[AudioStream]"]

NO_DECODER = "There is no decoder for its sound's codec. Convert the sound to AAC."
# A decoder needs what came before: MP3 borrows bits from earlier frames, Opus takes a while to settle, and
# HE-AAC repeats its header about twice a second.
PRE_ROLL_SECONDS = 0.5
_POST_ROLL_SECONDS = 0.1  # for the resampler's filter, and to see that a timestamp was a stray
JITTER_SECONDS = 0.005  # Timestamps are rounded. A frame that is off by more starts a run of its own.
_NOT_MAIN = Disposition.comment | Disposition.visual_impaired | Disposition.hearing_impaired
_CHECKSUMMED_CODECS = ("flac", "ac3", "eac3")  # Unless told otherwise, they conceal damage.


def choose_sound(container: InputContainer) -> AudioStream | None:
    """The track that a player would pick: the default one, or else the first that is no commentary."""
    return max(
        container.streams.audio,
        key=lambda stream: (
            stream.codec_context is not None,
            bool(stream.disposition & Disposition.default),
            not stream.disposition & _NOT_MAIN,
            stream.codec_context is not None and stream.codec_context.sample_rate > 0,
        ),
        default=None,
    )


def seconds_of(packet: "av.Packet[AudioStream]") -> float | None:
    return None if packet.pts is None else packet.pts * float(packet.time_base)


def decode_sound(
    stream: AudioStream, packets: SoundPackets, zero: float, span: tuple[int, float], sample_rate: int
) -> Generator[Piece, None, None]:
    """The sound within a `span` of samples, whose number 0 is at `zero` seconds on the container's clock.

    `packets` must begin `PRE_ROLL_SECONDS` before the span or earlier, or else at the track's start.
    """
    start, end = (edge / sample_rate for edge in span)
    frames = _frames(stream, packets, zero, start, end)
    with contextlib.closing(_in_runs(frames, float(stream.time_base or 0), zero, sample_rate)) as pieces:
        for position, samples in pieces:
            first, last = max(position, span[0]), int(min(position + samples.shape[1], span[1]))
            if first < last:
                yield first, samples[:, first - position : last - position]


def _in_runs(
    frames: Iterable[AudioFrame], tick_seconds: float, zero: float, sample_rate: int
) -> Generator[Piece, None, None]:
    """A gap between timestamps stays a gap, as a player's clock runs on through it."""

    def is_at(frame: AudioFrame, seconds: float) -> bool:
        return frame.pts is not None and abs(frame.pts * tick_seconds - zero - seconds) <= JITTER_SECONDS

    run = None
    try:
        for frame, following in itertools.pairwise(itertools.chain(frames, [None])):
            assert frame is not None
            # MPEG-PS gives the odd frame its neighbour's time, so the next one has a say.
            follows_on = run is not None and (
                frame.pts is None
                or is_at(frame, run.end_seconds)
                or (following and is_at(following, run.end_seconds + frame.samples / frame.sample_rate))
            )
            if run is None or not (follows_on and run.takes(frame)):
                if frame.pts is not None:
                    seconds = frame.pts * tick_seconds - zero
                elif run is not None:
                    seconds = run.end_seconds
                else:
                    raise damaged("its sound has no timestamps")
                if run is not None:
                    yield from run.finish()
                run = Run(frame, seconds, sample_rate)
            yield from run.add(frame)
        if run is not None:
            yield from run.finish()
    finally:
        if run is not None:
            run.close()


def _frames(
    stream: AudioStream, packets: SoundPackets, zero: float, start: float, end: float
) -> Iterator[AudioFrame]:
    """Those from a little before `start` to `end`, which count from `zero`."""
    codec = stream.codec_context
    if codec is None:
        raise UnreadableError(NO_DECODER)
    if codec.is_open:
        codec.flush_buffers()
    else:
        codec.thread_count = 1
        codec.options = {"err_detect": "explode+crccheck"} if codec.name in _CHECKSUMMED_CODECS else {}
    # A broadcast may be entered in the middle of a frame.
    may_fail = stream.container.format.name in BROADCAST_FORMATS
    tick, seconds = float(stream.time_base or 0), start
    for packet in itertools.chain(_from(packets, zero + start - PRE_ROLL_SECONDS), [None]):
        length = 0.0
        if packet is not None:
            if packet.pts is not None and not packet.is_discard:
                seconds = packet.pts * tick - zero
                if seconds >= end + _POST_ROLL_SECONDS:
                    return
            length = (packet.duration or 0) * tick
        try:
            frames = codec.decode(packet)
        except av.FFmpegError as error:
            if not (may_fail or seconds + (length or PRE_ROLL_SECONDS / 2) <= start or seconds >= end):
                raise damaged(f"its sound does not decode: {describe(error)}") from error
            frames = []
        may_fail = False
        yield from (frame for frame in frames if frame.samples)


def _from(packets: SoundPackets, seconds: float) -> SoundPackets:
    """Leaves out those before the last that begins by this time."""
    held: list[av.Packet[AudioStream]] = []
    for packet in packets:
        time = seconds_of(packet)
        if time is not None and time <= seconds:
            held.clear()
        held.append(packet)
        if time is not None and time > seconds:
            break
    return itertools.chain(held, packets)
