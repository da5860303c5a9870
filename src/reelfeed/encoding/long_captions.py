"""Telling the user of captions whose ends the text encoder does not read."""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc
import xxhash

from reelfeed import storage
from reelfeed.families import Model
from reelfeed.families.runtime.captions import is_cut
from reelfeed.planning import Plan
from reelfeed.workers import Ranks, find_rank

_FILES_NAMED = 3
_SPECIAL_TOKENS = 4
_TEXTS_PER_MEMO = 10_000

_log = logging.getLogger(__name__)


def warn_of_long_captions(model: Model, plan: Plan, ranks: Ranks) -> None:
    """All ranks call this, and share the counting. Captions that the cache has already count too."""
    if model.text_limit is None:
        return
    limit, by_sample = model.text_limit[1], plan.column("captions")
    captions = pc.list_flatten(by_sample)
    # A token takes a byte at least.
    suspects = pc.unique(captions.filter(pc.greater(pc.binary_length(captions), limit - _SPECIAL_TOKENS)))
    if not len(suspects):
        return
    starts = range(0, len(suspects), _TEXTS_PER_MEMO)[ranks.rank :: ranks.world_size]
    own = [
        start + place
        for start in starts
        for place in _find_cut(model, suspects.slice(start, _TEXTS_PER_MEMO).to_pylist())
    ]
    cut = suspects.take(np.frombuffer(b"".join(ranks.gather(np.array(own, np.int64).tobytes())), np.int64))
    if len(cut) and ranks.rank == 0:
        samples = pc.list_parent_indices(by_sample).filter(pc.is_in(captions, cut))
        paths = pc.unique(plan.files(samples.to_numpy(), "path")["path"])
        _log.warning(
            "Warning: %s longer than the %d tokens that %s reads, and the rest is ignored: see %s%s. Put "
            "what matters first, or shorten them.",
            "1 caption is" if len(cut) == 1 else f"{len(cut):,} captions are",
            limit,
            model.family,
            ", ".join(map(repr, paths[:_FILES_NAMED].to_pylist())),
            f" and {len(paths) - _FILES_NAMED:,} more" if len(paths) > _FILES_NAMED else "",
        )


def warn_of_long_prompts(model: Model, prompts: Iterable[str]) -> None:
    if model.text_limit is None or find_rank()[0]:
        return
    limit = model.text_limit[1]
    suspects = [
        prompt for prompt in prompts if len(prompt.encode(errors="replace")) > limit - _SPECIAL_TOKENS
    ]
    for place in _find_cut(model, suspects) if suspects else ():
        _log.warning(
            "Warning: only the first %d tokens are read of the prompt that begins %r. Shorten it.",
            limit,
            suspects[place][:40],
        )


@contextlib.contextmanager
def libraries_quiet() -> Iterator[None]:
    """Some pipelines print the end of every caption that they cut, which the one warning above replaces."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("diffusers", "transformers"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _find_cut(model: Model, texts: list[str]) -> list[int]:
    """Their places. They are remembered, so that a run with nothing to encode loads no tokenizer."""
    assert model.text_limit is not None
    name, limit = model.text_limit

    def find() -> bytes:
        import torch

        from reelfeed.families.runtime.components import load_components

        tokenizer = load_components(model.checkpoint, [name], "cpu", torch.float32)[name]
        places = [
            place for place, text in enumerate(texts) if is_cut(text, tokenizer, limit, model._clean_text)
        ]
        return json.dumps(places).encode()

    key = (model.text_identity(), model.text_limit, xxhash.xxh3_128_hexdigest(json.dumps(texts).encode()))
    return list(json.loads(storage.disk_cached("long-captions", key, find)))
