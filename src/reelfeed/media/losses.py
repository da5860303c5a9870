"""Telling frames that the demuxer skipped from a pause or a variable rate, at no cost to an even video."""

from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from reelfeed.media.files import MediaFile
from reelfeed.media.framing import GAPLESS_FORMATS, can_find_break, find_break, has_hole_at
from reelfeed.media.index import FrameIndex
from reelfeed.media.packets import HIDDEN, KEY, Packets

_LONGEST_STEP = 1.5  # times the shortest. A lost frame leaves one of 2.
_NEAR_PACKETS = 8  # MPEG-PS times only some packets, so a gap may show this far from its cause.
_OGG_LAST_PAGE = 4


def count_intact_frames(
    file: MediaFile, stream: VideoStream, packets: Packets, index: FrameIndex
) -> int | None:
    """How many can be trusted, as later ones have the wrong numbers or times. None if nothing was lost."""
    format_name = stream.container.format.name
    if not can_find_break(format_name):
        return None
    positions = np.maximum.accumulate(packets.positions)
    for start, end in _doubtful_bytes(file, stream, packets):
        broken = find_break(file, format_name, int(start), int(end))
        # After the last frame, a recording may just stop, and anything may have been appended.
        if broken is None or (broken > positions[-1] and not has_hole_at(file, broken)):
            continue
        # The packet before the break may be harmed, and a lost frame may show before others of its group.
        key = index.key_packets[positions[index.key_packets] < broken].max(initial=0)
        return max(0, int((index.frame_of_packet[:key] >= 0).sum()) - 1)
    return None


def _doubtful_bytes(file: MediaFile, stream: VideoStream, packets: Packets) -> list[tuple[int, int]]:
    """Where frames may have been, to judge by the times of those that are left."""
    container, whole = cast(InputContainer, stream.container), [(0, file.size_bytes)]
    if container.format.name == "avi":  # It times frames by counting them, and counts empty ones too.
        is_short = packets.decode_times[-1] + 1 != stream.frames
        return whole if is_short or len(packets.sizes) < len(stream.index_entries) else []
    steps, places = np.diff(packets.decode_times), np.maximum.accumulate(packets.positions.clip(0))
    if container.format.name == "mpegts":  # Where the clock goes back, a recording may end in padding.
        joins = np.flatnonzero((steps < 0) & (packets.flags[1:] & KEY > 0))
        whole = list(zip([0, *places[joins + 1]], [*places[joins], file.size_bytes], strict=True))
    if container.format.name == "mpeg":  # Healthy ones may have stretches of padding, so only gaps count.
        gaps = np.flatnonzero(steps > _LONGEST_STEP * np.median(steps if len(steps) else [0]))
        return [tuple(places.take([gap - _NEAR_PACKETS, gap + _NEAR_PACKETS], mode="clip")) for gap in gaps]
    ticks = packets.decode_times if container.format.name == "asf" else packets.times
    seconds = np.sort(ticks[packets.flags & HIDDEN == 0]) * float(stream.time_base or 0)
    steps = np.diff(seconds)
    if len(steps) < 2 or steps.max() >= _LONGEST_STEP * steps.min() or packets.positions[[0, -1]].min() < 0:
        return whole
    reached = seconds[-1] - seconds[0] + _LONGEST_STEP * steps.min()
    stated = (stream.duration or np.inf) * float(stream.time_base or 0)
    if container.format.name in GAPLESS_FORMATS and reached < stated:
        return whole
    stretches = [(0, int(packets.positions[0]))] if seconds[0] > 0 else []
    last = int(packets.positions[-1])
    # Ogg states no duration, but marks a stream's last page.
    is_unfinished = container.format.name == "ogg" and not file.read_at(last + 5, 1)[0] & _OGG_LAST_PAGE
    if is_unfinished or reached < (container.duration or np.inf) / av.time_base:
        stretches.append((last, file.size_bytes))
    return stretches
