"""How much a file may hold, and a caller may ask for."""

from reelfeed.errors import SettingsError
from reelfeed.media.files import UnreadableError

MAX_FRAME_PIXELS = 250_000_000  # The largest phone sensors have 200 million.
MAX_REQUEST_FRAMES = 100_000
MAX_REQUEST_BYTES = 32 * 2**30


def check_frame_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise UnreadableError(
            f"Its frames of {width}x{height} exceed the limit of {MAX_FRAME_PIXELS:,} pixels. Scale it down."
        )


def check_frame_count(num_frames: int) -> None:
    if num_frames > MAX_REQUEST_FRAMES:
        raise SettingsError(
            f"{num_frames:,} frames exceed the limit of {MAX_REQUEST_FRAMES:,} for a request. Ask for fewer."
        )


def check_output_size(num_frames: int, height: int, width: int) -> None:
    if height * width > MAX_FRAME_PIXELS:
        raise SettingsError(
            f"A size of {width}x{height} exceeds the limit of {MAX_FRAME_PIXELS:,} pixels. Ask for less."
        )
    if num_frames * 3 * height * width > MAX_REQUEST_BYTES:
        raise SettingsError(
            f"{num_frames:,} frames of {width}x{height} exceed the limit of {MAX_REQUEST_BYTES // 2**30} GiB "
            "for one request. Ask for fewer or smaller frames."
        )
