"""`where` and `columns` for every format: values from files beside the media, and the test of the records."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.datasets import values
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, extension, fold, map_reads, unopened
from reelfeed.datasets.filters import IS_TESTED, MEASURED, Filter, is_named, why_left_out
from reelfeed.datasets.listed import fold_all, text_column, without
from reelfeed.datasets.lookups import index_in
from reelfeed.datasets.records import CLIP_EDITS, SOURCE_OF, skip_where
from reelfeed.datasets.rows import NO_TEXT, Rows, join_variants
from reelfeed.datasets.sidecars import without_extension
from reelfeed.datasets.usage import COLUMNS, JSON_KEYS
from reelfeed.errors import SettingsError
from reelfeed.settings import suggest, warn_on_rank0
from reelfeed.tables import TableChunks, constant, in_pieces, map_chunks, spill

_WHERE_ELSE = "If it is in a table, pass that table as DATA."


def choose_by_values(dataset: RawDataset, records: pa.Table) -> pa.Table:
    """Completes the records' values, and leaves out what `where` rules out before any file is probed."""
    settings = dataset.settings
    if not (settings.where or settings.columns):
        return records
    is_sample = records["reason"].is_null().to_numpy()
    if SOURCE_OF.name in records.column_names:
        is_sample = is_sample & records[SOURCE_OF.name].is_null().to_numpy()
    is_open = bool(settings.where) and _untested(records, is_sample).any()
    if is_open or not values.keys_with_values(records) >= set(settings.column_keys.values()):
        records = _read_sidecars(dataset, records, is_sample)
    if not is_sample.any():  # Its files' reasons say more than a missing column would.
        return records

    given = (dataset.notes.usage.track(heading).given for heading in (COLUMNS, JSON_KEYS))
    known = sorted(values.keys_with_values(records).union(*given, MEASURED))
    for key in settings.column_keys.values():
        if key not in known:
            raise SettingsError(
                f"`columns`: this dataset has no column or JSON key {key!r}, and no file such as "
                f"NAME.{key}.npy beside its media. {suggest(key, known)} {_WHERE_ELSE}"
            )
    if settings.where and is_open:
        Filter(settings.where, known, "this dataset").require(known, _WHERE_ELSE)
        records = apply_where(records, settings.where, is_sample, known)
    return records


def warn_of_untested_captions(where: str | None, records: pa.Table, edited: pa.Table) -> None:
    """A scan has no clips yet, and a table's rows are tested before any edit."""
    if not (where and is_named("caption", where)) or edited is records:
        return
    is_missed = False
    if CLIP_EDITS.name in edited.column_names:
        captions = pc.struct_field(pc.list_flatten(edited[CLIP_EDITS.name]), "captions")
        is_missed = captions.null_count < len(captions)
    if not is_missed and (IS_TESTED in records.column_names or "caption" in values.keys_with_values(records)):
        before, after = (map_chunks(join_variants, each["captions"]) for each in (records, edited))
        is_missed = not before.equals(after)
    if is_missed:
        warn_on_rank0(
            "`where` tests the files' own captions, and misses those that `edits` gives to clips or to a "
            "table's rows. To test those, use the plan's filter, or give `where` with a saved plan as DATA."
        )


def apply_where(
    records: pa.Table,
    where: str,
    is_sample: NDArray[np.bool_],
    known: Sequence[str] = (),
    measure: Callable[[str], pa.Array | None] = lambda key: None,
) -> pa.Table:
    """Tests the samples that are not tested yet. Those that need what `measure` cannot give stay open."""
    if not (is_open := _untested(records, is_sample)).any():
        return records
    own = values.keys_with_values(records)
    test = Filter(where, sorted({*known, *own}), "this dataset")
    blank = constant(NO_TEXT, len(records))
    measured = {key: measure(key) for key in test.keys if key in MEASURED and key not in own}
    columns = {
        key: _joined(values.forms_of(records, key), blank) if key in own else blank for key in test.keys
    } | {key: column for key, column in measured.items() if column is not None}
    verdicts, unreadable = test.run(Rows("", pa.table(columns), np.zeros(len(records), np.int64)))
    is_final = all(column is not None for column in measured.values())
    failed = pc.and_(pc.invert(verdicts.fill_null(not is_final)), is_open)
    reasons = why_left_out(failed, unreadable, where)
    is_tested = pa.array(~is_open | is_final | verdicts.is_valid().to_numpy(zero_copy_only=False))
    records = records.select([name for name in records.column_names if name != IS_TESTED])
    return skip_where(records, failed, reasons).append_column(IS_TESTED, is_tested)


