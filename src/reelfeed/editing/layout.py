"""How a cache holds these samples. Its manifest's `extras["context"]` has a version and the tasks' names.

- For each medium: the slot `latents`, and the columns `segment_grids` (patches along each axis),
  `segment_is_target` and `segment_is_video`.
- For each caption: the slot `texts`.
- For each sample: the column `task_ids`, and the slot `masks` (of its first target) if any has one.

With a planner stream, the extras give `tokens_per_second`, and there are also:

- For each medium: the slot `features`, the ViT's output as (t, h / 2, w / 2, D).
- For each caption: the slot `scripts`, the order of texts and media as `write_script` gives it.
- For each sample: the column `planner_tokens`, the stream's length under each numbered `Dropout`.
- Once: the slot `tokenizer`, as JSON.
"""

import json
from collections.abc import Sequence

from reelfeed.editing.messages import Medium, Message, Text

FORMAT_VERSION = 1


def write_script(messages: Sequence[Message]) -> bytes:
    """A JSON list: [text, is_target] for a text, and null for a medium."""
    return json.dumps(
        [[each.text, each.is_target] if isinstance(each, Text) else None for each in messages]
    ).encode()


def read_script(script: bytes, media: Sequence[Medium | None]) -> list[Message]:
    """A medium that is None is left out."""
    remaining = iter(media)
    messages = [Text(item[0], is_target=item[1]) if item else next(remaining) for item in json.loads(script)]
    return [message for message in messages if message is not None]
