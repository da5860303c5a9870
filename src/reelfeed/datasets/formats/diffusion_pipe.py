"""diffusion-pipe: a TOML file of `[[directory]]` entries, or one folder with its `captions.json`."""

import math
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, Folder, extension, fold, parse_json
from reelfeed.datasets.formats.webdataset import read_tars
from reelfeed.datasets.records import (
    MAX_REPEATS,
    Contents,
    join_records,
    make_records,
    skip_where,
    with_columns,
    with_prefix,
)
from reelfeed.datasets.sidecars import Item, as_variants, attach_masks, find_sidecars, read_sidecars
from reelfeed.datasets.toml_config import Section, find_config, read_sections
from reelfeed.datasets.usage import Fields, Keys

NAME = "diffusion-pipe"
SUMMARY = "a TOML file with [[directory]], or a folder with a captions.json"
ORDER = 40
OPTIONS = ()

_CAPTIONS = "captions.json"
_UNUSED = "In no directory of the dataset. diffusion-pipe reads no subfolders."
_TABLE_START = re.compile(r'\s*(\[|\{\s*"[^".]*")')  # a list, or a first key that is no file's name


def recognise(dataset: RawDataset) -> bool:
    if find_config(dataset, "directory"):
        return True
    if not dataset.is_folder and dataset.show(dataset.location).lower() != _CAPTIONS:
        return False
    if (location := dataset.top.find(_CAPTIONS)) is None:
        return False
    # Other tools give this name to a list of objects, or to JSONL: those are tables.
    return _TABLE_START.match(dataset.read_text(location)) is None


def read(dataset: RawDataset) -> Contents:
    if (location := find_config(dataset, "directory")) is None:
        if extension(dataset.location) == ".toml":
            raise BadFile(
                f"{dataset.location} has no [[directory]]. Pass the dataset's TOML, not the training's."
            )
        records = _read_directory(
            dataset, dataset.top, Section(dataset, dataset.location, Fields({}, Keys()))
        )
        return Contents(records, searched=dataset.tree.walk(dataset.root), unused_media_reason=_UNUSED)

    sections = read_sections(dataset, location, "directory")
    parts, groups, controls, searched = [], [], {}, []
    for group, section in enumerate(sections):
        if (folder := section.folder("path")) is None:
            raise BadFile(f"{section.name} has no path. Add path = 'folder of media'.")
        groups.append(_plan_options(dataset, section))
        if control := section.location("control_path"):
            controls[group] = control
        searched += dataset.tree.walk(folder.location)
        parts.append(with_columns(_read_directory(dataset, folder, section), group=group))
    return Contents(
        join_records(parts),
        groups=tuple(groups),
        control_folders=controls,
        searched=searched,
        unused_media_reason=_UNUSED,
    )


def _read_directory(dataset: RawDataset, folder: Folder, section: Section) -> pa.Table:
    below, cache = dataset.tree.walk(folder.location), folder.locate("cache/")
    dataset.mark_used(each.location for each in below if f"{each.location}/".startswith(cache))
    items = [Item(folder, name) for name in folder.media]
    tars = [folder.locate(name) for name in folder.files_of_type([".tar"])]
    packed = read_tars(dataset, tars, by_key=False)

    if captions := folder.find(_CAPTIONS):
        replaced = filter(None, find_sidecars(items, [".txt"]))
        dataset.explain_unused(
            replaced, f"{_CAPTIONS} gives the captions instead. To use this file, remove that one."
        )
        loose = dataset.records([item.location for item in items])
        prefixes = [dataset.show(folder.locate("")), *(dataset.show(tar) + "/" for tar in tars)]
        parts = [loose, *(packed.filter(pc.ends_with(packed["location"], tar)) for tar in tars)]
        records = _with_listed_captions(dataset, captions, dict(zip(prefixes, parts, strict=True)))
    else:
        records = join_records([read_sidecars(dataset, items, [".txt"], blank=[""]), packed])

    has_caption = records["captions"].is_valid()
    if section.get("skip_empty_caption", True):
        reason = "It has no caption, and diffusion-pipe leaves such files out. Add one."
        records = skip_where(records, pc.invert(has_caption), reason)
    variants = pc.coalesce(records["captions"], pa.scalar([""], records["captions"].type))
    # Each caption of a file counts as one more sample in an epoch.
    repeats = pc.multiply(pc.list_value_length(variants).cast(pa.int64()), _whole_repeats(dataset, section))
    records = with_columns(
        records,
        captions=with_prefix(variants, section.get("caption_prefix", "")),
        has_caption=has_caption,
        repeats=pc.min_element_wise(repeats, MAX_REPEATS),
    )
    records = skip_where(records, pc.equal(records["repeats"], 0), f"{section.name} has num_repeats = 0.")

    default_mask = section.location("default_mask_file")
    if masks := section.folder("mask_path"):
        return attach_masks(dataset, records, masks.location, default_mask)
    return with_columns(records, mask_location=default_mask)


