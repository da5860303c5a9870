"""Captions that are longer than a text encoder reads."""

from collections.abc import Callable
from typing import Any

# Tokens that are kept past the limit, so that the last word's are not among those that count. Qwen-Image's
# pipeline also encodes twice its limit before it cuts.
_SPARE_FACTOR = 3
_CHARACTERS_PER_TOKEN = 6


def shorten(prompt: str, tokenizer: Any, limit: int, clean: Callable[[str], str]) -> str:
    """A start of the prompt that has far more than `limit` tokens, or else all of it."""
    length = _CHARACTERS_PER_TOKEN * _SPARE_FACTOR * limit
    # Blanks and unknown letters can shrink to one token, so no fixed length would do.
    while length < len(prompt) and _count(tokenizer, clean(prompt[:length])) < _SPARE_FACTOR * limit:
        length *= 2
    return prompt[:length]


def is_cut(prompt: str, tokenizer: Any, limit: int, clean: Callable[[str], str]) -> bool:
    return _count(tokenizer, clean(shorten(prompt, tokenizer, limit, clean))) > limit


def _count(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text, verbose=False).input_ids)
