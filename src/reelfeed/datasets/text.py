"""The one place where a dataset's bytes become text."""

import functools
import json
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import webencodings

from reelfeed import storage
from reelfeed.errors import ReelfeedError

T = TypeVar("T")

_REMOTE_READERS = 32
_look_up = functools.cache(webencodings.lookup)


class BadFile(ReelfeedError):
    """A caption file, list or table cannot be read. The message names it, the cause and the remedy."""


def read_text(location: str, name: str, encoding: str) -> str:
    """The text of a file, with `\\n` line ends. `name` stands for the file in messages."""
    try:
        data = storage.read_bytes(location)
    except OSError as error:
        raise unopened(name, error) from error
    return decode(data, name, encoding)


def unopened(name: str, error: OSError) -> BadFile:
    return BadFile(f"{name} cannot be opened ({error.strerror or error}). Check its path and permissions.")


def decode(data: bytes, name: str, encoding: str) -> str:
    try:
        text: str = webencodings.decode(data, _look_up(encoding), errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadFile(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02X} is not {error.encoding} text. "
            "Save the file as UTF-8, or name its encoding with --encoding, such as windows-1252."
        ) from None
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise BadFile(
            f"{name}, line {line}: a zero byte, which text never holds. Save the file as UTF-8, or name "
            "its encoding with --encoding, such as utf-16le."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise BadFile(
            f"{name}, line {error.lineno}: not valid JSON ({error.msg}, at column {error.colno}). Mend it."
        ) from None


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, trimmed, each with its number."""
    return [(number, line) for number, raw in enumerate(text.split("\n"), 1) if (line := raw.strip())]


def fold(name: str) -> str:
    """A name as Windows and macOS compare it: whatever its letter case, with accents composed or not."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).lower()


def map_reads(read: Callable[[str], T], locations: Sequence[str]) -> list[T]:
    """Calls `read` on each location, many at a time if each call waits for a network."""
    if len(locations) < 2 or not storage.is_remote(locations[0]):
        return [read(location) for location in locations]
    with ThreadPoolExecutor(_REMOTE_READERS) as pool:
        return list(pool.map(read, locations))
