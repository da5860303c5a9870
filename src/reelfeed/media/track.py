"""What opening a video finds out. That takes time for every frame, so a long video's is kept on disk."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np

from reelfeed import storage
from reelfeed.media import mp4
from reelfeed.media.base import DECODE_VERSION
from reelfeed.media.files import MediaFile
from reelfeed.media.index import Anchor, FrameIndex
from reelfeed.media.timeline import Integers, Timeline

_REMEMBER_FROM_BYTES = 4 * 2**20
_REMEMBER_FROM_FRAMES = 4000
_STORED_VERSION = 3  # It is part of the key, so no release meets another's entries.


@dataclass(frozen=True, eq=False)
class Track:
    """The columns are those of `Packets`."""

    index: FrameIndex
    times: Integers  # empty if `is_plain`
    positions: Integers  # of the packets' own bytes if `is_plain`
    sizes: Integers
    losses: list[int]  # the packets that follow missing data
    first_size: tuple[int, int]  # The decoder overwrites this and the aspect with the values of each frame.
    first_pixel_aspect: Fraction | None
    can_seek: bool
    has_audio: bool
    can_decode_audio: bool
    num_intact_frames: int | None  # those before the demuxer skipped some; None if it skipped none
    is_plain: bool = False  # whether packets can be read from the file as they are, without a demuxer
    header: bytes = b""  # for a plain MP4: one that describes the stream, and lists no packets


def is_large(file: MediaFile) -> bool:
    """Whether reading the file through should be done once only."""
    return not file.is_in_memory and file.size_bytes >= _REMEMBER_FROM_BYTES


def is_slow_to_open(file: MediaFile, format_name: str | None) -> bool:
    """FFmpeg parses the whole index of an MP4 as it opens it, and every fragment of one that has none."""
    if format_name != "mov" or file.is_in_memory:
        return False
    num_frames = mp4.count_samples(file)
    return num_frames >= _REMEMBER_FROM_FRAMES if num_frames else is_large(file)


def remembered(file: MediaFile, survey: Callable[[], Track]) -> Track:
    """What `survey` found in this version of the file, in any process. Nothing stays in memory, or open."""
    versions = (_STORED_VERSION, DECODE_VERSION, av.__version__, file.size_bytes, file.version())
    return _parse(
        storage.disk_cached(
            "packets", (storage.absolute(file.location), versions), lambda: _serialize(survey())
        )
    )


def _serialize(track: Track) -> bytes:
    """A line of JSON, and then columns that are used where they lie."""
    index, timeline = track.index, track.index.timeline
    long = [index.key_packets, index.key_frames, timeline.keyframes, track.times, track.positions]
    long.append(timeline.edges[:0] if timeline.is_even else timeline.edges)
    short = [index.frame_of_packet, index.packet_of_frame, track.sizes]
    facts = {
        "lengths": [list(map(len, long)), list(map(len, short))],
        "index": [index.is_reordered, index.reorder_depth],
        "tick": str(timeline.tick),
        "anchors": [[frame, str(seconds), position] for frame, seconds, position in index.anchors],
        "audio": [track.has_audio, track.can_decode_audio],
        "intact": track.num_intact_frames,
        "aspect": str(track.first_pixel_aspect or 0),
        "track": [track.losses, track.first_size, track.can_seek, track.is_plain],
    }
    line = json.dumps(facts).encode()
    line += b" " * (-(len(line) + 1) % 8) + b"\n"
    return (
        line
        + np.concatenate(long).astype("<i8").tobytes()
        + np.concatenate(short).astype("<i4").tobytes()
        + track.header
    )


def _parse(data: bytes) -> Track:
    offset = data.index(b"\n") + 1
    facts = json.loads(data[:offset])
    columns: list[Any] = []
    for dtype, lengths in zip(("<i8", "<i4"), facts["lengths"], strict=True):
        for length in lengths:
            columns.append(np.frombuffer(data, dtype, length, offset))
            offset += columns[-1].nbytes
    key_packets, key_frames, keyframes, times, positions, edges, frames, packets, sizes = columns
    timeline = Timeline(
        edges if len(edges) else np.arange(len(packets) + 1), Fraction(facts["tick"]), keyframes
    )
    (is_reordered, depth), (losses, (width, height), can_seek, is_plain) = facts["index"], facts["track"]
    anchors = [Anchor(frame, Fraction(seconds), position) for frame, seconds, position in facts["anchors"]]
    index = FrameIndex(frames, packets, key_packets, key_frames, is_reordered, depth, timeline, anchors)
    has_audio, can_decode_audio = facts["audio"]
    aspect = Fraction(facts["aspect"]) or None
    return Track(
        index,
        times,
        positions,
        sizes,
        losses,
        (width, height),
        aspect,
        can_seek,
        has_audio,
        can_decode_audio,
        facts["intact"],
        is_plain,
        data[offset:],
    )
