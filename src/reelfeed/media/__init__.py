"""Images and videos, read as a player shows them. This package knows files, not datasets.

PyAV and Pillow are imported when the first file needs them.
"""

from reelfeed.media.base import DECODE_VERSION, FrameRequest, Media, MediaInfo
from reelfeed.media.files import IMAGE_EXTENSIONS, MAX_FRAME_PIXELS, MAX_REQUEST_FRAMES, VIDEO_EXTENSIONS
from reelfeed.media.geometry import cover_box
from reelfeed.media.reading import Clip, open_media, probe, read_clip, read_frames, read_image, verify
from reelfeed.media.timeline import Timeline

__all__ = [
    "DECODE_VERSION",
    "IMAGE_EXTENSIONS",
    "MAX_FRAME_PIXELS",
    "MAX_REQUEST_FRAMES",
    "VIDEO_EXTENSIONS",
    "Clip",
    "FrameRequest",
    "Media",
    "MediaInfo",
    "Timeline",
    "cover_box",
    "open_media",
    "probe",
    "read_clip",
    "read_frames",
    "read_image",
    "verify",
]
