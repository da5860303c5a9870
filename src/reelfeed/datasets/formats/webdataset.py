"""WebDataset and img2dataset: tar files whose members share a key, as `0001.jpg` and `0001.txt` do.

Members are read where they lie, so a tar must be uncompressed.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets import values
from reelfeed.datasets.dataset import Notes, RawDataset
from reelfeed.datasets.excluding import match_any, why_excluded
from reelfeed.datasets.files import BadFile, stem
from reelfeed.datasets.probes import MASK_PROBE, Prober
from reelfeed.datasets.records import SOURCE_OF, Contents, join_records, skip_where, with_columns
from reelfeed.datasets.rows import NO_TEXT
from reelfeed.datasets.splits import choose_rows, choose_split, names_given_split, set_aside
from reelfeed.datasets.tar_members import list_members
from reelfeed.datasets.tar_samples import IS_HALF, SPLIT, TAR_SCHEMA, VALUES, tar_records, text_extensions
from reelfeed.datasets.usage import list_some
from reelfeed.errors import SettingsError
from reelfeed.progress import progress_bar
from reelfeed.tables import gather_table, in_chunks, spill
from reelfeed.workers import Ranks

NAME = "webdataset"
SUMMARY = "uncompressed tar files"
ORDER = 110
OPTIONS = ("split", "caption_column")

_ROWS_AT_ONCE = 16384
_HALF = "Its key lacks a source or a target, while other keys have both. Add the missing one."


def recognise(dataset: RawDataset) -> bool:
    num_loose = sum(len(folder.media) for folder in dataset.folders) if dataset.is_folder else 0
    return len(dataset.files_of_type([".tar"])) > num_loose


def read(dataset: RawDataset) -> Contents:
    if not (tars := dataset.tars or dataset.files_of_type([".tar"])):
        raise BadFile(f"{dataset.location} is not a .tar file, and holds none.")
    try:
        wanted, others = choose_split(dataset, tars)
    except SettingsError:  # No tar is named for the split, but the samples may name it.
        first = _read_all(dataclasses.replace(dataset, notes=Notes()), tars[:1], by_key=True)
        if not _has_any(first, SPLIT):
            raise
        wanted, others = list(tars), []
    # img2dataset writes these beside each tar, and they repeat what is in it.
    dataset.mark_used(stem(tar) + ending for tar in tars for ending in (".parquet", "_stats.json"))
    parts = [set_aside(dataset, others)]
    for pattern in dataset.settings.exclude:  # A tar that is left out whole need not be read.
        is_named = match_any(pa.array(map(dataset.show, wanted), pa.string()), [pattern], dataset.root)[0]
        parts.append(
            dataset.records(list(itertools.compress(wanted, is_named)), reason=why_excluded(pattern))
        )
        wanted = list(itertools.compress(wanted, ~is_named))
    return Contents(join_records([read_tars(dataset, wanted), *parts]))


def read_tars(dataset: RawDataset, tars: Sequence[str], by_key: bool = True) -> pa.Table:
    """The records of all members, with their probes. In a scan by several ranks, all make this call.

    Without `by_key`, every image or video is a sample, even if it shares its key with another.
    """
    if not tars:
        return join_records([])
    records = _read_all(dataset, tars, by_key)
    has_pairs, has_splits = _has_any(records, SOURCE_OF), _has_any(records, SPLIT)
    if has_splits:
        splits = pc.unique(pa.chunked_array(pc.unique(chunk[SPLIT.name]) for chunk in in_chunks(records)))
        if has_splits := _json_chooses(dataset, tars, splits):
            why_aside = choose_rows(dataset, splits, is_chosen_already=False)

    def finish(chunk: pa.Table) -> pa.Table:
        if has_pairs:
            chunk = skip_where(chunk, chunk[IS_HALF.name], _HALF)
        if has_splits:
            aside = why_aside.take(pc.index_in(chunk[SPLIT.name], splits))
            is_sample = chunk[IS_HALF.name].is_valid()
            chunk = with_columns(
                chunk, reason=pc.coalesce(pc.if_else(is_sample, aside, NO_TEXT), chunk["reason"])
            )
        return chunk

    if has_pairs or has_splits:
        records = spill(map(finish, in_chunks(records)))
    empty = [field.name for field in (SOURCE_OF, MASK_PROBE) if not _has_any(records, field)]
    return records.drop_columns([SPLIT.name, IS_HALF.name, *empty])


def _json_chooses(dataset: RawDataset, tars: Sequence[str], splits: pa.Array) -> bool:
    """Only if `split` asks for what no tar's name gives. Runs of earlier releases have read whole tars."""
    if dataset.settings.split and not any(names_given_split(dataset, dataset.show(tar)) for tar in tars):
        return True
    if len(names := sorted(splits.drop_null().to_pylist())) > 1:
        remedy = "test that key with `where`" if dataset.settings.split else "pass `split`"
        dataset.warn(
            f"The samples' JSON names several splits, and all are read: {list_some(names)}. To keep to one, "
            f"{remedy}."
        )
    return False


def _has_any(records: pa.Table, field: pa.Field) -> bool:
    return bool(records[field.name].null_count < len(records))


def _read_all(dataset: RawDataset, tars: Sequence[str], by_key: bool) -> pa.Table:
    """Each rank takes a run of the tars, so that their results join up in the order of one process's."""
    ranks = dataset.ranks or Ranks()
    ranks.require_same(str(len(tars)), "numbers of tars")
    start, end = (-(-len(tars) * rank // ranks.world_size) for rank in (ranks.rank, ranks.rank + 1))
    own = dataclasses.replace(dataset, notes=Notes())
    records = spill(_read_each(own, tars[start:end], by_key))

    dataset.mark_used(tars)
    notes = own.notes.warnings, list(own.notes.honoured_options), own.notes.usage.as_lists()
    for warnings, options, usage in map(json.loads, ranks.gather(json.dumps(notes).encode())):
        for warning in warnings:
            dataset.warn(warning)
        dataset.honour(*options)
        for heading, given, used in usage:
            dataset.notes.usage.track(heading, given).used.update(used)
    return gather_table(ranks, records)


def _read_each(dataset: RawDataset, tars: Sequence[str], by_key: bool) -> Iterator[pa.Table]:
    """Small tars share a table, as each costs memory and time at every later step."""
    records: list[dict[str, Any]] = []
    with Prober(dataset.settings) as prober, progress_bar("Reading tars", len(tars)) as advance:
        endings = tuple(ending for some in values.file_endings(dataset.settings).values() for ending in some)
        listed = list_members(tars, text_extensions(dataset), endings, prober if dataset.ranks else None)
        for tar, members in zip(tars, listed, strict=True):
            records += tar_records(dataset, tar, members, by_key)
            if len(records) >= _ROWS_AT_ONCE:
                yield _as_table(records)
                records = []
            advance(1)
    yield _as_table(records)


def _as_table(records: list[dict[str, Any]]) -> pa.Table:
    own = values.from_samples([record.get(VALUES, {}) for record in records])
    return values.with_values(pa.Table.from_pylist(records, TAR_SCHEMA), own)
