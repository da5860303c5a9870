"""From a dataset's listing to its catalog. Probes are remembered between scans."""

import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from reelfeed import media, storage
from reelfeed.catalog.columns import finish_columns
from reelfeed.catalog.probing import PROBE_SCHEMA, probe_files
from reelfeed.catalog.table import Catalog
from reelfeed.datasets import RECORD_SCHEMA, Listing, ScanSettings
from reelfeed.datasets.lookups import distinct_places, index_in
from reelfeed.datasets.probes import MASK_PROBE, PROBE_VERSION
from reelfeed.datasets.records import EncodedMedia, with_columns
from reelfeed.datasets.trusting import find_disagreements
from reelfeed.errors import NoSamplesError
from reelfeed.media.claims import CLAIM
from reelfeed.progress import progress_bar
from reelfeed.tables import (
    CHUNK_ROWS,
    TableChunks,
    gather_table,
    in_chunks,
    in_pieces,
    parquet_bytes,
    parse_parquet,
    spill,
)
from reelfeed.workers import Ranks

_REMEMBER_EVERY_SECONDS = 30
_FILES_AT_ONCE = 1 << 20  # For each lot, a store's folders are listed and processes are started.
_MASK_ASPECT_TOLERANCE = 0.01
_MOST_PARTS = 8


def build_catalog(
    data: str, listing: Listing, settings: ScanSettings, ranks: Ranks, messages: pa.Table | None
) -> Catalog:
    """Probes the files of a listing. The ranks share the work, and each gets the whole catalog."""
    records = listing.records if listing.encoded is None else _with_sizes(listing.records, listing.encoded)
    given = PROBE_SCHEMA.empty_table()
    if MASK_PROBE.name in records.column_names:
        masks = (chunk[MASK_PROBE.name].combine_chunks().drop_null() for chunk in in_chunks(records))
        given = spill(map(pa.Table.from_struct_array, masks))
        records = records.drop_columns(MASK_PROBE.name)
    wanted = _unprobed(records, given, settings.verify)
    probes = pa.concat_tables([_probe_all(wanted, ProbeMemory(listing.root), settings, ranks), given])
    source = TableChunks(probes)
    needed = [index_in(records[name], probes["location"]) for name in ("location", "mask_location")]

    def joined() -> Iterator[pa.Table]:
        for chunk, *places in zip(in_chunks(records), *map(in_pieces, needed), strict=True):
            rows = np.unique(np.concatenate(places))
            yield _join(chunk, source.take(rows[rows >= 0]), settings.verify)

    table, warnings = spill(joined()), list[str]()
    if settings.where or settings.columns:
        table, warnings = finish_columns(table, settings, listing.label_names, messages, ranks)
    catalog = Catalog(
        data=data,
        table=table,
        layout=listing.layout,
        warnings=(*listing.warnings, *warnings),
        label_names=tuple(listing.label_names),
        settings=settings,
        groups=listing.groups,
        messages=messages,
        encoded=listing.encoded,
    )
    if catalog.table["reason"].null_count == 0:
        raise NoSamplesError(
            f"{storage.abridged(catalog.data)} holds no usable image or video", catalog.skipped
        )
    return catalog


def _unprobed(records: pa.Table, given: pa.Table, verify: bool) -> pa.Table:
    """The `location` of each file and mask that has to be probed, perhaps several times over."""

    def parts() -> Iterator[pa.Array]:
        for chunk in in_chunks(records):
            yield chunk["location"].filter(pc.and_not(chunk["reason"].is_null(), _is_probed(chunk, verify)))
        is_new = index_in(records["mask_location"], given["location"]) < 0
        for chunk, some in zip(in_chunks(records), in_pieces(is_new), strict=True):
            yield chunk["mask_location"].filter(pc.and_(chunk["reason"].is_null(), some)).drop_null()

    return spill(pa.table({"location": part}) for part in parts())