def _untested(records: pa.Table, is_sample: NDArray[np.bool_]) -> NDArray[np.bool_]:
    if IS_TESTED not in records.column_names:
        return is_sample
    return np.asarray(is_sample & ~records[IS_TESTED].fill_null(False).to_numpy())


def _joined(forms: dict[str, pa.ChunkedArray], blank: pa.ChunkedArray) -> pa.Array:
    """One column for a filter, which reads text as numbers where it needs to. Stray arrays are blank."""
    plain = {form: each for form, each in forms.items() if form != values.ERROR and values.ARRAY not in form}
    if len(plain) < 2:
        return next(iter((plain or forms).values()), blank)

    def join(*columns: pa.Array) -> pa.Array:
        as_text = (join_variants(each) if pa.types.is_list(each.type) else each for each in columns)
        return pc.coalesce(*(each.cast(pa.string()) for each in as_text))

    return map_chunks(join, *plain.values())


def _read_sidecars(dataset: RawDataset, records: pa.Table, is_sample: NDArray[np.bool_]) -> pa.Table:
    """For the keys that the format did not give: `a.json` beside `a.jpg`, and files such as `a.pose.npy`."""
    settings, given = dataset.settings, values.keys_with_values(records)
    endings = {key: some for key, some in values.file_endings(settings).items() if key not in given}
    wanted = dict.fromkeys([".json", *(ending for some in endings.values() for ending in some)])
    found = {ending: beside for ending in wanted if (beside := _find_beside(dataset, records, ending))}
    if not found:
        return records
    is_skipped = records["reason"].is_valid().to_numpy()
    for files, places in found.values():  # A skipped file's reason accounts for what lies beside it.
        dataset.mark_used(files.take(places[is_skipped & (places >= 0)])[0].to_pylist())

    def read_file(location: str) -> Any:
        dataset.mark_used([location])
        try:
            is_small = storage.is_remote(location) or storage.size_bytes(location) <= values.MAX_VALUE_BYTES
            data = storage.read_bytes(location) if is_small else None
        except OSError as error:
            if not isinstance(blamed := unopened(dataset.show(location), error), BadFile):
                raise blamed from error
            return blamed
        return values.parse_file(data, dataset.show(location), settings.encoding)

    def read_json(location: str) -> dict[str, Any] | BadFile:
        try:
            return values.pick(dataset.read_json(location), settings.where, endings)
        except BadFile as error:
            return error

    def read_all(read: Callable[[str], Any], ending: str, rows: NDArray[np.int64]) -> Iterator[Any]:
        """For those of the rows that have such a file: the row, and what the file gives."""
        if ending in found:
            files, places = found[ending]
            rows = rows[places[rows] >= 0]
            yield from zip(
                rows.tolist(), map_reads(read, files.take(places[rows])[0].to_pylist()), strict=True
            )

    def read_chunk(all_rows: NDArray[np.int64]) -> pa.Table:
        samples: dict[int, dict[str, Any]] = {row: {} for row in all_rows.tolist()}
        rows, errors = all_rows[is_sample[all_rows]], {}
        for row, own in read_all(read_json, ".json", rows):
            if isinstance(own, BadFile):
                errors[row] = str(own)
            else:
                samples[row] = {key: value for key, value in own.items() if key not in given}
        for key, ending in ((key, ending) for key, some in endings.items() for ending in some):
            if ending in found:
                lacking = np.array([row for row in rows.tolist() if key not in samples[row]], np.int64)
                for row, value in read_all(read_file, ending, lacking):
                    samples[row][key] = value
        reasons = pa.array(map(errors.get, samples), pa.string())
        return pa.table({"reason": reasons} | values.from_samples(list(samples.values())))

    table = spill(map(read_chunk, in_pieces(np.arange(len(records)))))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    reasons = columns.pop("reason")
    return values.with_values(skip_where(records, reasons.is_valid(), reasons), columns)


def _find_beside(
    dataset: RawDataset, records: pa.Table, ending: str
) -> tuple[TableChunks, NDArray[np.int64]] | None:
    """The files with this ending, and each record's place among them or -1. None if no record has one."""
    files = text_column(
        folder.locate(name)
        for folder in dataset.tree.listed()
        for name in folder.files_of_type([extension(f"a{ending}")])
        if fold(name).endswith(ending)
    )
    if not len(files):
        return None
    owners, places = without(f"(?i){re.escape(ending)}$", files), np.full(len(records), -1)
    names = records["location"], without_extension(records["location"])
    for each in names:
        places = np.where(places < 0, index_in(each, owners), places)
    for each in names if (places < 0).any() else ():  # A name as it is spelt wins over one in another case.
        places = np.where(places < 0, index_in(fold_all(each), fold_all(owners)), places)
    return (TableChunks(pa.table({"location": files})), places) if (places >= 0).any() else None
