"""NeMo Automodel: captions in `<stem>.json`, in a folder's `meta.json`, or in `<prefix>_internvl.json`."""

import posixpath

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.columns import CAPTION_KEYS, problem_records
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, map_reads
from reelfeed.datasets.listed import find_listed
from reelfeed.datasets.records import Contents, join_records, make_records, skip_where, with_columns
from reelfeed.datasets.rows import column_key, combine_chunks, read_captions
from reelfeed.datasets.sidecars import (
    caption_extensions,
    captions_of,
    find_sidecars,
    list_items,
    read_sidecars,
)
from reelfeed.datasets.tables import read_table

NAME = "nemo"
SUMMARY = "captions in a JSON file beside each media file, or in a meta.json"
ORDER = 90
OPTIONS = ("caption_column", "frame_folders")

_SIDECARS_TRIED = 20


def recognise(dataset: RawDataset) -> bool:
    if not dataset.is_folder or not dataset.files_of_type([".json"]):
        return False
    if _find_lists(dataset):
        return True
    # Cameras and downloaders write JSON beside media too, so a caption must be in it.
    items = list_items(dataset, dataset.folders)
    pairs = zip(
        find_sidecars(items, [".json"]), find_sidecars(items, caption_extensions(dataset)), strict=True
    )
    sidecars = [json for json, text in pairs if json and (not text or dataset.settings.caption_column)]
    results = {each: _read_sidecar(dataset, each) for each in sidecars[:_SIDECARS_TRIED]}
    if any(isinstance(result, list) for result in results.values()):
        return True
    errors = {each: str(result) for each, result in results.items() if result is not None}
    for location, error in errors.items():
        dataset.explain_unused([location], error)
    if errors:
        dataset.warn(f"No captions are read from the JSON files. {next(iter(errors.values()))}")
    return False


def read(dataset: RawDataset) -> Contents:
    if not dataset.is_folder:
        raise BadFile(f"{dataset.location} is a file. Pass the folder that holds the media.")
    items = list_items(dataset, dataset.folders)
    records = read_sidecars(dataset, items)
    sidecars = find_sidecars(items, [".json"])
    contents = iter(map_reads(lambda each: _read_sidecar(dataset, each), list(filter(None, sidecars))))
    results = [next(contents) if sidecar else None for sidecar in sidecars]
    kind = records["captions"].type
    candidates = [pa.array([each if isinstance(each, list) else None for each in results], kind)]

    named, listed, problems = _read_lists(dataset)
    if num_repeated := len(named) - len(pc.unique(named)):
        dataset.warn(
            f"Entries that are not read, as an earlier one names the same file: {num_repeated:,}. Give a "
            "file's captions as one list."
        )
    candidates.append(listed.take(pc.index_in(records["location"], named)))
    from_json = pc.coalesce(*candidates)
    if num_twice := pc.sum(pc.and_(from_json.is_valid(), records["captions"].is_valid())).as_py():
        dataset.warn(
            f"Caption files that are not read, as JSON gives the caption too: {num_twice:,}. To read them "
            "instead, pass `layout='folder'`."
        )
    records = with_columns(records, captions=pc.coalesce(from_json, records["captions"]))
    reasons = pa.array([str(each) if isinstance(each, BadFile) else None for each in results], pa.string())
    return Contents(join_records([skip_where(records, reasons.is_valid(), reasons), *problems]))


def _read_sidecar(dataset: RawDataset, location: str) -> list[str] | BadFile | None:
    name = dataset.show(location)
    try:
        return captions_of(dataset, dataset.read_json(location), name)
    except BadFile as error:
        return error


def _find_lists(dataset: RawDataset) -> list[str]:
    """Many programs write a meta.json; NeMo's gives `file_name`."""
    lists = [
        location
        for location in dataset.files_of_type([".json"])
        if posixpath.basename(location).lower() == "meta.json" or location.lower().endswith("_internvl.json")
    ]
    starts = {each: column_key(dataset.peek.read_text(each)[:10_000]) for each in lists}
    return [each for each, start in starts.items() if "filename" in start.replace("_", "")]


def _read_lists(dataset: RawDataset) -> tuple[pa.Array, pa.Array, list[pa.Table]]:
    """The locations that the lists name, their captions, and records of what is wrong in the lists."""
    locations, captions, problems = [], [], []
    given = dataset.settings.caption_column
    for location in _find_lists(dataset):
        rows = read_table(dataset, location)
        problems.append(problem_records(dataset, rows))
        keys = (
            rows.present([*CAPTION_KEYS, "internvl", "usr"])
            if given is None
            else [rows.require(given, "`caption_column`")]
        )
        dataset.honour("caption_column")
        names = rows.present(["file_name", "filename"])
        if not keys or not names:
            raise BadFile(
                f'{rows.name} must be a list of {{"file_name": ..., "caption": ...}}. If captions have '
                "another key, name it with `caption_column`."
            )
        found = find_listed(dataset, rows, rows.text(names[0]), posixpath.dirname(location))
        locations.append(found.location)
        captions.append(combine_chunks(read_captions(rows, keys[0])))
        records = make_records(found.path, location=found.location, reason=found.reason)
        problems.append(records.filter(found.reason.is_valid()))
    return (
        pa.chunked_array(locations, pa.string()),
        pa.chunked_array(captions, pa.list_(pa.string())),
        problems,
    )
