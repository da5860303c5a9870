"""Holding a file that was never probed to what its row in a table says of it.

A claim stands where a probed file has its version: `0:table:<width>:<height>:<frames>:<rate as num:den>`.
"""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from typing import TypeGuard

from reelfeed.errors import MediaError
from reelfeed.media.base import Media, MediaInfo

CLAIM = "0:table:"  # A version begins with the file's bytes, which are not known.
ROUNDING = 0.0051  # of a rate or a duration that is written with two decimals


def is_claim(stamp: str | None) -> TypeGuard[str]:
    return stamp is not None and stamp.startswith(CLAIM)


@contextlib.contextmanager
def held_to_claim(opened: Media, stamp: str | None) -> Iterator[None]:
    """Around a read. It compares afterwards, when the size costs no decoding, and so explains any error."""
    try:
        yield
    finally:
        if is_claim(stamp) and (reason := find_disagreement(opened.info, stamp)):
            raise MediaError(opened.location, reason)


def find_disagreement(info: MediaInfo, claim: str) -> str | None:
    width, height, num_frames, rate_num, rate_den = map(int, claim.removeprefix(CLAIM).split(":"))
    rate = Fraction(rate_num, rate_den)
    drift_seconds = abs(num_frames / rate - info.duration) if rate else 0
    # Within half a frame, every planned time still shows the frame that it would after probing.
    is_near = drift_seconds * rate <= 0.5 and min(drift_seconds, abs(rate - info.rate)) <= 2 * ROUNDING
    if (width, height) != (info.width, info.height):
        found, listed = f"is displayed at {info.width}x{info.height}", f"{width}x{height}"
    elif num_frames != info.num_frames or not is_near or bool(rate) != bool(info.rate):
        found, listed = f"holds {_length(info.num_frames, info.rate)}", _length(num_frames, rate)
    else:
        return None
    return f"It {found}, and its row in the table says {listed}. Correct the row, or leave out `trust_table`."


def _length(num_frames: int, rate: Fraction) -> str:
    if not rate:
        return "a still image"
    return f"{num_frames} frames at {float(rate):.6g} fps ({float(num_frames / rate):.6g} seconds)"
