"""The planner stream: one sample as the inputs of a Qwen2.5-VL model."""

import functools
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reelfeed.editing.messages import NO_DROPOUT, Dropout, Medium, Message, Text
from reelfeed.errors import SettingsError
from reelfeed.patches import grid_positions
from reelfeed.scheduling import derive_seeds
from reelfeed.scheduling.hashing import permutation
from reelfeed.settings import read_text

_log = logging.getLogger(__name__)

Template = Callable[[Sequence[Message], str], Sequence[tuple[Sequence[int], Medium | None, bool]]]

NO_LABEL = -100
_TOKEN_TYPES = {"image": 1, "video": 2}  # transformers' mm_token_type_ids; words are 0

MERGE_SIZE = 2  # The ViT merges squares of this many patches a side into one feature.

# The system turn of each task. Caches from before prompts were stored have counted their tokens with longer
# ones, so these must stay short, or those caches' packs would pass their budget.
_OTHER_TASKS = "default"
_DEFAULT_PROMPTS = {
    "t2i": "Make the image that is described.",
    "t2v": "Make the video that is described.",
    "i2i": "Change the image as asked.",
    "v2v": "Change the video as asked.",
    "r2v": "Make a video of the subjects shown.",
    "rv2v": "Change the video, using the references.",
    _OTHER_TASKS: "Follow the request.",
}
# In these tasks, the words of an answer have no loss.
_WORDLESS_TASKS = frozenset(
    {"t2i", "t2v", "i2i", "v2v", "r2v", "rv2v", "i2v", "iv2v", "v2v_trans", "i2v_trans"}
)
_MARKS = ("im_start", "vision_start", "vision_end", "image_pad", "video_pad")


class Span(NamedTuple):
    """A run of tokens: words and marks, or the placeholders of one media item."""

    token_ids: Sequence[int]
    medium: Medium | None = None
    has_loss: bool = False


class ChatTemplate:
    """Turns a sample's messages into the planner's tokens, as a chat in the form that Bernini uses.

    The chat has a system turn for the task, then turns of the user (texts and sources) and of the assistant
    (targets). Any function of messages and a task that returns triples of token ids, a `Medium` or None, and
    whether they have a loss, can stand in for a template.

    Args:
        tokenizer: That of a Qwen2.5-VL model, from `transformers` or `tokenizers`.
        system_prompts: The system turn of each task, with the key "default" for all tasks that it does not
            name. Tasks that it leaves open get reelfeed's own prompts. To go on training Bernini's planner,
            pass the prompts that it was trained with. Leaving this out logs a warning, and `{}` does not.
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
        self._system_prompts = dict(system_prompts or {})
        if system_prompts is None:
            _warn_of_default_prompts("No `system_prompts` are given")

    def system_prompt(self, task: str) -> str:
        """The words of a task's system turn."""
        is_given = self._system_prompts.keys() & {task, _OTHER_TASKS}
        prompts = self._system_prompts if is_given else _DEFAULT_PROMPTS
        return prompts[task if task in prompts else _OTHER_TASKS]

    def __call__(self, messages: Sequence[Message], task: str) -> list[Span]:
        spans = self._turn("system", [Text(self.system_prompt(task))], False)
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


def read_system_prompts(path: str | None, tasks: Sequence[str], warn: bool) -> dict[str, str]:
    """The prompts in the file that `system_prompts` names. It warns if they leave any of these tasks open."""
    prompts = {}
    if path is not None:
        form = 'Write {"v2v": "its prompt", "default": "the prompt of all other tasks"}.'
        try:
            prompts = json.loads(read_text(path, "system_prompts"))
        except (json.JSONDecodeError, RecursionError) as error:
            raise SettingsError(f"`system_prompts` {path} is not valid JSON ({error}). {form}") from error
        if not isinstance(prompts, dict):
            raise SettingsError(f"`system_prompts` {path} does not hold a JSON object. {form}")
        for task, prompt in prompts.items():
            if not isinstance(prompt, str):
                raise SettingsError(f"In `system_prompts` {path}, the prompt of {task!r} is not text. {form}")
        prompts = {task.strip().lower(): prompt for task, prompt in prompts.items()}  # as datasets' tasks are
    if warn and (open_tasks := ", ".join(task for task in tasks if task not in prompts)):
        if _OTHER_TASKS not in prompts:
            _warn_of_default_prompts(f"No `system_prompts` are given for {open_tasks}")
        elif unused := ", ".join(sorted(prompts.keys() - {*tasks, _OTHER_TASKS})):  # One may be misspelt.
            _log.warning(
                "`system_prompts` has %s, which no sample has, and %s get its default.", unused, open_tasks
            )
    return prompts


def _warn_of_default_prompts(cause: str) -> None:
    _log.warning(
        "%s, so the planner's chats open with reelfeed's own system prompts. Bernini's planner was trained "
        "with others: to go on training it, pass those as `system_prompts`.",
        cause,
    )


def merged_grid(item: Medium) -> tuple[int, int, int]:
    """A media item's features along time, height and width."""
    grid = item.feature_grid
    if grid is None or len(grid) != 3 or min(grid) < 1 or grid[1] % MERGE_SIZE or grid[2] % MERGE_SIZE:
        raise SettingsError(f"A media item's feature_grid must be (t, h, w) with h and w even, not {grid}.")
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


