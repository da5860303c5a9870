"""Opening a video file with FFmpeg: cheaply, and without letting it reach for anything else."""

import re
from typing import Any, cast

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from reelfeed.media import mp4
from reelfeed.media.files import (
    MAX_FRAME_PIXELS,
    MediaFile,
    NoPictureError,
    UnreadableError,
    check_frame_size,
    damaged,
    describe,
)

# Playlists, concat scripts and image sequences name other files, so their demuxers are left out.
# With no protocol allowed, those that remain cannot follow a reference either.
_CONFINED = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf",
    "protocol_whitelist": "none",
}
_SOUND_FORMATS = "wav,w64,aiff,caf,flac,mp3,aac,ac3,eac3"
# FFmpeg decodes a few frames of every stream to describe it. Where the header does that, we stop it.
_SELF_DESCRIBING = ("mov", "matroska")
_TRUST_HEADER = {"probesize": "32", "analyzeduration": "0", "codec_whitelist": "none"}
_ONE_THREAD = {"threads": "1", "max_pixels": str(MAX_FRAME_PIXELS)}
# PyAV 18 refuses a file whose title is not UTF-8, unless it has this argument. PyAV 19 does neither.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}

_NOT_FOOTAGE = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_REFERENCE_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop alpha and check less.
_HEVC_VIDEO_PARAMETERS = re.compile(rb"\x40\x01.(.)\xff\xff", re.DOTALL)
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def open_container(file: MediaFile, format_name: str | None) -> InputContainer:
    file.require_bytes(promised_bytes(file, format_name))
    if format_name == "mov":
        mp4.count_samples(file)
    file.seek(0)
    try:
        container: InputContainer = av.open(
            file,
            "r",
            format=format_name,
            options=_ONE_THREAD,
            container_options=_CONFINED | (_TRUST_HEADER if format_name in _SELF_DESCRIBING else {}),
            buffer_size=1 << 16,
            **_ANY_METADATA,
        )
    except av.FFmpegError as error:
        if format_name is None:
            raise NoPictureError(
                "It is not an image or video in a known format. Convert it to MP4, JPEG or PNG, or remove it."
            ) from error
        if format_name == "mov":
            mp4.check_boxes(file)
        raise damaged(f"its header cannot be read: {describe(error)}") from error
    return container


def open_sound_container(file: MediaFile) -> InputContainer:
    """For a file that may have no picture."""
    options = _CONFINED | {"format_whitelist": f"{_CONFINED['format_whitelist']},{_SOUND_FORMATS}"}
    file.seek(0)
    container: InputContainer = av.open(
        file, "r", options=_ONE_THREAD, container_options=options, **_ANY_METADATA
    )
    return container


def choose_stream(container: InputContainer) -> VideoStream:
    """The footage that a player would show. Nothing else is demuxed from then on."""
    streams = [stream for stream in container.streams.video if not stream.disposition & _NOT_FOOTAGE]
    if not streams:
        raise NoPictureError("It holds no video stream (cover art does not count). Remove it.")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise UnreadableError("There is no decoder for its video codec. Convert it to H.264.")
    chosen = max(
        streams,
        key=lambda stream: (
            stream.frames != 1,
            bool(stream.disposition & Disposition.default),
            stream.codec_context.width * stream.codec_context.height,
        ),
    )
    check_frame_size(chosen.codec_context.width, chosen.codec_context.height)
    for stream in container.streams:
        if stream is not chosen:
            stream.discard = Discard.all
    return chosen


def make_decoder(stream: VideoStream, is_thorough: bool) -> VideoCodecContext:
    """A thorough decoder is slower, and notices more kinds of damage."""
    codec = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if (has_alpha or is_thorough) and codec.name in _REFERENCE_DECODERS:
        tagged, codec = (
            codec,
            cast(VideoCodecContext, av.CodecContext.create(_REFERENCE_DECODERS[codec.name], "r")),
        )
        codec.colorspace, codec.color_range = tagged.colorspace, tagged.color_range
    codec.thread_count = 1  # Callers run many files at once, which costs less CPU time than threads in one.
    codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    if codec.name != "h264":
        # H.264 flags the frames that it had to patch up, and would "explode" over harmless metadata too.
        codec.options["err_detect"] = "explode+crccheck" if is_thorough else "explode"
    return codec


def skips_exactly(codec: VideoCodecContext) -> bool:
    """Whether leaving out "non-reference" frames keeps the others intact. Most decoders lose some."""
    if codec.name == "hevc":  # With several temporal layers, a higher one may still refer to such a frame.
        parameters = _HEVC_VIDEO_PARAMETERS.search(codec.extradata or b"")
        return parameters is not None and parameters[1][0] & 0b1110 == 0
    return codec.name == "h264"


def promised_bytes(file: MediaFile, format_name: str | None) -> int:
    """The size that the header gives the file; 0 if it gives none, as after a live recording."""
    if format_name == "avi":
        size = int.from_bytes(file.read_at(4, 4), "little")
        return 0 if size == 2**32 - 1 else size
    if format_name == "matroska":
        before, found, after = file.read_at(0, 256).partition(_MATROSKA_SEGMENT)
        if found and after:
            length = 9 - after[0].bit_length()
            unknown = (1 << 7 * length) - 1
            size = int.from_bytes(after[:length]) & unknown
            return 0 if size == unknown else len(before) + len(found) + length + size
    return 0
