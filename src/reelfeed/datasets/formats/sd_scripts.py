"""sd-scripts' dataset TOML: `[[datasets]]`, each with `[[datasets.subsets]]` of folders."""

import dataclasses
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.columns import TableReader
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, Folder
from reelfeed.datasets.formats.kohya import EXTENSIONS, read_concept, with_priors
from reelfeed.datasets.formats.musubi import batch_options, size_options
from reelfeed.datasets.records import Contents, join_records, map_captions, skip_where, with_columns
from reelfeed.datasets.rows import Rows, read_captions
from reelfeed.datasets.tables import read_table
from reelfeed.datasets.toml_config import Section, find_config, read_sections

NAME = "sd-scripts"
SUMMARY = "sd-scripts' TOML file with [[datasets.subsets]]"
ORDER = 15
OPTIONS = ()


def recognise(dataset: RawDataset) -> bool:
    location = find_config(dataset, "datasets")
    return location is not None and any(
        "subsets" in each.values for each in read_sections(dataset, location, "datasets")
    )


def read(dataset: RawDataset) -> Contents:
    if (location := find_config(dataset, "datasets")) is None:
        raise BadFile(f"{dataset.location} is not a TOML file with [[datasets.subsets]], and holds none.")
    parts, groups, searched = [], [], []
    for group, section in enumerate(read_sections(dataset, location, "datasets")):
        # The resolution may also be a flag of sd-scripts.
        groups.append(
            (size_options(section) if "resolution" in section.values else {}) | batch_options(section)
        )
        samples: list[pa.Table] = []
        priors: list[pa.Table] = []
        for subset in section.entries("subsets"):
            folder = subset.folder("image_dir")
            searched += dataset.tree.walk(folder.location) if folder else []
            (priors if subset.get("is_reg", False) else samples).append(_read_subset(subset, folder))
        parts.append(with_columns(with_priors(join_records(samples), join_records(priors)), group=group))
    unused = f"No subset of {dataset.show(location)} takes it. sd-scripts reads no subfolders."
    return Contents(join_records(parts), groups=tuple(groups), searched=searched, unused_media_reason=unused)


def _read_subset(subset: Section, folder: Folder | None) -> pa.Table:
    dataset, repeats = subset.dataset, subset.count("num_repeats", 1, minimum=0)
    if metadata := subset.location("metadata_file"):
        reader = TableReader(dataset)
        rows = _with_tags(read_table(dataset, metadata), subset.get("caption_separator", ","))
        reader.add(rows, folder.location if folder else dataset.root, repeats=repeats)
        records = reader.contents().records
        if folder:
            reason = f"No entry of {dataset.show(metadata)} names just this file. Add one."
            dataset.explain_unused(map(folder.locate, folder.media), reason)
    elif folder:
        ending = subset.get("caption_extension", "").strip().lstrip(".")
        name = subset.get("class_tokens", "")
        records = read_concept(dataset, folder, repeats, name, [f".{ending}"] if ending else EXTENSIONS)
    else:
        raise BadFile(f"{subset.name} needs an image_dir or a metadata_file.")
    before, after = subset.get("caption_prefix", ""), subset.get("caption_suffix", "")
    captions = map_captions(
        records["captions"],
        lambda texts: pc.utf8_trim_whitespace(pc.binary_join_element_wise(before, texts, after, " ")),
    )
    records = with_columns(records, captions=captions, **_tag_options(subset))
    return skip_where(records, pc.equal(records["repeats"], 0), f"{subset.name} has num_repeats = 0.")


def _tag_options(subset: Section) -> dict[str, Any]:
    """Under another separator than a comma, the keys stay unread, and so are named as not honoured."""
    if str(subset.values.unnoted.get("caption_separator", ",")).strip() != ",":
        return {}
    shuffles, rate = subset.get("shuffle_caption", False), subset.raw("caption_tag_dropout_rate", 0)
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate <= 1:
        raise subset.refuse("caption_tag_dropout_rate", "a number from 0 to 1")
    settings = subset.dataset.settings
    if not (shuffles or rate or settings.shuffle_tags or settings.tag_dropout):
        return {}
    num_kept = subset.count("keep_tokens", 0, minimum=0)
    return {"shuffle_tags": shuffles, "tag_dropout": float(rate), "keep_tags": num_kept}


def _with_tags(rows: Rows, separator: str) -> Rows:
    """A file's tags follow its caption."""
    if not rows.present(["tags"]):
        return rows
    keys = rows.present(["caption", "tags"])
    cells = zip(*(read_captions(rows, key).to_pylist() for key in keys), strict=True)
    joined = [f"{separator.strip()} ".join(text for cell in row for text in cell or []) for row in cells]
    table = rows.table.drop_columns(keys).append_column("caption", pa.array(joined, pa.string()))
    return dataclasses.replace(rows, table=table)
