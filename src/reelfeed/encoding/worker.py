"""What runs in the worker processes of `encode`. They start sooner for not importing the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelfeed import media
from reelfeed.errors import MediaError
from reelfeed.media.claims import held_to_claim
from reelfeed.media.geometry import cover_within
from reelfeed.media.scanned import read_unchanged, require_unchanged
from reelfeed.planning.clock import Clock
from reelfeed.planning.sound import SoundRule, read_sound

_READ_WHOLE_BYTES = 48 << 20  # More than a loader takes, since all of a file's clips are read together.


def read_clips(
    location: str,
    stamp: str,
    content_hash: str,
    checksum: int | None,
    claim: str | None,
    background: list[int],
    clock: list[Any],
    clips: list[tuple[int, int, int]],
    picture: list[int] | None,
    outputs: Sequence[NDArray[np.uint8]],
) -> None:
    """`picture` is the box inside the file's borders, if those are cropped."""
    red, green, blue = background
    data = read_unchanged(location, stamp, content_hash, checksum, most_bytes=_READ_WHOLE_BYTES)
    try:
        with (
            media.open_media(location, background=(red, green, blue), data=data) as opened,
            held_to_claim(opened, claim),
        ):
            opened.read(
                [
                    media.FrameRequest(
                        Clock(*clock).select(opened.timeline, *clip, len(out)),
                        out,
                        cover_within(picture, *out.shape[:1:-1]) if picture else None,
                    )
                    for clip, out in zip(clips, outputs, strict=True)
                ]
            )
    finally:  # The pixels are stored under the key of what was scanned. A change also explains any error.
        if data is None:
            require_unchanged(location, stamp, content_hash)


def read_mask(
    location: str, content_hash: str, shares: list[float] | None, outputs: Sequence[NDArray[np.uint8]]
) -> None:
    """What is transparent does not train. `shares` is a box from 0 to 1, in place of the central one."""
    with media.open_media(location, background=(0, 0, 0)) as opened:
        box = tuple(np.multiply(shares, [opened.info.width, opened.info.height] * 2)) if shares else None
        opened.read([media.FrameRequest(np.zeros(1, np.int64), outputs[0], box)])
    require_unchanged(location, None, content_hash)


def read_sounds(
    location: str,
    stamp: str,
    content_hash: str,
    rule: list[Any],
    clock: list[Any],
    clips: list[list[int]],
    outputs: Sequence[NDArray[np.uint8]],
) -> list[bool | str]:
    """Fills the bytes of each clip's waveform. Returns whether it has sound, or else why it failed."""
    results: list[bool | str] = []
    try:
        with media.open_media(location) as opened:
            for clip, out in zip(clips, outputs, strict=True):
                try:
                    results.append(
                        read_sound(opened, SoundRule(*rule), Clock(*clock), clip, out.view(np.float32))
                    )
                except MediaError as error:
                    results.append(error.reason)
    finally:
        require_unchanged(location, stamp, content_hash)
    return results


def has_sound(location: str) -> bool:
    with media.open_media(location) as opened:
        return opened.has_audio
