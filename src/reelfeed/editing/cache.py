"""How a cache holds editing samples, and what the loader knows of them before it reads any.

The manifest's `extras["context"]` has a version and the tasks' names.

- For each media item: the slot `latents`, and the columns `segment_grids` (patches along each axis),
  `segment_is_target` and `segment_is_video`.
- For each caption: the slot `texts`.
- For each sample: the column `task_ids`, and the slot `masks` (of its primary target) if any has one.

For a family that edits images in its own way, the extras say `is_stacked`. If its text encoder sees the
sources, the version is 3, they say `texts_see_sources`, and `texts` is laid out as `SourceTexts` describes.

With a planner stream, the extras give `tokens_per_second` and, from version 2, each task's
`system_prompts`. There are also:

- For each media item: the slot `features`, the ViT's output as (t, h / 2, w / 2, D).
- For each caption: the slot `scripts`, the order of texts and media as `write_script` gives it.
- For each sample: the column `planner_tokens`, the stream's length under each numbered `Dropout`.
- Once: the slot `tokenizer`, as JSON.
"""

import functools
import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from reelfeed.cache import Cache
from reelfeed.cache.dataset import EDITING_KEY
from reelfeed.editing.messages import NUM_DROPOUTS, Dropout, Medium, Message, Text, draw_dropouts
from reelfeed.editing.plan import digest_layouts, workload_by_tokens
from reelfeed.errors import SettingsError, require_known_version
from reelfeed.loading.reader import choose_variants
from reelfeed.scheduling import Workload

FORMAT_VERSION = 3  # A cache is written in the lowest version that can hold it.

# A planner stream is scheduled at the next multiple of this, so that captions' lengths make few buckets.
_PLANNER_GRAIN = 16


class EditingIndex:
    """A cache of plain samples serves too: each is a target with no source."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.grids: NDArray[np.integer]
        self.extras = extras = cache.extras.get(EDITING_KEY, {})
        self.is_stacked = bool(extras.get("is_stacked"))
        self.texts_see_sources = bool(extras.get("texts_see_sources"))
        if cache.is_editing:
            require_known_version(repr(cache), extras["version"], FORMAT_VERSION)
            self._tasks, self._task_ids = extras["tasks"], cache.arrays["task_ids"]
            self.grids, self.is_target, self.is_video = (
                cache.arrays[f"segment_{name}"] for name in ("grids", "is_target", "is_video")
            )
        elif cache.valid_frames is not None:
            raise SettingsError(
                f"{cache!r} has padded clips, which do not mix with sources. Plan it with `short='skip'`."
            )
        else:
            assert cache.spec is not None
            sizes = np.stack(cache.spec.latent_shape(*cache.buckets.T)[1:], axis=1)
            self.grids = (sizes // cache.spec.patch).astype(np.int32)[cache.bucket_ids]
            self.is_target, self.is_video = (
                np.ones(len(cache), bool),
                (cache.buckets[:, 0] > 1)[cache.bucket_ids],
            )
            self._tasks, self._task_ids = ["t2i", "t2v"], self.is_video

    def task(self, sample_id: int) -> str:
        return str(self._tasks[int(self._task_ids[sample_id])])

    def media_of(self, sample_id: int) -> range:
        """Places in the columns, and in the slots, that have a row for each media item."""
        return range(*self.cache.slots["latents"].start([sample_id, sample_id + 1]))

    def find_source_text(self, sample_id: int, seed: int, dropout: Dropout) -> int:
        """The entry of a visit's text, in a cache whose texts see the sources."""
        entries = self.cache.slots["texts"].of(sample_id).reshape(2, -1)[int(dropout.images)]
        [variant] = choose_variants(np.array([seed]), np.array([len(entries) - 1]))
        return int(entries[-1 if dropout.text else variant])

    def workload(
        self,
        split: str,
        rates: Sequence[float],
        max_latent_frames: int | None,
        has_planner: bool,
        is_stacked: bool = False,
    ) -> Workload:
        """A visit's bucket holds the tokens that its dropout leaves, so that packs fill and ranks balance."""
        time, rows, columns = self.grids.astype(np.int64).T
        tokens = np.minimum(time, max_latent_frames or time) * rows * columns
        starts = self.cache.slots["latents"].start(np.arange(len(self.cache)))
        # Text takes no place among the denoiser's tokens.
        rates = (rates[0] * has_planner, *rates[1:])

        cases, layouts = [], []
        for number in range(NUM_DROPOUTS if any(rates) else 1):
            dropout = Dropout.numbered(number)
            is_dropped = ~self.is_target & np.where(self.is_video, dropout.videos, dropout.images)
            cases.append(np.add.reduceat(tokens * ~is_dropped, starts))
            if is_stacked:
                layouts.append(digest_layouts(self.grids, ~self.is_target & ~is_dropped, starts))
            if has_planner:
                cases[-1] += (
                    -(-self.cache.arrays["planner_tokens"][:, number] // _PLANNER_GRAIN) * _PLANNER_GRAIN
                )
        draw_cases = functools.partial(draw_dropouts, rates=rates) if any(rates) else None
        by_case = np.stack(layouts, axis=1) if is_stacked else None
        return workload_by_tokens(self.cache, split, np.stack(cases, axis=1), draw_cases, by_case)


def write_script(messages: Sequence[Message]) -> bytes:
    """A JSON list: [text, is_target] for a text, and null for a media item."""
    return json.dumps(
        [[each.text, each.is_target] if isinstance(each, Text) else None for each in messages]
    ).encode()


def read_script(script: bytes, media: Sequence[Medium | None]) -> list[Message]:
    """A media item that is None is left out."""
    remaining = iter(media)
    messages = [Text(item[0], is_target=item[1]) if item else next(remaining) for item in json.loads(script)]
    return [message for message in messages if message is not None]
