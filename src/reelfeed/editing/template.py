"""The planner's chat: a system turn for the task, then turns of the user and of the assistant."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reelfeed.editing.messages import Medium, Message, Text
from reelfeed.errors import SettingsError

MERGE_SIZE = 2  # The ViT merges squares of this many patches a side into one feature.

# Bernini's planner is trained with these system turns, and with no loss on words in these tasks.
_SPECIALTIES = {
    "t2i": "text-to-image generation",
    "t2v": "text-to-video generation",
    "i2i": "image editing",
    "v2v": "video editing",
    "r2v": "subject-to-video generation",
    "rv2v": "video editing with reference",
}
_SYSTEM_PROMPTS = {
    task: f"You are a helpful assistant specialized in {what}." for task, what in _SPECIALTIES.items()
}
_DEFAULT_PROMPT = "You are a helpful assistant."
_WORDLESS_TASKS = frozenset({*_SPECIALTIES, "i2v", "iv2v", "v2v_trans", "i2v_trans"})
_MARKS = ("im_start", "vision_start", "vision_end", "image_pad", "video_pad")


class Span(NamedTuple):
    """A run of tokens: words and marks, or the placeholders of one medium."""

    token_ids: Sequence[int]
    medium: Medium | None = None
    has_loss: bool = False


class ChatTemplate:
    """Bernini's template, over a Qwen2.5-VL tokenizer from `transformers` or `tokenizers`.

    `system_prompts` replaces the system turn of the tasks that it names. Any function of messages and a task
    that returns (token ids, medium or None, has loss) triples can stand in for a template.
    """

    def __init__(self, tokenizer: Any, system_prompts: Mapping[str, str] | None = None) -> None:
        from tokenizers import Tokenizer

        own = Tokenizer.from_str(getattr(tokenizer, "backend_tokenizer", tokenizer).to_str())
        own.no_padding()
        own.no_truncation()
        own.encode_special_tokens = True  # A caption that spells <|image_pad|> stays text.
        self._marks: dict[str, int] = {}
        for name in _MARKS:
            if (token_id := own.token_to_id(f"<|{name}|>")) is None:
                raise SettingsError(f"The tokenizer has no token <|{name}|>. Use that of a Qwen2.5-VL model.")
            self._marks[name] = token_id
        self._encode = functools.lru_cache(256)(lambda text: own.encode(text, add_special_tokens=False).ids)
        self._system_prompts = {**_SYSTEM_PROMPTS, **(system_prompts or {})}

    def __call__(self, messages: Sequence[Message], task: str) -> list[Span]:
        spans = self._turn("system", [Text(self._system_prompts.get(task, _DEFAULT_PROMPT))], False)
        for is_answer, turn in itertools.groupby(messages, lambda message: message.is_target):
            has_loss = is_answer and task not in _WORDLESS_TASKS
            spans += self._turn("assistant" if is_answer else "user", list(turn), has_loss)
        return spans

    def _turn(self, role: str, messages: Sequence[Message], has_loss: bool) -> list[Span]:
        """A turn is opened and never closed. One with nothing in it is left out."""
        spans = []
        for part in _parts(messages):
            if isinstance(part, str):
                spans.append(Span(self._encode(part), None, has_loss))
                continue
            spans += [
                Span([self._marks["vision_start"]], None, has_loss),
                Span([self._marks[f"{part.kind}_pad"]] * math.prod(merged_grid(part)), part),
                Span([self._marks["vision_end"]], None, has_loss),
            ]
        return spans and [Span([self._marks["im_start"], *self._encode(f"{role}\n")], None, has_loss), *spans]


def merged_grid(medium: Medium) -> tuple[int, int, int]:
    """A medium's features along time, height and width."""
    grid = medium.feature_grid
    if grid is None or len(grid) != 3 or min(grid) < 1 or grid[1] % MERGE_SIZE or grid[2] % MERGE_SIZE:
        raise SettingsError(f"A medium's feature_grid must be (t, h, w) with h and w even, not {grid}.")
    return int(grid[0]), int(grid[1]) // MERGE_SIZE, int(grid[2]) // MERGE_SIZE


def _parts(messages: Sequence[Message]) -> Iterator[str | Medium]:
    """Neighbouring texts are tokenised as one, and the turn has no space at either end."""
    parts: list[str | Medium] = [""]
    for message in messages:
        if isinstance(message, Text):
            parts[-1] = f"{parts[-1]}{message.text}"
        else:
            parts += [message, ""]
    parts[0] = str(parts[0]).lstrip()
    parts[-1] = str(parts[-1]).rstrip()
    return (part for part in parts if part != "")
