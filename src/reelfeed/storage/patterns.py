"""Many tars in one text, as WebDataset writes them: `a-{000..099}.tar`, with `::` between several."""

import os
import re
from collections.abc import Sequence

import braceexpand

from reelfeed.errors import SettingsError

Data = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

MOST_TARS = 1_000_000

_MOST_NESTING = 64
_ENDING = re.compile(r"\.(tar(\.\w{2,4})?|tgz)}*$", re.IGNORECASE)
_BETWEEN = re.compile(r"(?:(?<=\.tar|\.tgz)|(?<=\.gz)|(?<=}))::", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_TOKEN = re.compile(r"\\.|\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{,}]")


def is_tar_name(text: str) -> bool:
    """Compressed tars count, so that they are listed with their remedy."""
    return _ENDING.search(text) is not None


def split_patterns(data: str) -> list[str]:
    return _BETWEEN.split(data)


def is_pattern(data: str) -> bool:
    """Whether a text is written as several tars. A file may still have that very name."""
    return is_tar_name(data) and ("{" in data or _BETWEEN.search(data) is not None)


def as_text(data: Data) -> str:
    """A dataset as the one text that messages, catalogs and runs keep."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if not isinstance(data, list | tuple) or not data:
        raise SettingsError(
            f"The data must be a path, or a list of one or more tars, not {repr(data)[:200]}."
        )
    for item in data:
        if not (isinstance(item, str | os.PathLike) and is_tar_name(os.fspath(item))):
            raise SettingsError(
                f"A list of data may hold only .tar files and patterns of them, not {item!r}. Scan other "
                "datasets one by one, and join them with rf.mix."
            )
    return "::".join(map(os.fspath, data))


def abridged(data: str) -> str:
    """For a message, which has no room for thousands of tars."""
    first, *others = split_patterns(data)
    return data if len(others) < 3 else f"{first} and {len(others):,} more"


def expand_pattern(pattern: str, num_earlier: int = 0) -> list[str]:
    """Braces expand as in bash, and `${NAME}` stands for the environment variable `WDS_NAME`."""
    try:
        text = _VARIABLE.sub(lambda match: os.environ[f"WDS_{match[1]}"], pattern)
        if num_earlier + _count(text) > MOST_TARS:
            raise SettingsError(
                f"With {pattern[:200]}, the dataset has more than {MOST_TARS:,} tars. Check the numbers."
            )
        # On Windows, a backslash is part of a path.
        return list(braceexpand.braceexpand(text, escape=os.sep == "/")) if "{" in text else [text]
    except SettingsError:
        raise
    except KeyError as error:
        raise SettingsError(f"{pattern} needs the environment variable {error}. Set it.") from None
    except (ValueError, IndexError):
        raise SettingsError(
            f"{pattern[:200]} is no file, and its braces cannot be read. Write a pattern as "
            "shard-{000..099}.tar or {a,b}.tar."
        ) from None


def _count(pattern: str) -> int:
    """How many names a pattern gives. The library would hold them all in memory before it gave the first."""
    levels = [[0, 1]]  # For each open brace, the names of its finished choices and of the present one.
    for token in _TOKEN.finditer(pattern if os.sep == "/" else pattern.replace("\\", "/")):
        if token[1]:
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.group(1, 2))
            levels[-1][1] *= abs(last - first) // (int(token[3] or 1) or 1) + 1
        elif token[0] == "{":
            levels.append([0, 1])
            if len(levels) > _MOST_NESTING:
                break
        elif token[0] == "}":
            closed = sum(levels.pop())
            levels[-1][1] *= closed
        elif token[0] == "," and len(levels) > 1:
            levels[-1] = [sum(levels[-1]), 1]
    if len(levels) > 1:
        raise ValueError("a brace is left open, or they are nested too deeply")
    return levels[0][1]
