"""Bernini's Parquet rows: messages in `inputs`, with the latents and ViT features of their media."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from reelfeed.compat.bernini import rows as stored
from reelfeed.compat.bernini.rows import Place, StoredMedium, tensor_shape
from reelfeed.datasets.dataset import RawDataset, choose_split, set_aside
from reelfeed.datasets.files import BadFile
from reelfeed.datasets.records import RECORD_SCHEMA, Contents, join_records
from reelfeed.datasets.tables import open_parquet
from reelfeed.editing.datasets.tables import EDITING, BadMessages, parse_messages, task_name
from reelfeed.progress import progress_bar

NAME = "bernini"
SUMMARY = "Parquet rows of latents that Bernini stored"
ORDER = 10
OPTIONS = ("split",)

_COLUMNS = ("inputs", "source_name", *stored.COLUMNS)
_RECORD_SCHEMA = RECORD_SCHEMA.append(EDITING)
_PROBE_SCHEMA = pa.schema(
    {
        "location": pa.string(),
        "kind": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        **dict.fromkeys(("num_frames", "rate_num", "rate_den", "duration_num", "duration_den"), pa.int64()),
        "size_bytes": pa.int64(),
        "content_hash": pa.binary(16),
    }
)
_PATCHES_PER_FEATURE = 4

_Fields = dict[str, Any]


def recognise(dataset: RawDataset) -> bool:
    for shard in dataset.files_of_type([".parquet"]):
        with contextlib.suppress(BadFile), open_parquet(dataset, shard) as file:
            names = file.schema_arrow.names
            return "inputs" in names and any(f"{kind}_vae_latents" in names for kind in stored.KINDS)
    return False


def read(dataset: RawDataset) -> Contents:
    wanted, others = choose_split(dataset, dataset.files_of_type([".parquet"]))
    parts, probes = [], [_PROBE_SCHEMA.empty_table()]
    with progress_bar("Reading", len(wanted)) as advance:
        for shard in wanted:
            try:
                rows = list(_read_shard(dataset, shard))
            except BadFile as error:
                parts.append(dataset.records([shard], reason=str(error)))
            else:
                parts.append(pa.Table.from_pylist([record for record, _ in rows], _RECORD_SCHEMA))
                probes.append(pa.Table.from_pylist([each for _, own in rows for each in own], _PROBE_SCHEMA))
            advance(1)
    return Contents(join_records([*parts, set_aside(dataset, others)]), probes=pa.concat_tables(probes))


def _read_shard(dataset: RawDataset, shard: str) -> Iterator[tuple[_Fields, list[_Fields]]]:
    """Each row's record, and the probes of its media."""
    with open_parquet(dataset, shard) as file:
        columns = [name for name in _COLUMNS if name in file.schema_arrow.names]
        if "inputs" not in columns:
            raise BadFile("It has no column 'inputs', so it is not in Bernini's format. Move it elsewhere.")
        batches = file.iter_batches(stored.ROWS_AT_ONCE, columns=columns)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            record: _Fields = {"location": f"{shard}/{number}", "repeats": 1, "group": 0}
            try:
                described, probes = _describe(dataset, shard, number, row)
            except BadMessages as error:
                described, probes = {"reason": f"{dataset.show(shard)}, row {number}: {error}"}, []
            record |= described
            yield record | {"path": dataset.show(record["location"])}, probes


def _describe(dataset: RawDataset, shard: str, number: int, row: _Fields) -> tuple[_Fields, list[_Fields]]:
    places: dict[str, list[Place]] = {}
    for kind in stored.KINDS:
        counts = {part: len(row.get(f"{kind}_{part}") or []) for part in stored.PARTS}
        if (counts["embeds"] or counts["grid_thw"]) and len(set(counts.values())) > 1:
            listing = ", ".join(f"{count} in {kind}_{part}" for part, count in counts.items())
            raise BadMessages(f"its counts do not match: {listing}. Encode the row again.")
        places[kind] = [Place(shard, number, kind, index) for index in range(counts["vae_latents"])]
    files = {kind: [place.location for place in own] for kind, own in places.items()}
    parsed = parse_messages(row["inputs"], files, dataset.settings.caption_prefix, read_paths=False)
    record = {
        "location": parsed.first_target,
        "captions": [parsed.caption or ""],
        EDITING.name: {"task": task_name(row.get("source_name")), "messages": parsed.messages},
    }
    return record, [_probe(place, row) for own in places.values() for place in own]


def _probe(place: Place, row: _Fields) -> _Fields:
    medium = StoredMedium.of(row, place.kind, place.number)
    shape = tensor_shape(medium.moments, f"{place.kind}_vae_latents")
    if len(shape) != 5 or shape[0] != 1 or shape[1] % 2 or not all(shape):
        raise BadMessages(f"its latents have the shape {shape}, and not (1, 2C, T, H, W). Encode them again.")
    if medium.features is not None:
        features, grid = tensor_shape(medium.features, f"{place.kind}_embeds"), medium.grid or []
        if len(grid) != 3 or len(features) != 2 or features[0] * _PATCHES_PER_FEATURE != math.prod(grid):
            raise BadMessages(
                f"its counts do not match: {place.kind}_embeds has the shape {features} for the grid {grid}. "
                "Encode the row again."
            )
    num_frames = (shape[2] - 1) * stored.TIME_RATIO + 1
    is_video = place.kind == "video"
    return {
        "location": place.location,
        "kind": place.kind,
        "height": shape[3] * stored.SPACE_RATIO,
        "width": shape[4] * stored.SPACE_RATIO,
        "num_frames": num_frames,
        "rate_num": stored.FPS * is_video,
        "rate_den": 1,
        "duration_num": num_frames * is_video,
        "duration_den": stored.FPS,
        "size_bytes": len(medium.moments),
        "content_hash": medium.content_hash(),
    }