def _whole_repeats(dataset: RawDataset, section: Section) -> int:
    """diffusion-pipe takes a fraction by leaving samples out, which reelfeed does only when asked."""
    repeats = section.raw("num_repeats", 1)
    if isinstance(repeats, float) and repeats > 0 and repeats % 1 > 0:
        whole = max(1, round(repeats))
        dataset.warn(
            f"{section.name}: num_repeats = {repeats} counts as {whole}. For exact shares, use rf.mix."
        )
        repeats = whole
    return section.as_count("num_repeats", repeats, minimum=0)


def _with_listed_captions(dataset: RawDataset, location: str, parts: dict[str, pa.Table]) -> pa.Table:
    """`parts` holds records by what their paths have before the name that `captions.json` gives them."""
    name = dataset.show(location)
    listed = parse_json(dataset.read_text(location), name)
    if not isinstance(listed, dict):
        raise BadFile(f'{name} must map file names to lists of captions, as in {{"a.jpg": ["a cat"]}}.')
    by_folded = {fold(key.strip().replace("\\", "/")): key for key in listed}
    unmatched = dict.fromkeys(listed)

    def look_up(file: str) -> tuple[list[str] | None, str | None]:
        key = file if file in listed else by_folded.get(fold(file))
        unmatched.pop(key, None)
        try:
            return (None if key is None else as_variants(listed[key], f"{name}, at {key!r}")), None
        except BadFile as error:
            return None, str(error)

    tables = []
    for prefix, records in parts.items():
        found = [look_up(path.removeprefix(prefix)) for path in records["path"].to_pylist()]
        reasons = pa.array([reason for _, reason in found], pa.string())
        records = with_columns(records, captions=[captions for captions, _ in found])
        tables.append(skip_where(records, reasons.is_valid(), reasons))
    missing = [ascii(key)[1:-1] if not key.isprintable() else key for key in unmatched]
    reason = f"{name} names it, and there is no such file. Mend the name, extension included."
    return join_records([*tables, make_records(missing, location=location, reason=reason)])


def _plan_options(dataset: RawDataset, section: Section) -> dict[str, Any]:
    options: dict[str, Any] = {"upscale": True}
    given = section.raw("resolutions", [])
    sizes = [section.size("resolutions", size) for size in (given if isinstance(given, list) else [given])]
    sides = tuple(round(math.sqrt(width * height)) for width, height in sizes)
    if section.get("enable_ar_bucket", False) or len(sides) > 1:
        options |= {"resolution": sides} if sides else {}
        if not section.get("enable_ar_bucket", False):
            dataset.warn(
                f"{section.name}: with several resolutions, files keep their aspect and are not cut square."
            )
    elif sides:
        options |= {"height": sides[0], "width": sides[0]}
    if lengths := section.counts("frame_buckets"):
        options["frames"] = tuple(lengths)
    return options
