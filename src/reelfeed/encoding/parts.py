"""Which samples a part of a plan has."""

import dataclasses
import numbers
from typing import Any

import numpy as np

from reelfeed.cache.parts import MOST_PARTS, Job
from reelfeed.catalog import Catalog
from reelfeed.encoding.stage import OwnEncoder, Session
from reelfeed.errors import SettingsError
from reelfeed.families.sharing import audio_identity
from reelfeed.media import DECODE_VERSION, SOUND_VERSION
from reelfeed.planning import Plan
from reelfeed.planning.clips import Clips
from reelfeed.planning.clock import Ints

_SAMPLES_AT_ONCE = 1 << 20


def checked_part(part: Any) -> tuple[int, int]:
    is_pair = isinstance(part, tuple | list) and len(part) == 2
    if not (is_pair and all(isinstance(each, numbers.Integral) for each in part)):
        raise SettingsError(
            f"`part` must be a part's number and the number of parts, as (7, 500), not {part!r}."
        )
    if not 0 <= part[0] < part[1] <= MOST_PARTS:
        raise SettingsError(
            f"There is no `part` {part[0]} of {part[1]}. Parts count from 0, so the last of 500 is 499, and "
            f"there may be up to {MOST_PARTS:,}."
        )
    return int(part[0]), int(part[1])


def job_of(session: Session, plan: Plan, num_parts: int, planner: object) -> Job:
    """Parts belong together if their columns, and all that their keys depend on, are the same."""
    settings, encoder = session.settings, session.encoder
    model: list[object]
    if isinstance(encoder, OwnEncoder):
        model = [encoder.name, session.keeps_dtypes]
    else:
        model = [encoder.latent_identity(), encoder.text_identity(), encoder.spec.to_dict()]
        model += [audio_identity(encoder), SOUND_VERSION] if encoder.spec.audio else []
    stored = [settings.posterior, settings.cache_dtype, plan.settings.short, DECODE_VERSION]
    columns = [plan.columns_digest] if plan.column_types else []
    return Job.of(session.folder, num_parts, [plan.fingerprint, *model, *stored, planner, *columns])


def bounds_of(plan: Plan, part: int, num_parts: int) -> tuple[int, int]:
    """A stretch of samples with about as many pixels as any other. Whole numbers keep machines agreed."""
    media, offsets = plan.media_items()
    pixels = media.buckets.prod(1)

    def costs(start: int) -> Ints:
        if offsets is None:
            return np.asarray(pixels[media.bucket_ids[start : start + _SAMPLES_AT_ONCE]])
        edges = offsets[start : start + _SAMPLES_AT_ONCE + 1]
        return np.add.reduceat(pixels[media.bucket_ids[edges[0] : edges[-1]]], edges[:-1] - edges[0])

    starts = range(0, len(plan), _SAMPLES_AT_ONCE)
    before = np.cumsum([0, *(costs(start).sum() for start in starts)])

    def first_of(number: int) -> int:
        """A sample belongs to the part in which its middle lies."""
        target = int(before[-1]) * number // num_parts
        chunk = min(int(before.searchsorted(target, side="right")), len(starts)) - 1
        some = costs(starts[chunk])
        return starts[chunk] + int((before[chunk] + np.cumsum(some) - (some + 1) // 2).searchsorted(target))

    return first_of(part), first_of(part + 1)


def narrow_catalog(catalog: Catalog, rows: Ints) -> Catalog:
    """These rows, which rise."""
    return dataclasses.replace(catalog, table=catalog.chunks.take(rows), messages=None)


def narrow(plan: Plan, samples: slice, catalog: Catalog, rows: Ints, **changes: Any) -> Plan:
    """A stretch of a plan, over the `catalog` that has only these `rows` of its own."""
    clips = Clips(*(np.asarray(column[samples], np.int64) for column in plan.clips))
    return dataclasses.replace(
        plan,
        catalog=catalog,
        clips=clips._replace(row=rows.searchsorted(clips.row)),
        own_columns=plan.own_columns and plan.own_columns.take(np.arange(*samples.indices(len(plan)))),
        reasons=catalog.table["reason"],
        bucket_ids=plan.bucket_ids[samples],
        repeats=plan.repeats[samples],
        held_out=plan.held_out[samples],
        **changes,
    )
