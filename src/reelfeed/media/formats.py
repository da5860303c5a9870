"""Which files are media. The extension selects candidates, and the first bytes decide the format."""

import re

IMAGE_EXTENSIONS = frozenset(
    {".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".png", ".tif", ".tiff", ".webp"}
)
VIDEO_EXTENSIONS = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"}
)

SIGNATURE_BYTES = 400
_IMAGE_SIGNATURES = {
    "jpeg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "bmp": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "avif": rb"....ftyp(avi[fs]|(mif1|msf1)(....){1,8}avif)",
    "heif": rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
}
_VIDEO_SIGNATURES = {
    "mov": rb"....(ftyp|moov|mdat|free|skip|wide)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "mpegts": rb"(G.{187}){2}G|(....G.{187}){2}....G",
}
_PATTERNS = {
    name: re.compile(signature, re.DOTALL)
    for name, signature in (_IMAGE_SIGNATURES | _VIDEO_SIGNATURES).items()
}
IMAGE_FORMATS = frozenset(_IMAGE_SIGNATURES)


def identify(head: bytes) -> str | None:
    """The format that a file's first bytes announce, or None if only FFmpeg could tell."""
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(head)), None)
