"""Which packet holds which frame, when it is shown, and where decoding can start."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from reelfeed.media.files import UnreadableError
from reelfeed.media.packets import HIDDEN, KEY, NO_TIME, Packets
from reelfeed.media.timeline import Integers, Timeline, constant_rate

BROADCAST_FORMATS = ("mpegts", "mpeg")  # They have no index, and their clock may be reset at any point.
_UNTIMED_FORMATS = ("avi", "asf")  # They store the times of decoding only.
_CLOCK_RESET_SECONDS = 10
_DEFAULT_RATE = Fraction(25)
_DRIFT_SECONDS = 0.005
_MOST_REORDERED_FRAMES = 4


class Anchor(NamedTuple):
    """From this frame on, the timeline keeps step with the file's own clock, by which its sound is timed."""

    frame: int
    seconds: Fraction  # when that clock shows the frame
    position: int  # of its packet in the file; -1 if unknown


@dataclass(frozen=True, eq=False)
class FrameIndex:
    """Packets are numbered in decoding order, and frames in display order."""

    frame_of_packet: Integers  # (packets,); -1 for one that is decoded, but not shown
    packet_of_frame: Integers  # (frames,)
    key_packets: Integers  # (keys,)
    key_frames: Integers  # (keys,): the first frame that each key gives access to
    # Whether the timestamps tell the display order from the decoding order. If not, the two columns
    # above only count frames, and the decoder may still reorder them: AVI stores B-frames like that.
    is_reordered: bool
    reorder_depth: int  # how many frames the decoder has to hold back
    timeline: Timeline
    anchors: list[Anchor]  # one for frame 0, and one for each jump of the clock


def index_frames(
    packets: Packets, tick: Fraction, declared_rate: Fraction | None, format_name: str, held_frames: int
) -> FrameIndex:
    """`held_frames` is how many the decoder says that it holds back."""
    is_key = packets.flags & KEY > 0
    if not is_key.any():
        is_key[:1] = True
    # A recording that starts between keyframes shows nothing before the first.
    shown = np.flatnonzero((packets.flags & HIDDEN == 0) & (np.cumsum(is_key) > 0))
    if not len(shown):
        raise UnreadableError("Its video stream holds no frame. Remove it.")

    times, keys = packets.times, np.flatnonzero(is_key)
    ticks = np.sort(times[shown])
    has_times = ticks[0] != NO_TIME and bool(np.all(np.diff(ticks) > 0))
    if has_times and format_name in BROADCAST_FORMATS:
        has_times = bool(np.all(np.abs(np.diff(times[shown])) < float(_CLOCK_RESET_SECONDS / tick)))
    # Cuts that were joined without re-encoding overlap: a keyframe is timed before frames that precede it.
    is_overlapped = is_key[shown] & (times[shown] < np.maximum.accumulate(times[shown]))
    has_times = has_times and not is_overlapped.any()
    order, has_order = times, has_times and format_name not in _UNTIMED_FORMATS
    if format_name.startswith("mov") and np.any(packets.flags & HIDDEN):
        # FFmpeg's times for one edit overlap those for the next, at whose start the decoding time goes back.
        starts_edit = is_key & np.append(False, np.diff(packets.decode_times) <= 0)
        order = times + np.cumsum(starts_edit) * (np.ptp(times) + 1)
        has_order |= bool(starts_edit.any()) and len(np.unique(order[shown])) == len(shown)
    is_reordered = has_order and bool(np.any(np.diff(order[shown]) < 0))
    packet_of_frame = shown[np.argsort(order[shown])] if is_reordered else shown
    frame_of_packet = np.full(len(times), -1)
    frame_of_packet[packet_of_frame] = np.arange(len(shown))

    key_frames = np.maximum.accumulate(np.append(-1, frame_of_packet))[keys] + 1
    if is_reordered:  # In an open GOP, frames that follow a key but show before it need the key before.
        earlier = np.searchsorted(order[packet_of_frame], order[keys])
        key_frames = np.maximum.accumulate(np.maximum(key_frames, earlier))
    key_frames[0] = 0
    keyframes = np.unique(key_frames[key_frames < len(shown)])

    if not has_times or len(shown) == 1:
        timeline = Timeline.constant(len(shown), declared_rate or _DEFAULT_RATE, keyframes)
    elif rate := constant_rate(ticks, tick, declared_rate):
        timeline = Timeline.constant(len(shown), rate, keyframes)
    else:
        last_length = int(packets.durations[packet_of_frame[-1]]) or int(np.median(np.diff(ticks)))
        timeline = Timeline(np.append(ticks, ticks[-1] + last_length) - ticks[0], tick, keyframes)
    depth = int((np.arange(len(shown)) - frame_of_packet[shown]).max())
    anchors = [Anchor(0, int(ticks[0]) * tick, 0)]
    if not has_times:
        anchors = _find_anchors(Packets(*(column[shown] for column in packets)), tick, timeline, format_name)
    if format_name in _UNTIMED_FORMATS and packets.decode_times[0] != NO_TIME:
        # FFmpeg guesses their times, often a frame late. AVI counts from its first frame, and ASF from the
        # moment when the decoder gives that up.
        lead = int(times[times != NO_TIME].min() - packets.decode_times[0]) * tick
        lead -= held_frames / timeline.rate if format_name == "asf" else 0
        anchors = [anchor._replace(seconds=anchor.seconds - lead) for anchor in anchors]
    return FrameIndex(
        frame_of_packet, packet_of_frame, keys, key_frames, is_reordered, depth, timeline, anchors
    )


def _find_anchors(shown: Packets, tick: Fraction, timeline: Timeline, format_name: str) -> list[Anchor]:
    """For a timeline that only counts frames, as where recordings were joined. Clocks jump at keyframes."""
    starts = np.union1d(0, np.flatnonzero(shown.flags & KEY))
    never = np.iinfo(np.int64).max
    earliest = np.minimum.reduceat(np.where(shown.times == NO_TIME, never, shown.times), starts)
    earliest[shown.times[starts] == NO_TIME] = never  # A later frame's time would pass for a jump.
    step, anchors, offset = float(timeline.tick), [], np.inf
    # These give some frames only the time of their decoding, which is no jump.
    is_vague = format_name in ("mpeg", *_UNTIMED_FORMATS)
    tolerance = _MOST_REORDERED_FRAMES * step if is_vague else _DRIFT_SECONDS
    for frame, ticks in zip(starts.tolist(), earliest.tolist(), strict=True):
        if ticks != never and abs((own := ticks * float(tick) - frame * step) - offset) > tolerance:
            anchors.append(Anchor(frame, ticks * tick, int(shown.positions[frame])))
            offset = own
    first = anchors[0].seconds - timeline.time_of(anchors[0].frame) if anchors else Fraction(0)
    return [Anchor(0, first, 0), *anchors[1:]]
