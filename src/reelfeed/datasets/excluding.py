"""The `exclude` option: patterns of paths, as a .gitignore file has them."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.datasets.files import fold
from reelfeed.datasets.listed import fold_all
from reelfeed.datasets.rows import whole_characters
from reelfeed.errors import SettingsError

_MAX_CHARACTERS = 1000
_TOKEN = re.compile(r"(?<![^/])\*\*/|\*\*|[*?]|\[[!^]?[^]/]+\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def why_excluded(pattern: str) -> str:
    return f"Left out by `exclude` {pattern!r}."


def match_any(
    paths: pa.Array, patterns: Sequence[str], root: str = ""
) -> tuple[NDArray[np.bool_], list[str]]:
    """Which paths fit a pattern or lie in a folder or tar that does, and the patterns that fit none.

    The paths start from `root`, which a pattern may spell out.
    """
    paths, is_named, unmatched = fold_all(paths), np.zeros(len(paths), bool), []
    for pattern in filter(None, patterns):  # An empty one takes back a run's earlier patterns.
        try:
            regex = _as_regex(pattern.removeprefix(root) if pattern.startswith(f"{root}/") else pattern)
            fits = pc.match_substring_regex(paths, regex).fill_null(False).to_numpy()
        except pa.ArrowInvalid:
            raise _refuse(pattern) from None
        is_named |= fits
        unmatched += [] if fits.any() else [pattern]
    return is_named, unmatched


def _as_regex(pattern: str) -> str:
    """One without a slash fits at any depth. Brackets also stand for themselves, as in `clip [1080p].mp4`."""
    text = fold(whole_characters(pattern)).strip().replace("\\", "/").rstrip("/")
    if not 0 < len(text) <= _MAX_CHARACTERS:
        raise _refuse(pattern)
    start = "^/?" if "/" in text else "(?:^|/)"
    tokens = _TOKEN.findall(text.removeprefix("./").removeprefix("/"))
    return f"(?s){start}{''.join(map(_translate, tokens))}(?:/|$)"


def _translate(token: str) -> str:
    if token in _WILDCARDS or len(token) == 1:
        return _WILDCARDS.get(token) or _literal(token)
    negation, inside = ("^/", token[2:-1]) if token[1] in "!^" else ("", token[1:-1])
    ranges = re.findall(r"(.)(?:-(.))?", inside, re.DOTALL)
    choices = "".join(f"{_literal(first)}-{_literal(max(first, last))}" for first, last in ranges)
    return f"(?:[{negation}{choices}]|{_literal(token)})" if choices else _literal(token)


def _literal(text: str) -> str:
    return "".join(rf"\x{{{ord(letter):x}}}" for letter in text)


def _refuse(pattern: str) -> SettingsError:
    return SettingsError(
        f"`exclude` cannot be {pattern[:200]!r}. Write a pattern such as '*.gif' or 'old/*'."
    )
