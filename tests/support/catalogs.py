"""Catalogs of files that do not exist, for planning."""

from fractions import Fraction

import pyarrow as pa
import xxhash

from reelfeed.catalog import Catalog
from reelfeed.catalog.probing import PROBE_SCHEMA
from reelfeed.datasets import RECORD_SCHEMA, ScanSettings

SCHEMA = pa.unify_schemas([RECORD_SCHEMA, PROBE_SCHEMA, pa.schema({"mask_hash": pa.binary(16)})])


def video(num_frames, rate=16, width=832, height=480, **columns):
    rate = Fraction(rate)
    duration = num_frames / rate if rate else Fraction(0)
    return {
        "kind": "video" if rate else "image",
        "width": width,
        "height": height,
        "num_frames": num_frames,
        "rate_num": rate.numerator,
        "rate_den": rate.denominator,
        "duration_num": duration.numerator,
        "duration_den": duration.denominator,
        **columns,
    }


def image(width, height, **columns):
    return video(1, 0, width, height, **columns)


def catalog_of(*files, groups=({},)):
    rows = []
    for number, file in enumerate(files):
        path = file.get("path", f"{number}")
        defaults = {"captions": [path], "has_caption": True, "repeats": 1, "group": 0, "size_bytes": 1000}
        rows.append({"path": path, "content_hash": xxhash.xxh3_128_digest(path.encode()), **defaults, **file})
    table = pa.Table.from_pylist(rows, SCHEMA)
    return Catalog(
        data="imagined",
        table=table,
        layout="folder",
        warnings=(),
        label_names=(),
        settings=ScanSettings(),
        groups=groups,
    )