def _probe_all(wanted: pa.Table, memory: "ProbeMemory", settings: ScanSettings, ranks: Ranks) -> pa.Table:
    rows = distinct_places(wanted["location"])
    ranks.require_same(str(len(rows)), "numbers of files")
    own = spill(TableChunks(wanted).walk(rows[ranks.rank :: ranks.world_size]))["location"]
    recalled = spill(memory.recall(own, settings.verify))
    missing = spill(
        TableChunks(pa.table([own], ["location"])).walk(
            np.flatnonzero(index_in(own, recalled["location"]) < 0)
        )
    )
    probed = spill(_probe_and_remember(missing["location"], memory, settings))
    return gather_table(ranks, pa.concat_tables([recalled, probed]))


def _is_probed(records: pa.Table, verify: bool) -> pa.Array:
    """Which records bring their own columns of PROBE_SCHEMA: those with a `kind`.

    `verify` has a file probed again if its `is_verified` is false. Null says that nothing can be decoded.
    """
    if "kind" not in records.column_names:
        return pa.repeat(False, len(records))
    if verify and "is_verified" in records.column_names:
        return pc.and_(records["kind"].is_valid(), records["is_verified"].fill_null(True))
    return records["kind"].is_valid()


def _with_sizes(records: pa.Table, encoded: EncodedMedia) -> pa.Table:
    """Records of media that come encoded, with the sizes that they decode to."""
    frames, height, width = (
        encoded.items[f"latent_{axis}"].to_numpy() for axis in ("frames", "height", "width")
    )
    frames = (frames.astype(np.int64) - 1) * encoded.time_ratio + 1
    is_video, ones = pc.equal(encoded.items["kind"], "video").to_numpy(), np.ones_like(frames)
    sizes = pa.table(
        {name: encoded.items[name] for name in ("kind", "size_bytes", "content_hash")}
        | {"height": height * encoded.space_ratio, "width": width * encoded.space_ratio, "num_frames": frames}
        | {"rate_num": ones * encoded.fps * is_video, "rate_den": ones}
        | {"duration_num": frames * is_video, "duration_den": ones * encoded.fps}
    ).take(pc.index_in(records["location"], encoded.items["location"]))
    return with_columns(records, **{name: sizes[name] for name in sizes.column_names})


def _probe_and_remember(
    locations: pa.ChunkedArray, memory: "ProbeMemory", settings: ScanSettings
) -> Iterator[pa.Table]:
    rows: list[dict[str, Any]] = []

    def remember() -> pa.Table:
        probes = pa.Table.from_pylist(rows, PROBE_SCHEMA)
        rows.clear()
        memory.add(probes)
        return probes

    due = time.monotonic() + _REMEMBER_EVERY_SECONDS
    try:
        with progress_bar("Probing", len(locations)) as advance:
            for start in range(0, max(1, len(locations)), _FILES_AT_ONCE):
                for row in probe_files(locations.slice(start, _FILES_AT_ONCE).to_pylist(), settings):
                    rows.append(row)
                    advance(1)
                    if time.monotonic() > due or len(rows) == CHUNK_ROWS:
                        yield remember()
                        due = time.monotonic() + _REMEMBER_EVERY_SECONDS
    finally:
        last = remember()
    yield last


def _join(records: pa.Table, probes: pa.Table, verify: bool) -> pa.Table:
    own = probes.take(pc.index_in(records["location"], probes["location"]))
    if "kind" in records.column_names:
        is_probed = _is_probed(records, verify)
        if verify and "stamp" in records.column_names:  # A table's row stands, so that no plan changes.
            reasons = pc.coalesce(own["reason"], find_disagreements(records["stamp"], own))
            own = own.set_column(PROBE_SCHEMA.get_field_index("reason"), "reason", reasons)
            is_probed = pc.or_(is_probed, pc.starts_with(records["stamp"], CLAIM).fill_null(False))
        for place, field in enumerate(PROBE_SCHEMA):
            if field.name in records.column_names and field.name not in RECORD_SCHEMA.names:
                given, records = records[field.name].cast(field.type), records.drop_columns(field.name)
                if not pc.all(is_probed).as_py():
                    given = pc.if_else(is_probed, given, own[field.name])
                own = own.set_column(place, field, given)
    masks = probes.select(["kind", "reason", "content_hash", "width", "height"]).take(
        pc.index_in(records["mask_location"], probes["location"])
    )
    video_masks = pc.if_else(pc.equal(masks["kind"], "video"), "It is a video. Give one image.", None)
    mask_reasons = pc.binary_join_element_wise(
        "Its mask",
        records["mask_location"],
        "is unusable.",
        pc.coalesce(masks["reason"], video_masks, _misfits(own, masks)),
        " ",
    )
    columns = {name: table[name] for table in (own, records) for name in table.column_names}
    columns["reason"] = pc.coalesce(records["reason"], own["reason"], mask_reasons)
    # A user who joins the chunks would pass the 2 GB of a plain string column with ten million captions.
    columns["captions"] = records["captions"].cast(pa.list_(pa.large_string()))
    columns["mask_hash"] = masks["content_hash"]
    return pa.table({"path": columns.pop("path"), **columns}).combine_chunks()


