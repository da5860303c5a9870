"""Bernini's Parquet rows: messages in `inputs`, with the latents and ViT features of their media."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from reelfeed.compat.bernini import rows as stored
from reelfeed.compat.bernini.rows import Place, StoredItem, tensor_shape
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile
from reelfeed.datasets.records import RECORD_SCHEMA, Contents, EncodedMedia, join_records
from reelfeed.datasets.splits import choose_split, set_aside
from reelfeed.datasets.tables import open_parquet
from reelfeed.editing.datasets.messages import EDITING, BadMessages, Message, parse_messages, task_name
from reelfeed.progress import progress_bar

NAME = "bernini"
SUMMARY = "Parquet rows of latents that Bernini stored"
ORDER = 10
OPTIONS = ("split",)

_COLUMNS = ("inputs", "source_name", *stored.COLUMNS)
_RECORD_SCHEMA = RECORD_SCHEMA.append(EDITING)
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
    parts, items = [], [EncodedMedia.SCHEMA.empty_table()]
    with progress_bar("Reading", len(wanted)) as advance:
        for shard in wanted:
            try:
                rows = list(_read_shard(dataset, shard))
            except BadFile as error:
                parts.append(dataset.records([shard], reason=str(error)))
            else:
                parts.append(pa.Table.from_pylist([record for record, _ in rows], _RECORD_SCHEMA))
                items.append(
                    pa.Table.from_pylist([each for _, own in rows for each in own], EncodedMedia.SCHEMA)
                )
            advance(1)
    encoded = EncodedMedia(
        items=pa.concat_tables(items), space_ratio=8, time_ratio=4, fps=16, read=stored.read_tensors
    )  # Those of Wan's VAE, which Bernini uses.
    return Contents(join_records([*parts, set_aside(dataset, others)]), encoded=encoded)


def _read_shard(dataset: RawDataset, shard: str) -> Iterator[tuple[_Fields, list[_Fields]]]:
    """Each row's record, and its media items."""
    with open_parquet(dataset, shard) as file:
        columns = [name for name in _COLUMNS if name in file.schema_arrow.names]
        dataset.track_columns(name for name in file.schema_arrow.names if name not in columns)
        if "inputs" not in columns:
            raise BadFile("It has no column 'inputs', so it is not in Bernini's format. Move it elsewhere.")
        batches = file.iter_batches(stored.ROWS_AT_ONCE, columns=columns)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            record: _Fields = {"location": f"{shard}/{number}", "repeats": 1, "group": 0}
            try:
                described, items = _describe(dataset, shard, number, row)
            except BadMessages as error:
                described, items = {"reason": f"{dataset.show(shard)}, row {number}: {error}"}, []
            record |= described
            yield record | {"path": dataset.show(record["location"])}, items


def _describe(dataset: RawDataset, shard: str, number: int, row: _Fields) -> tuple[_Fields, list[_Fields]]:
    places: dict[str, list[Place]] = {}
    for kind in stored.KINDS:
        counts = {part: len(row.get(f"{kind}_{part}") or []) for part in stored.PARTS}
        if (counts["embeds"] or counts["grid_thw"]) and len(set(counts.values())) > 1:
            listing = ", ".join(f"{count} in {kind}_{part}" for part, count in counts.items())
            raise BadMessages(f"its counts do not match: {listing}. Encode the row again.")
        places[kind] = [Place(shard, number, kind, index) for index in range(counts["vae_latents"])]
    files = {kind: [Message(None, place.location) for place in own] for kind, own in places.items()}
    parsed = parse_messages(dataset, row["inputs"], files, read_paths=False)
    record = {
        "location": parsed.first_target,
        "captions": [parsed.caption or ""],
        EDITING.name: {"task": task_name(row.get("source_name")), "messages": parsed.messages},
    }
    return record, [_describe_item(place, row) for own in places.values() for place in own]


def _describe_item(place: Place, row: _Fields) -> _Fields:
    item = StoredItem.of(row, place.kind, place.number)
    shape = tensor_shape(item.moments, f"{place.kind}_vae_latents")
    if len(shape) != 5 or shape[0] != 1 or shape[1] % 2 or not all(shape):
        raise BadMessages(f"its latents have the shape {shape}, and not (1, 2C, T, H, W). Encode them again.")
    if item.features is not None:
        features, grid = tensor_shape(item.features, f"{place.kind}_embeds"), item.grid or []
        if len(grid) != 3 or len(features) != 2 or features[0] * _PATCHES_PER_FEATURE != math.prod(grid):
            raise BadMessages(
                f"its counts do not match: {place.kind}_embeds has the shape {features} for the grid {grid}. "
                "Encode the row again."
            )
    return {
        "location": place.location,
        "kind": place.kind,
        **dict(zip(("latent_frames", "latent_height", "latent_width"), shape[2:], strict=True)),
        "size_bytes": len(item.moments),
        "content_hash": item.content_hash(),
    }
