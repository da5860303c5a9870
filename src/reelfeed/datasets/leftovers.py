"""A record for every file that no layout used, so that each file has a fate."""

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.names import extension, is_media
from reelfeed.datasets.records import make_records
from reelfeed.datasets.sidecars import caption_extensions
from reelfeed.datasets.source import Source

_OWN_LAYOUTS = (".csv", ".tsv", ".jsonl", ".parquet", ".npy", ".toml", ".tar")
_ARCHIVES = (".zip", ".7z", ".rar", ".gz", ".tgz", ".bz2", ".xz", ".zst")


def list_leftovers(source: Source, records: pa.Table) -> pa.Table:
    folders = list({folder.location: folder for folder in source.searched}.values())
    taken = pa.chunked_array(
        [*records["location"].chunks, *records["mask_location"].chunks, list(source.used)], pa.string()
    )
    is_taken = pc.is_in(pa.array([folder.location for folder in folders], pa.string()), taken).to_pylist()
    folders = [folder for folder, whole in zip(folders, is_taken, strict=True) if not whole]
    files = pa.array([folder.locate(name) for folder in folders for name in folder.files], pa.string())

    unused = files.filter(pc.invert(pc.is_in(files, taken))).to_pylist()
    reasons = {location: _why_unused(source, location) for location in unused}
    for folder in folders:
        reasons.update({folder.locate(name): reason for name, reason in folder.passed_over.items()})
        if folder.error:
            reasons[folder.location] = folder.error
    locations = sorted(reasons)
    return make_records(
        [source.show(location) for location in locations],
        location=locations,
        reason=[reasons[location] for location in locations],
    )


def _why_unused(source: Source, location: str) -> str:
    ending = extension(location)
    if location in source.unused_reasons:
        return source.unused_reasons[location]
    if is_media(location):
        return source.unused_media_reason
    if ending in caption_extensions(source):
        return (
            "A text file that no media file takes its caption from. If it is a caption, name it as its "
            "media; if a table or metadata file gives the captions instead, --layout folder reads it."
        )
    if ending in _OWN_LAYOUTS:
        return "Not read, as the dataset has another layout. To read what this file holds, pass it as DATA."
    if ending in _ARCHIVES:
        return "A compressed archive. Unpack it to use the media inside."
    kind = f"{ending} is not" if ending else "A file with no extension is not"
    return f"{kind} a type of image or video that reelfeed reads. If it is one, convert or rename it."
