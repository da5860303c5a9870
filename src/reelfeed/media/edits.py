"""Keeping sound in step where an MP4's edit list cuts inside a frame, as trimming without re-encoding does.

FFmpeg moves an edit's first whole packet to the edit's start. That shifts the picture by up to a frame, or
several where frames are reordered, and the sound by up to a packet. Only the sound's first edit is exact.
"""

import bisect
import itertools
from collections.abc import Sequence
from fractions import Fraction

from reelfeed.media.index import Anchor, FrameIndex
from reelfeed.media.mp4 import Edit


def anchors_under(index: FrameIndex, picture: Sequence[Edit], sound: Sequence[Edit]) -> list[Anchor]:
    """The index's anchors, with those moves undone."""
    if not picture:
        return index.anchors
    timeline, (first, *later) = index.timeline, index.anchors
    anchors = {0: first._replace(seconds=first.seconds + picture[0].lead_seconds)}
    first_frames = [0, *itertools.accumulate(edit.num_packets for edit in picture)]
    starts = sorted({edit.start_seconds for edit in (*picture[1:], *sound[1:])})
    if not starts or first_frames[-1] != timeline.num_frames:  # Nothing tells which frame is which edit's.
        return [anchors[0], *later]
    for start in starts:
        seen, heard = _place_of(picture, start), _place_of(sound, start)
        seconds, time = (
            picture[seen].start_seconds + picture[seen].lead_seconds,
            timeline.time_of(first_frames[seen]),
        )
        [frame], [is_shown] = timeline.select(time + max(Fraction(0), start - seconds), Fraction(0), 1)
        if is_shown:
            seconds += timeline.time_of(frame) - time - (sound[heard].lead_seconds if heard else 0)
            anchors[int(frame)] = Anchor(int(frame), seconds, -1)
    return sorted(anchors.values())


def _place_of(edits: Sequence[Edit], seconds: Fraction) -> int:
    return max(0, bisect.bisect_right(edits, seconds, key=lambda edit: edit.start_seconds) - 1)
