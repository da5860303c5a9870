"""From a dataset to its catalog."""

import os
import time
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.catalog.memory import ProbeMemory
from reelfeed.catalog.probing import PROBE_SCHEMA, probe_files
from reelfeed.catalog.table import Catalog
from reelfeed.datasets import ScanSettings, read_layout
from reelfeed.errors import NoSamplesError
from reelfeed.progress import progress_bar
from reelfeed.tables import concat, parquet_bytes, parse_parquet
from reelfeed.workers import Ranks

_REMEMBER_EVERY_SECONDS = 30


def scan_dataset(data: str | os.PathLike[str], settings: ScanSettings, ranks: Ranks) -> Catalog:
    listing = read_layout(os.fspath(data), settings)
    records = listing.records
    wanted = records.select(["location", "mask_location"]).filter(pc.is_null(records["reason"]))
    locations = pc.unique(pa.chunked_array([*wanted[0].chunks, *wanted[1].chunks], pa.string())).drop_null()
    known = concat(PROBE_SCHEMA, []) if listing.probes is None else listing.probes
    locations = locations.filter(pc.invert(pc.is_in(locations, known["location"])))

    ranks.require_same(str(len(locations)), "numbers of files")
    probes = _recall_or_probe(locations[ranks.rank :: ranks.world_size], ProbeMemory(listing.root), settings)
    if ranks.world_size > 1:
        probes = concat(PROBE_SCHEMA, map(parse_parquet, ranks.gather(bytes(parquet_bytes(probes)))))

    catalog = Catalog(
        data=os.fspath(data),
        table=_join(records, pa.concat_tables([probes, known], promote_options="default")),
        layout=listing.layout,
        warnings=listing.warnings,
        label_names=listing.label_names,
        settings=settings,
        groups=listing.groups,
        conversations=listing.conversations,
    )
    if catalog.table["reason"].null_count == 0:
        raise NoSamplesError(f"{catalog.data} holds no usable image or video", catalog.skipped)
    return catalog


def _recall_or_probe(locations: pa.Array, memory: ProbeMemory, settings: ScanSettings) -> pa.Table:
    tables = [memory.recall(locations, settings.verify)]
    missing = locations.filter(pc.invert(pc.is_in(locations, tables[0]["location"]))).to_pylist()
    rows: list[dict[str, Any]] = []

    def remember() -> float:
        tables.append(pa.Table.from_pylist(rows, PROBE_SCHEMA))
        rows.clear()
        memory.add(tables[-1])
        return time.monotonic() + _REMEMBER_EVERY_SECONDS

    due = time.monotonic() + _REMEMBER_EVERY_SECONDS
    try:
        with progress_bar("Probing", len(missing)) as advance:
            for row in probe_files(missing, settings):
                rows.append(row)
                advance(1)
                if time.monotonic() > due:
                    due = remember()
    finally:
        remember()
    return concat(PROBE_SCHEMA, tables)


def _join(records: pa.Table, probes: pa.Table) -> pa.Table:
    own = probes.take(pc.index_in(records["location"], probes["location"]))
    masks = probes.select(["kind", "reason", "content_hash"]).take(
        pc.index_in(records["mask_location"], probes["location"])
    )
    video_masks = pc.if_else(pc.equal(masks["kind"], "video"), "It is a video. Give one image.", None)
    mask_reasons = pc.binary_join_element_wise(
        "Its mask", records["mask_location"], "is unusable.", pc.coalesce(masks["reason"], video_masks), " "
    )
    columns = {name: table[name] for table in (own, records) for name in table.column_names}
    columns["reason"] = pc.coalesce(records["reason"], own["reason"], mask_reasons)
    # Ten million captions pass the 2 GB of a plain string column.
    columns["captions"] = records["captions"].cast(pa.list_(pa.large_string()))
    columns["mask_hash"] = masks["content_hash"]
    return pa.table({"path": columns.pop("path"), **columns}).combine_chunks()
