"""musubi-tuner's dataset TOML: `[general]`, then `[[datasets]]` of folders or JSONL files."""

import dataclasses
import math
import posixpath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.columns import TableReader
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile
from reelfeed.datasets.records import Contents, join_records, skip_where, with_columns
from reelfeed.datasets.sidecars import Item, read_sidecars
from reelfeed.datasets.tables import read_table
from reelfeed.datasets.toml_config import Section, find_config, read_sections
from reelfeed.media import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS

NAME = "musubi"
SUMMARY = "musubi-tuner's TOML file with [[datasets]]"
ORDER = 20
OPTIONS = ("caption_column",)

_MEDIA_KEYS = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")
_CONTROL_SIZES = ("qwen_image_edit_control_resolution", "control_resolution")
_UNRESIZED_CONTROLS = (
    "no_resize_control",
    "flux_kontext_no_resize_control",
    "qwen_image_edit_no_resize_control",
)
_ANY_SIZE = 8192  # A reference is never enlarged, so this leaves it as it is.
_CLIPS = {"head": "head", "chunk": "chunks", "slide": "sliding", "uniform": "even", "full": "full"}


def recognise(dataset: RawDataset) -> bool:
    return find_config(dataset, "datasets") is not None


def read(dataset: RawDataset) -> Contents:
    if (location := find_config(dataset, "datasets")) is None:
        raise BadFile(f"{dataset.location} is not a TOML file with [[datasets]], and holds none.")
    sections = read_sections(dataset, location, "datasets")
    parts = [_read_section(dataset, section, group) for group, section in enumerate(sections)]
    # Each list numbered its own labels.
    names = list(dict.fromkeys(name for part in parts for name in part.label_names))
    return Contents(
        join_records(_renumbered(part, names) for part in parts),
        label_names=names,
        groups=tuple(part.groups[0] for part in parts),
        control_folders={group: each for part in parts for group, each in part.control_folders.items()},
        searched=[folder for part in parts for folder in part.searched],
        unused_media_reason=f"No dataset of {dataset.show(location)} takes it. musubi reads no subfolders.",
    )


def _renumbered(part: Contents, names: list[str]) -> pa.Table:
    if not part.label_names:
        return part.records
    numbers = pc.index_in(pa.array(part.label_names), pa.array(names))
    return with_columns(part.records, label=numbers.take(part.records["label"]))


def _read_section(dataset: RawDataset, section: Section, group: int) -> Contents:
    keys = [key for key in _MEDIA_KEYS if key in section.values]
    if len(keys) != 1 or not section.get(keys[0], "").strip():
        raise BadFile(f"{section.name} needs exactly one of {', '.join(_MEDIA_KEYS)}.")
    is_video = keys[0].startswith("video")
    options = size_options(section) | batch_options(section) | (_clip_options(section) if is_video else {})
    control = section.location("control_directory")
    reader = TableReader(dataset)
    if keys[0].endswith("directory"):
        found = _read_folder(dataset, section, keys[0], VIDEO_EXTENSIONS if is_video else IMAGE_EXTENSIONS)
    else:
        location = section.location(keys[0]) or ""
        reader.add(read_table(dataset, location), posixpath.dirname(location))
        found = reader.contents()
    if control or reader.has_parsed_rows:
        options |= _control_options(section)
    repeats = section.count("num_repeats", 1, minimum=0)
    records = with_columns(found.records, group=group, repeats=repeats)
    records = skip_where(
        records, pa.repeat(repeats == 0, len(records)), f"{section.name} has num_repeats = 0."
    )
    controls = {group: control} if control else {}
    return dataclasses.replace(found, records=records, groups=(options,), control_folders=controls)


def _read_folder(dataset: RawDataset, section: Section, key: str, extensions: frozenset[str]) -> Contents:
    folder = section.folder(key)
    assert folder is not None
    items = [Item(folder, name) for name in folder.files_of_type(extensions)]
    ending = "." + section.get("caption_extension", ".txt").strip().lstrip(".")
    records = read_sidecars(dataset, items, [ending], blank=[""])
    reason = f"It has no {ending} caption file, and musubi leaves such files out. Add one."
    records = skip_where(records, records["captions"].is_null(), reason)
    return Contents(records, searched=dataset.tree.walk(folder.location))


def _control_options(section: Section) -> dict[str, Any]:
    """Controls that have a size of their own are references, and are not cropped with their target."""
    options = {}
    for key in _CONTROL_SIZES:
        if (size := section.raw(key)) is not None:
            options["reference_resolution"] = round(math.sqrt(math.prod(section.size(key, size))))
    for key in _UNRESIZED_CONTROLS:
        if section.get(key, False):
            options.setdefault("reference_resolution", _ANY_SIZE)
    return options


def batch_options(section: Section) -> dict[str, Any]:
    size = section.count("batch_size", 1)
    return {"batch_size": size} if size > 1 else {}


def size_options(section: Section) -> dict[str, Any]:
    width, height = section.size("resolution", section.raw("resolution", [960, 544]))
    if section.get("enable_bucket", False):
        upscale = not section.get("bucket_no_upscale", False)
        return {"resolution": (round(math.sqrt(width * height)),), "upscale": upscale}
    return {"height": height, "width": width, "upscale": True}


def _clip_options(section: Section) -> dict[str, Any]:
    mode = section.get("frame_extraction", "head").strip().lower()
    if mode not in _CLIPS:
        raise section.refuse("frame_extraction", f"one of {', '.join(_CLIPS)}")
    options: dict[str, Any] = {"clips": _CLIPS[mode]}
    if mode == "full":
        options["frames"] = (section.count("max_frames", 129),)
    elif lengths := section.counts("target_frames"):
        options |= {"frames": tuple(lengths), "every_length": True}
    if mode == "slide":
        options["clip_stride"] = section.count("frame_stride", 1)
    if mode == "uniform":
        options["clips_per_video"] = section.count("frame_sample", 1)
    # With source_fps, musubi resamples to the model's rate, which reelfeed does from the real timestamps.
    if section.raw("source_fps") is None:
        section.dataset.warn(
            "Without source_fps, musubi takes every frame of a video, while reelfeed resamples to the "
            "model's rate. For musubi's way, pass `frame_step=1`."
        )
    return options
