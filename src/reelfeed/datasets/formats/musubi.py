"""musubi-tuner's dataset TOML: `[general]`, then `[[datasets]]` of folders or JSONL files."""

import math
import posixpath
from typing import Any

import pyarrow as pa

from reelfeed.datasets.records import join_records, skip_where, with_columns
from reelfeed.datasets.sidecars import Item, read_sidecars
from reelfeed.datasets.source import Source
from reelfeed.datasets.tables.files import read_table
from reelfeed.datasets.tables.records import TableReader
from reelfeed.datasets.text import BadFile
from reelfeed.datasets.toml_config import Section, find_config, read_sections, warn_of_unused
from reelfeed.media import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS

_SOURCES = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")
_CONTROL_SIZES = ("qwen_image_edit_control_resolution", "control_resolution")
_UNRESIZED_CONTROLS = (
    "no_resize_control",
    "flux_kontext_no_resize_control",
    "qwen_image_edit_no_resize_control",
)
_ANY_SIZE = 8192  # A reference is never enlarged, so this leaves it as it is.
_CLIPS = {"head": "head", "chunk": "chunks", "slide": "sliding", "uniform": "even", "full": "full"}


def recognise(source: Source) -> bool:
    return find_config(source, "datasets") is not None


def read(source: Source) -> pa.Table:
    if (location := find_config(source, "datasets")) is None:
        raise BadFile(f"{source.location} is not a TOML file with [[datasets]], and holds none.")
    source.used.add(location)
    source.unused_media_reason = (
        f"No dataset of {source.show(location)} takes it. musubi reads no subfolders."
    )
    sections = read_sections(source, location, "datasets")
    records = join_records([_read_dataset(source, section) for section in sections])
    warn_of_unused(source, location, sections)
    return records


def _read_dataset(source: Source, section: Section) -> pa.Table:
    keys = [key for key in _SOURCES if key in section.values]
    if len(keys) != 1 or not section.get(keys[0], "").strip():
        raise BadFile(f"{section.name} needs exactly one of {', '.join(_SOURCES)}.")
    is_video = keys[0].startswith("video")
    group = source.add_group(_size_options(section) | (_clip_options(section) if is_video else {}))
    if controls := section.location("control_directory"):
        source.control_folders[group] = controls
    if keys[0].endswith("directory"):
        records = _read_folder(source, section, keys[0], VIDEO_EXTENSIONS if is_video else IMAGE_EXTENSIONS)
    else:
        records = _read_jsonl(source, section.location(keys[0]) or "")
    if controls or records["conversation"].null_count < len(records):
        source.groups[group] |= _control_options(section)
    repeats = section.count("num_repeats", 1, minimum=0)
    records = with_columns(records, group=group, repeats=repeats)
    return skip_where(records, pa.repeat(repeats == 0, len(records)), f"{section.name} has num_repeats = 0.")


def _read_folder(source: Source, section: Section, key: str, extensions: frozenset[str]) -> pa.Table:
    folder = section.folder(key)
    assert folder is not None
    source.searched += source.tree.walk(folder.location)
    items = [Item(folder, name) for name in folder.files_of_type(extensions)]
    ending = "." + section.get("caption_extension", ".txt").strip().lstrip(".")
    records = read_sidecars(source, items, [ending], blank=[""])
    reason = f"It has no {ending} caption file, and musubi leaves such files out. Add one."
    return skip_where(records, records["captions"].is_null(), reason)


def _read_jsonl(source: Source, location: str) -> pa.Table:
    reader = TableReader(source)
    reader.add(read_table(source, location), posixpath.dirname(location))
    return reader.records()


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


def _size_options(section: Section) -> dict[str, Any]:
    width, height = section.size("resolution", section.raw("resolution", [960, 544]))
    upscale = not section.get("bucket_no_upscale", False)
    if section.get("enable_bucket", False):
        return {"resolution": (round(math.sqrt(width * height)),), "upscale": upscale}
    return {"height": height, "width": width, "upscale": True}


def _clip_options(section: Section) -> dict[str, Any]:
    mode = section.get("frame_extraction", "head").strip().lower()
    if mode not in _CLIPS:
        raise section.refuse("frame_extraction", f"one of {', '.join(_CLIPS)}")
    options: dict[str, Any] = {"clips": _CLIPS[mode]}
    lengths, max_frames = section.counts("target_frames"), section.count("max_frames", 129)
    stride, num_clips = section.count("frame_stride", 1), section.count("frame_sample", 1)
    if mode == "full":
        options["frames"] = (max_frames,)
    elif lengths:
        options |= {"frames": tuple(lengths), "every_length": True}
    if mode == "slide":
        options["clip_stride"] = stride
    if mode == "uniform":
        options["clips_per_video"] = num_clips
    # With source_fps, musubi resamples to the model's rate, which reelfeed does from the real timestamps.
    if section.raw("source_fps") is None:
        section.source.warn(
            "Without source_fps, musubi takes every frame of a video, while reelfeed resamples to the "
            "model's rate. For musubi's way, pass --frame-step 1."
        )
    return options
