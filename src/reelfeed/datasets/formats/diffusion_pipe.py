"""diffusion-pipe: a TOML file of `[[directory]]` entries, or one folder with its `captions.json`."""

import math
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.captions import with_prefix
from reelfeed.datasets.formats.webdataset import read_tar
from reelfeed.datasets.json_captions import as_variants
from reelfeed.datasets.masks import attach_masks
from reelfeed.datasets.names import extension
from reelfeed.datasets.records import join_records, make_records, skip_where, with_columns
from reelfeed.datasets.sidecars import Item, read_sidecars
from reelfeed.datasets.source import Source
from reelfeed.datasets.tars import list_members
from reelfeed.datasets.text import BadFile, fold, parse_json
from reelfeed.datasets.toml_config import Section, find_config, read_sections, warn_of_unused
from reelfeed.datasets.tree import Folder

_CAPTIONS = "captions.json"
_TABLE_START = re.compile(r'\s*(\[|\{\s*"[^".]*")')  # a list, or a first key that is no file's name


def recognise(source: Source) -> bool:
    if find_config(source, "directory"):
        return True
    if not source.is_folder and source.show(source.location).lower() != _CAPTIONS:
        return False
    if (location := source.top.find(_CAPTIONS)) is None:
        return False
    # Other tools give this name to a list of objects, or to JSONL: those are tables.
    return _TABLE_START.match(source.read_text(location)) is None


def read(source: Source) -> pa.Table:
    source.unused_media_reason = "In no directory of the dataset. diffusion-pipe reads no subfolders."
    if (location := find_config(source, "directory")) is None:
        if extension(source.location) == ".toml":
            raise BadFile(
                f"{source.location} has no [[directory]]. Pass the dataset's TOML, not the training's."
            )
        return _read_directory(source, source.top, Section(source, source.location, {}))

    source.used.add(location)
    sections = read_sections(source, location, "directory")
    parts = []
    for section in sections:
        if (folder := section.folder("path")) is None:
            raise BadFile(f"{section.name} has no path. Add path = 'folder of media'.")
        group = source.add_group(_plan_options(source, section))
        if controls := section.location("control_path"):
            source.control_folders[group] = controls
        parts.append(with_columns(_read_directory(source, folder, section), group=group))
    warn_of_unused(source, location, sections)
    return join_records(parts)


def _read_directory(source: Source, folder: Folder, section: Section) -> pa.Table:
    below = source.tree.walk(folder.location)
    source.searched += below
    source.used.update(
        each.location for each in below if f"{each.location}/".startswith(folder.locate("cache/"))
    )
    items = [Item(folder, name) for name in folder.media]
    tars = [folder.locate(name) for name in folder.files_of_type([".tar"])]
    packed = [read_tar(source, tar, list_members(tar)) for tar in tars]

    if captions := folder.find(_CAPTIONS):
        locations = [item.location for item in items]
        loose = make_records(list(map(source.show, locations)), location=locations)
        prefixes = [source.show(folder.locate("")), *(source.show(tar) + "/" for tar in tars)]
        records = _with_listed_captions(source, captions, dict(zip(prefixes, [loose, *packed], strict=True)))
    else:
        records = join_records([read_sidecars(source, items, [".txt"], blank=[""]), *packed])

    has_caption = records["captions"].is_valid()
    if section.get("skip_empty_caption", True):
        reason = "It has no caption, and diffusion-pipe leaves such files out. Add one."
        records = skip_where(records, pc.invert(has_caption), reason)
    variants = pc.coalesce(records["captions"], pa.scalar([""], records["captions"].type))
    # Each caption of a file counts as one more sample in an epoch.
    num_repeats = _whole_repeats(source, section)
    records = with_columns(
        records,
        captions=with_prefix(variants, section.get("caption_prefix", "")),
        has_caption=has_caption,
        repeats=pc.multiply(pc.list_value_length(variants).cast(pa.int64()), num_repeats),
    )
    records = skip_where(records, pc.equal(records["repeats"], 0), f"{section.name} has num_repeats = 0.")

    default_mask = section.location("default_mask_file")
    if masks := section.folder("mask_path"):
        return attach_masks(source, records, masks.location, default_mask)
    return with_columns(records, mask_location=default_mask)


def _whole_repeats(source: Source, section: Section) -> int:
    """diffusion-pipe takes a fraction by leaving samples out, which reelfeed does only when asked."""
    repeats = section.raw("num_repeats", 1)
    if isinstance(repeats, float) and repeats > 0 and repeats % 1 > 0:
        whole = max(1, round(repeats))
        source.warn(
            f"{section.name}: num_repeats = {repeats} counts as {whole}. For exact shares, use rf.mix."
        )
        repeats = whole
    return section.as_count("num_repeats", repeats, minimum=0)


def _with_listed_captions(source: Source, location: str, parts: dict[str, pa.Table]) -> pa.Table:
    """`parts` holds records by what their paths have before the name that `captions.json` gives them."""
    name = source.show(location)
    listed = parse_json(source.read_text(location), name)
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


def _plan_options(source: Source, section: Section) -> dict[str, Any]:
    options: dict[str, Any] = {"upscale": True}
    given = section.raw("resolutions", [])
    sizes = [section.size("resolutions", size) for size in (given if isinstance(given, list) else [given])]
    sides = tuple(round(math.sqrt(width * height)) for width, height in sizes)
    if section.get("enable_ar_bucket", False) or len(sides) > 1:
        options |= {"resolution": sides} if sides else {}
        if not section.get("enable_ar_bucket", False):
            source.warn(
                f"{section.name}: with several resolutions, files keep their aspect and are not cut square."
            )
    elif sides:
        options |= {"height": sides[0], "width": sides[0]}
    if lengths := section.counts("frame_buckets"):
        options["frames"] = tuple(lengths)
    return options
