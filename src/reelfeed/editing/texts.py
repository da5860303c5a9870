"""The field of texts, for a family whose text encoder sees the sources."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelfeed import media
from reelfeed.cache.keys import Keys, distinct_keys, make_keys
from reelfeed.editing.plan import EditingPlan
from reelfeed.encoding.decoding import DecodeGroups, decode_ahead
from reelfeed.encoding.fields import Texts
from reelfeed.encoding.files import file_identities
from reelfeed.encoding.stage import Places, Session
from reelfeed.scheduling.blocks import join_ranges

_DECODE_WORKERS = 2  # The text encoder takes far longer over an image than they do.


class SourceTexts(Texts):
    """Every text that dropout can leave. The encoder sees each source as it is cropped for the VAE.

    A sample has its captions and then the empty one, first with its sources and then without. Those without
    have the keys of plain texts, so that samples share them.
    """

    def __init__(self, session: Session, plan: EditingPlan) -> None:
        super().__init__(session, plan)
        self._editing, starts = plan, super().offsets()
        assert starts is not None
        counts = np.diff(starts) + 1
        self._offsets = np.append(0, np.cumsum(2 * counts))
        with_empty = np.insert(self._text_ids[:-1], starts[1:], self._text_ids[-1])
        firsts = (starts[:-1] + np.arange(len(plan))).astype(np.int32)
        twice = join_ranges(firsts.repeat(2), counts.astype(np.int32).repeat(2))
        self._text_ids = np.append(with_empty[twice], self._text_ids[-1])
        # For each entry, the sample whose sources it sees, or -1.
        has_sources = np.logical_or.reduceat(~plan.is_target, plan.media_offsets[:-1])
        owners = np.column_stack([np.where(has_sources, np.arange(len(plan)), -1), np.full(len(plan), -1)])
        self._owners = np.append(owners.ravel().repeat(counts.repeat(2)), -1)

    def offsets(self) -> NDArray[np.int64]:
        return self._offsets

    def keys(self) -> Keys:
        keys, table, seeing = super().keys(), self._editing.media, np.flatnonzero(self._owners >= 0)
        sizes = table.buckets[table.bucket_ids].astype("<i8", order="C").view(np.uint8)
        pictures = np.hstack([file_identities(table.catalog.table, "content_hash")[table.clips.row], sizes])
        shared = {
            "entry": "text with sources",
            "decode_version": media.DECODE_VERSION,
            "background": table.settings.background,
        }
        keys[seeing] = make_keys(
            shared,
            (keys[each].tobytes() + pictures[self._sources(self._owners[each])].tobytes() for each in seeing),
        )
        self.num_distinct = len(distinct_keys(keys)[0])
        return keys

    def _sources(self, sample_id: int) -> Places:
        start, stop = self._editing.media_offsets[sample_id : sample_id + 2]
        return np.asarray(start + np.flatnonzero(~self._editing.is_target[start:stop]))

    def _encode(self, encoder: Any, places: Places) -> Iterator[Any]:
        """An entry whose source fails to decode gives the reason."""
        table, owners = self._editing.media, self._owners[places]
        runs = np.split(places, np.flatnonzero(np.diff(owners)) + 1)
        sources = [
            self._sources(owner) if owner >= 0 else places[:0] for owner, _ in itertools.groupby(owners)
        ]
        ids = np.concatenate(sources)
        groups = DecodeGroups(ids, np.arange(len(ids) + 1), table.buckets[table.bucket_ids[ids]].prod(1))
        with contextlib.closing(decode_ahead(table, groups, _DECODE_WORKERS, pin_memory=False)) as decoded:
            for run, own in zip(runs, sources, strict=True):
                images = list(itertools.islice(decoded, len(own)))
                if failed := [each for each in images if each.pixels is None]:
                    path = table.files(failed[0].clip_id, "path")[0][0]
                    yield from [f"Its source {path} is unusable. {failed[0].reason}"] * len(run)
                    continue
                pixels = [each.pixels[0] for each in images if each.pixels is not None]
                seeing: Any = functools.partial(encoder, sources=pixels)
                yield from super()._encode(seeing, run)
