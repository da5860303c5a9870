"""What a file's name says about it."""

import re

from reelfeed.media import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS

MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS
MEDIA_ENDING = r"\.(?i:" + "|".join(sorted(ending[1:] for ending in MEDIA_EXTENSIONS)) + ")"  # a pattern

_SYSTEM_NAMES = frozenset(
    {
        "$recycle.bin",
        "@eadir",
        "__macosx",
        "__pycache__",
        "desktop.ini",
        "ehthumbs.db",
        "icon\r",
        "lost+found",
        "system volume information",
        "thumbs.db",
    }
)
_ENDS_IN_NUMBER = re.compile(r"\d$")


def extension(name: str) -> str:
    """The last extension, in lower case and with its dot, or ""."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") else ""


def stem(name: str) -> str:
    """The name without its last extension."""
    dot = name.rfind(".")
    return name[:dot] if dot > name.rfind("/") else name


def is_system_name(name: str) -> bool:
    """Whether a file or folder is hidden, or left behind by an operating system or an office program."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def is_media(name: str) -> bool:
    return extension(name) in MEDIA_EXTENSIONS


def is_numbered_image(name: str) -> bool:
    return extension(name) in IMAGE_EXTENSIONS and _ENDS_IN_NUMBER.search(stem(name)) is not None