def _misfits(files: pa.Table, masks: pa.Table) -> pa.Array:
    """Why each mask cannot be laid over its picture, or null. It may be scaled, with its sides rounded."""
    rows = np.flatnonzero(pc.and_(masks["width"].is_valid(), files["width"].is_valid()))
    sizes = np.stack([table[side].take(rows) for table in (masks, files) for side in ("width", "height")], 1)
    mask_width, mask_height, width, height = sizes.astype(np.int64).T
    slack = np.maximum(np.maximum(width, height), _MASK_ASPECT_TOLERANCE * mask_width * height)
    differs = np.abs(mask_width * height - mask_height * width) >= slack
    reasons = [
        "At {}x{}, it has another aspect than the picture's {}x{}. Make it the picture's size.".format(*each)
        for each in sizes[differs].tolist()
    ]
    places = np.full(len(files), -1)
    places[rows[differs]] = np.arange(len(reasons))
    return pa.array(reasons, pa.string()).take(pa.array(places, mask=places < 0))


class ProbeMemory:
    """The probes of one dataset. Each scan adds a part, and the newest probe of a file counts."""

    def __init__(self, root: str) -> None:
        name = f"v{PROBE_VERSION}.{media.DECODE_VERSION}-{xxhash.xxh3_64_hexdigest(os.fsencode(root))}"
        self._memo = storage.DiskMemo(f"probes/{name}")

    def recall(self, locations: pa.Array, verified: bool) -> Iterator[pa.Table]:
        """The probes of those locations whose files have not changed since."""
        yield PROBE_SCHEMA.empty_table()
        if not len(locations):
            return
        known = self._read_newest_first()
        rows, source = index_in(locations, known["location"]), TableChunks(known)
        rows = rows[rows >= 0]
        for start in range(0, len(rows), _FILES_AT_ONCE):
            probes = source.take(rows[start : start + _FILES_AT_ONCE])
            if verified:
                probes = probes.filter(probes["is_verified"])
            versions = pa.array(storage.file_versions(probes["location"].to_pylist()), pa.string())
            yield from in_chunks(probes.filter(pc.equal(probes["stamp"], versions)))

    def add(self, probes: pa.Table) -> None:
        # A failed probe is tried again, as its cause may pass. Damage that decoding found does not.
        self._write(probes.filter(pc.or_(pc.is_null(probes["reason"]), probes["is_verified"])))

    def _read_newest_first(self) -> pa.Table:
        parts = sorted(self._memo.names(), reverse=True)
        tables = map(parse_parquet, filter(None, map(self._memo.read, parts)))
        probes = spill(itertools.chain([PROBE_SCHEMA.empty_table()], tables))
        if len(parts) > _MOST_PARTS:
            newest = distinct_places(probes["location"])
            is_due = len(parts) > _MOST_PARTS + 2 * (len(newest) // CHUNK_ROWS)
            if is_due and all(map(self._write, TableChunks(probes).walk(newest))):
                self._memo.remove(parts)
        return probes

    def _write(self, probes: pa.Table) -> bool:
        return not len(probes) or self._memo.write(f"{time.time_ns()}-{os.getpid()}", parquet_bytes(probes))
