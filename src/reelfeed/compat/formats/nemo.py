"""NeMo Automodel: captions in `<stem>.json`, in a folder's `meta.json`, or in `<prefix>_internvl.json`."""

import posixpath

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.json_captions import captions_of
from reelfeed.datasets.listed import find_listed
from reelfeed.datasets.records import join_records, make_records, skip_where, with_columns
from reelfeed.datasets.sidecars import caption_extensions, find_sidecars, list_items, read_sidecars
from reelfeed.datasets.source import Source
from reelfeed.datasets.tables.files import read_table
from reelfeed.datasets.tables.records import CAPTION_KEYS, problem_records
from reelfeed.datasets.tables.rows import column_key, whole
from reelfeed.datasets.tables.values import read_captions
from reelfeed.datasets.text import BadFile, map_reads, parse_json

_SIDECARS_TRIED = 20


def recognise(source: Source) -> bool:
    if not source.is_folder or not source.files_of_type([".json"]):
        return False
    if _find_lists(source):
        return True
    # Cameras and downloaders write JSON beside media too, so a caption must be in it.
    items = list_items(source, source.folders)
    pairs = zip(
        find_sidecars(items, [".json"]), find_sidecars(items, caption_extensions(source)), strict=True
    )
    sidecars = [json for json, text in pairs if json and (not text or source.settings.caption_column)]
    results = {each: _read_sidecar(source, each) for each in sidecars[:_SIDECARS_TRIED]}
    if any(isinstance(result, list) for result in results.values()):
        return True
    errors = {each: str(result) for each, result in results.items() if result is not None}
    source.unused_reasons |= errors
    if errors:
        source.warn(f"No captions are read from the JSON files. {next(iter(errors.values()))}")
    return False


def read(source: Source) -> pa.Table:
    if not source.is_folder:
        raise BadFile(f"{source.location} is a file. Pass the folder that holds the media.")
    items = list_items(source, source.folders)
    records = read_sidecars(source, items)
    sidecars = find_sidecars(items, [".json"])
    contents = iter(map_reads(lambda each: _read_sidecar(source, each), list(filter(None, sidecars))))
    results = [next(contents) if sidecar else None for sidecar in sidecars]
    kind = records["captions"].type
    candidates = [pa.array([each if isinstance(each, list) else None for each in results], kind)]

    named, listed, problems = _read_lists(source)
    candidates.append(listed.take(pc.index_in(records["location"], named)))
    records = with_columns(records, captions=pc.coalesce(*candidates, records["captions"]))
    reasons = pa.array([str(each) if isinstance(each, BadFile) else None for each in results], pa.string())
    return join_records([skip_where(records, reasons.is_valid(), reasons), *problems])


def _read_sidecar(source: Source, location: str) -> list[str] | BadFile | None:
    name = source.show(location)
    try:
        return captions_of(source, parse_json(source.read_text(location), name), name)
    except BadFile as error:
        return error


def _find_lists(source: Source) -> list[str]:
    """Many programs write a meta.json; NeMo's gives `file_name`."""
    lists = [
        location
        for location in source.files_of_type([".json"])
        if posixpath.basename(location).lower() == "meta.json" or location.lower().endswith("_internvl.json")
    ]
    found = [
        each for each in lists if "filename" in column_key(source.read_text(each)[:10_000]).replace("_", "")
    ]
    source.used.difference_update(lists)
    return found


def _read_lists(source: Source) -> tuple[pa.Array, pa.Array, list[pa.Table]]:
    """The locations that the lists name, their captions, and records of what is wrong in the lists."""
    locations, captions, problems = [], [], []
    given = source.settings.caption_column
    for location in _find_lists(source):
        rows = read_table(source, location)
        problems.append(problem_records(source, rows))
        keys = (
            rows.present([*CAPTION_KEYS, "internvl", "usr"])
            if given is None
            else [rows.require(given, "caption_column")]
        )
        names = rows.present(["file_name", "filename"])
        if not keys or not names:
            raise BadFile(
                f'{rows.name} must be a list of {{"file_name": ..., "caption": ...}}. If captions have '
                "another key, name it with --caption-column."
            )
        found = find_listed(source, rows, rows.text(names[0]), posixpath.dirname(location))
        locations.append(found.location)
        captions.append(whole(read_captions(rows, keys[0])))
        records = make_records(found.path, location=found.location, reason=found.reason)
        problems.append(records.filter(found.reason.is_valid()))
    return (
        pa.chunked_array(locations, pa.string()),
        pa.chunked_array(captions, pa.list_(pa.string())),
        problems,
    )
