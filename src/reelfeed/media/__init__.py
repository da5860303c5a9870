"""Images and videos, read as a player shows and plays them. This package knows files, not datasets.

PyAV and Pillow are imported when the first file needs them.
"""

from reelfeed.media.base import DECODE_VERSION as DECODE_VERSION
from reelfeed.media.base import SOUND_VERSION as SOUND_VERSION
from reelfeed.media.base import FrameRequest as FrameRequest
from reelfeed.media.base import Media as Media
from reelfeed.media.base import MediaInfo as MediaInfo
from reelfeed.media.files import IMAGE_EXTENSIONS as IMAGE_EXTENSIONS
from reelfeed.media.files import MAX_FRAME_PIXELS as MAX_FRAME_PIXELS
from reelfeed.media.files import MAX_REQUEST_FRAMES as MAX_REQUEST_FRAMES
from reelfeed.media.files import VIDEO_EXTENSIONS as VIDEO_EXTENSIONS
from reelfeed.media.geometry import cover_box as cover_box
from reelfeed.media.reading import Clip as Clip
from reelfeed.media.reading import open_media as open_media
from reelfeed.media.reading import probe as probe
from reelfeed.media.reading import read_audio as read_audio
from reelfeed.media.reading import read_clip as read_clip
from reelfeed.media.reading import read_frames as read_frames
from reelfeed.media.reading import read_image as read_image
from reelfeed.media.reading import verify as verify
from reelfeed.media.timeline import Timeline as Timeline