def build_planner_stream(
    messages: Sequence[Message],
    template: Template,
    *,
    task: str,
    seed: int = 0,
    dropout: Dropout = NO_DROPOUT,
    mask_ratio: float = 1.0,
    tokens_per_second: float = 2,
    position_function: Callable[..., Any] | None = None,
) -> dict[str, Tensor]:
    """A sample's L tokens, with a placeholder for each ViT feature. All that is random comes from `seed`.

    Args:
        messages: The sample. Each `Medium` needs its `features` and `feature_grid`.
        template: A `ChatTemplate`, or a function that stands in for one.
        task: The sample's task, such as "v2v", which chooses the system turn.
        seed: The seed that picks the masked features.
        dropout: The kinds of source, and whether the text, to leave out.
        mask_ratio: The share of the targets' features that the planner is to predict, rounded up.
        tokens_per_second: The step of a video's time positions, from the model's vision config.
        position_function: Replaces the rule for positions. It is called as transformers' `get_rope_index`.

    Returns:
        These tensors.

        - `planner_ids` and `planner_labels` (L,): a label is the next token, or -100 where there is no loss.
        - `planner_features` (placeholders, D), in order. `planner_is_source` and `planner_is_target`, bool
          (L,), say where they go, and `planner_is_masked` which are to be predicted.
        - `planner_blocks` (L,) and `planner_cu_seqlens` (2,): the input of `planner_attention_mask`.
        - `planner_positions` (3, L): M-RoPE ids.
    """
    if not 0 <= mask_ratio <= 1:
        raise SettingsError(f"`mask_ratio` must be from 0 to 1, not {mask_ratio!r}.")
    spans = [Span(*span) for span in template(dropout.apply(messages), task)]
    lengths = torch.tensor([len(span.token_ids) for span in spans], dtype=torch.int64)

    def per_token(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64).repeat_interleave(lengths)

    ids = torch.tensor([token for span in spans for token in span.token_ids], dtype=torch.int64)
    token_types = per_token([_TOKEN_TYPES[span.medium.kind] if span.medium else 0 for span in spans])
    are_targets = [bool(span.medium and span.medium.is_target) for span in spans]
    blocks = per_token(
        [number * own for number, own in zip(itertools.accumulate(are_targets), are_targets, strict=True)]
    )
    labels = torch.full_like(ids, NO_LABEL)
    has_loss = per_token([span.has_loss and not span.medium for span in spans]).bool()
    labels[:-1] = torch.where(has_loss, ids, NO_LABEL)[1:]

    if position_function is None:
        positions = _mrope_positions(spans, tokens_per_second)
    else:
        grids = {f"{kind}_grid_thw": _grids_of(spans, kind) for kind in _TOKEN_TYPES}
        positions = position_function(ids[None], mm_token_type_ids=token_types[None], **grids)[0][:, 0]
    features = [_features(span) for span in spans if span.medium]
    return {
        "planner_ids": ids,
        "planner_labels": labels,
        "planner_positions": positions,
        "planner_features": torch.cat(features) if features else torch.empty(0, 0),
        "planner_is_source": (token_types > 0) & (blocks == 0),
        "planner_is_target": blocks > 0,
        "planner_is_masked": _choose_masked(blocks > 0, mask_ratio, seed),
        "planner_blocks": blocks,
        "planner_cu_seqlens": torch.tensor([0, len(ids)], dtype=torch.int32),
    }


def planner_attention_mask(stream: Mapping[str, Any]) -> Tensor:
    """Bool (L, L), on the stream's device: whether the token of a row sees that of a column.

    Every token sees the words and sources up to itself. A target's placeholders are seen only by one another,
    in both directions. In a loader's batch, no token sees another sample.

    Args:
        stream: What `build_planner_stream` returned, or a batch that has a planner stream.
    """
    blocks: Tensor = stream["planner_blocks"]
    samples = torch.repeat_interleave(stream["planner_cu_seqlens"].diff().long(), output_size=len(blocks))
    places = torch.arange(len(blocks), device=blocks.device)
    sees = torch.where(blocks == 0, places[:, None] >= places, blocks[:, None] == blocks)
    return sees & (samples[:, None] == samples)


def _mrope_positions(spans: Sequence[Span], tokens_per_second: float) -> Tensor:
    parts, start = [torch.empty(3, 0, dtype=torch.int64)], 0
    for span in spans:
        if span.medium:
            part = grid_positions(merged_grid(span.medium)).T.clone()
            if span.medium.kind == "video":
                part[0] = (part[0] * tokens_per_second).long()
        else:
            part = torch.arange(len(span.token_ids)).expand(3, -1)
        if part.numel():
            parts.append(part + start)
            start += int(part.max()) + 1
    return torch.cat(parts, dim=1)


def _grids_of(spans: Sequence[Span], kind: str) -> Tensor | None:
    grids = [span.medium.feature_grid for span in spans if span.medium and span.medium.kind == kind]
    return torch.tensor(grids) if grids else None


def _features(span: Span) -> Tensor:
    features = span.medium.features if span.medium else None
    if features is None or features.ndim != 2 or len(features) != len(span.token_ids):
        found = None if features is None else tuple(features.shape)
        raise SettingsError(
            f"A media item has {len(span.token_ids)} placeholders, and its features have the shape {found}. "
            "Give features of the shape (t * h * w / 4, D) for its feature_grid."
        )
    return features


def _choose_masked(is_target: Tensor, ratio: float, seed: int) -> Tensor:
    places = is_target.nonzero()[:, 0]
    order = permutation(derive_seeds(seed, "planner_mask"), len(places))
    is_masked = torch.zeros_like(is_target)
    is_masked[places[order[: math.ceil(ratio * len(places))]]] = True
    return is_masked
