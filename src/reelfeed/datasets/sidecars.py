"""Files that belong to a media file by their name: its caption, in text or JSON, and its loss mask."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.columns import CAPTION_KEYS
from reelfeed.datasets.dataset import RawDataset, absolute
from reelfeed.datasets.files import (
    MAX_SAMPLE_TEXT_BYTES,
    BadFile,
    Folder,
    extension,
    fold,
    is_numbered_image,
    map_reads,
    stem,
)
from reelfeed.datasets.listed import FOLDERS, fold_all, text_column, without
from reelfeed.datasets.lookups import is_in, look_up
from reelfeed.datasets.records import skip_where, with_columns
from reelfeed.datasets.rows import column_key
from reelfeed.datasets.settings import CaptionLines
from reelfeed.datasets.tables import as_text
from reelfeed.datasets.usage import list_some
from reelfeed.errors import SettingsError
from reelfeed.media import IMAGE_EXTENSIONS
from reelfeed.tables import map_chunks

CAPTION_EXTENSIONS = (".txt", ".caption")

_MASK_FOLDERS = {"mask", "masks"}
_MEDIA_FOLDERS = {"image", "images", "img", "imgs", "video", "videos"}
_UNPAIRED = "A mask that fits no media file, or one of two that fit the same. Name it as its media."
_IMAGE_ENDING = rf"(?:{'|'.join(map(re.escape, sorted(IMAGE_EXTENSIONS)))})$"
_MASK_BESIDE = f"(?i)-masklabel{_IMAGE_ENDING}"
_MASK_ALIKE = f"(?i)[-_.]mask{_IMAGE_ENDING}"


class Item(NamedTuple):
    """A media file or folder of frames, and the folder that holds it."""

    folder: Folder
    name: str

    @property
    def location(self) -> str:
        return self.folder.locate(self.name)


def list_items(dataset: RawDataset, folders: Sequence[Folder]) -> list[Item]:
    items = []
    for folder in folders:
        if dataset.settings.frame_folders and holds_frames(folder):
            dataset.honour("frame_folders")
            items.append(Item(dataset.tree.folder(folder.location.rpartition("/")[0]), folder.name))
        else:
            items += [Item(folder, name) for name in folder.media]
    return items


def has_sidecars(dataset: RawDataset, folders: Sequence[Folder]) -> bool:
    extensions = caption_extensions(dataset)
    return any(any(find_sidecars(list_items(dataset, [folder]), extensions)) for folder in folders)


def holds_frames(folder: Folder) -> bool:
    return len(folder.media) > 1 and all(map(is_numbered_image, folder.media))


def caption_extensions(dataset: RawDataset, defaults: Sequence[str] = CAPTION_EXTENSIONS) -> Sequence[str]:
    given = dataset.settings.caption_extension
    return defaults if given is None else ["." + given.lstrip(".")]


def find_sidecars(items: Sequence[Item], extensions: Sequence[str]) -> list[str | None]:
    """For `a.jpg`, the location of `a.jpg.txt` or `a.txt`, or None."""
    endings = tuple(map(fold, extensions))
    indexes: dict[str, dict[str, str]] = {}
    found: list[str | None] = []
    for folder, name in items:
        if (index := indexes.get(folder.location)) is None:
            index = indexes[folder.location] = _index_by_stem(folder, endings)
        bare = stem(name)
        sidecar = index and (
            index.get(name) or index.get(bare) or index.get(fold(name)) or index.get(fold(bare))
        )
        found.append(folder.locate(sidecar) if sidecar else None)
    return found


def _index_by_stem(folder: Folder, endings: Sequence[str]) -> dict[str, str]:
    """Earlier endings win over later ones, and a stem as it is spelt wins over a folded one."""
    exact = {
        name[: -len(ending)]: name
        for ending in reversed(endings)
        for name in folder.files_of_type([extension(ending)])
        if name.lower().endswith(ending)
    }
    return {fold(bare): name for bare, name in exact.items()} | exact


def split_captions(text: str, lines: CaptionLines) -> list[str] | None:
    """The captions in a caption file; None if it is blank."""
    text = text.strip()
    if not text:
        return None
    if lines == "whole":
        return [text]
    captions = [line.strip() for line in text.split("\n") if line.strip()]
    return captions[:1] if lines == "first" else captions


def read_sidecars(
    dataset: RawDataset,
    items: Sequence[Item],
    extensions: Sequence[str] = CAPTION_EXTENSIONS,
    lines: CaptionLines = "whole",
    blank: list[str] | None = None,
) -> pa.Table:
    """One record per item. `extensions` and `lines` are the format's own; the user's settings win.

    `blank` stands for the captions of a caption file that holds none.
    """
    lines = dataset.settings.caption_lines or lines

    def read(location: str) -> list[str] | BadFile | None:
        try:
            text = dataset.read_text(location, MAX_SAMPLE_TEXT_BYTES)
        except BadFile as error:
            return error
        if lines == "first" and not dataset.settings.caption_lines and "\n" in text.strip():
            dataset.warn(
                "Some caption files have several lines, and only the first is read, as in sd-scripts. To use "
                "the others, pass `caption_lines='whole'` or `caption_lines='variants'`."
            )
        return split_captions(text, lines) or blank

    sidecars = find_sidecars(items, caption_extensions(dataset, extensions))
    if any(sidecars):
        dataset.honour("caption_extension", "caption_lines")
    texts = iter(map_reads(read, [sidecar for sidecar in sidecars if sidecar]))
    results = [next(texts) if sidecar else None for sidecar in sidecars]
    return dataset.records(
        [item.location for item in items],
        captions=[None if isinstance(result, BadFile) else result for result in results],
        reason=[str(result) if isinstance(result, BadFile) else None for result in results],
    )


def captions_of(dataset: RawDataset, fields: Mapping[str, Any], name: str) -> list[str] | None:
    """The variants under the caption's key in the JSON file `name`; None if there are none."""
    given = dataset.settings.caption_column
    for key in CAPTION_KEYS if given is None else [column_key(given)]:
        if key in fields:
            dataset.honour("caption_column")
            if captions := as_variants(fields[key], name):
                return captions
    return None


def as_variants(value: Any, name: str) -> list[str] | None:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise BadFile(f"{name}: a caption must be text or a list of texts, not {str(value)[:80]}.")
    return [caption for item in items if (caption := (as_text(item) or "").strip())] or None


def find_mask_folder(dataset: RawDataset) -> str | None:
    """The folder that the user named, or a `masks` that cannot be one class among others."""
    if dataset.settings.masks is not None:
        location = absolute(dataset.settings.masks)
        if dataset.tree.folder(location).error:
            raise SettingsError(f"`masks`: there is no folder {dataset.settings.masks!r}. Check the path.")
        return location
    if not dataset.is_folder:
        return None
    top = dataset.top
    masks = [name for name in top.subfolders if fold(name) in _MASK_FOLDERS]
    others = {fold(name) for name in top.subfolders} - _MASK_FOLDERS
    if len(masks) != 1 or not others <= _MEDIA_FOLDERS or not (others or top.media):
        return None
    dataset.warn(f"{masks[0]}/ is read as loss masks. If it holds samples, rename it.")
    return top.locate(masks[0])


def attach_masks(
    dataset: RawDataset, records: pa.Table, folder: str, default: pa.Array | str | None = None
) -> pa.Table:
    """Gives `images/x/a.jpg` the first of `images/x/a.*`, `x/a.*` and `a.*` below `folder`."""
    locations = [
        each.locate(name)
        for each in dataset.tree.walk(folder)
        for name in each.files
        if extension(name) in IMAGE_EXTENSIONS
    ]
    dataset.explain_unused(locations, _UNPAIRED)
    masks = text_column(locations)
    keys = without_extension(fold_all(pc.utf8_slice_codeunits(masks, len(folder) + 1)))

    paths = fold_all(records["path"])
    tails = [paths, *(without(head, paths) for head in ("^[^/]*/", FOLDERS))]
    found = [look_up(spelling, keys, masks) for tail in tails for spelling in (tail, without_extension(tail))]
    found += [] if default is None else [with_columns(records, mask_location=default)["mask_location"]]
    chosen = map_chunks(pc.coalesce, records["mask_location"], *found)
    if num_without := pc.sum(pc.and_(chosen.is_null(), records["reason"].is_null())).as_py():
        dataset.warn(
            f"Samples with no mask in {dataset.show(folder)} train on the whole picture: {num_without}."
        )
    return with_columns(records, mask_location=chosen)


def skip_masks_beside(records: pa.Table) -> pa.Table:
    """OneTrainer's `a-masklabel.png` and `a-condlabel.png` are no samples."""
    if not pc.any(pc.match_substring_regex(records["path"], f"(?i)label{_IMAGE_ENDING}")).as_py():
        return records
    is_mask = pc.match_substring_regex(records["path"], _MASK_BESIDE)
    return skip_where(
        with_columns(records, reason=pc.if_else(is_mask, _UNPAIRED, records["reason"])),
        pc.match_substring_regex(records["path"], f"(?i)-condlabel{_IMAGE_ENDING}"),
        "OneTrainer's conditioning image. To use it as a source, see `control`.",
    )


def attach_all_masks(dataset: RawDataset, records: pa.Table) -> pa.Table:
    """A sample's mask is the one that its row names, or that of the masks folder, or the one beside it."""
    _warn_of_masks_alike(dataset, records)
    is_mask = pc.fill_null(pc.equal(records["reason"], _UNPAIRED), False)
    masks, beside = records.filter(is_mask), None
    if len(masks):
        owners = pc.replace_substring_regex(fold_all(masks["path"]), _MASK_BESIDE, "")
        beside = look_up(without_extension(fold_all(records["path"])), owners, masks["location"])
    if (folder := find_mask_folder(dataset)) is not None:
        records = attach_masks(dataset, records, folder, beside)
    if beside is None:
        return records
    chosen = map_chunks(pc.coalesce, records["mask_location"], beside)
    is_attached = pc.and_(is_mask, is_in(records["location"], chosen))
    return with_columns(records, mask_location=chosen).filter(pc.invert(is_attached))


def _warn_of_masks_alike(dataset: RawDataset, records: pa.Table) -> None:
    """`a_mask.png` beside `a.jpg` may as well be for inpainting, or a picture of a mask."""
    alike = records.filter(pc.match_substring_regex(records["path"], _MASK_ALIKE))
    has_caption = pc.coalesce(alike["has_caption"], alike["captions"].is_valid())
    paths = alike["path"].filter(pc.and_not(alike["reason"].is_null(), has_caption))
    if len(paths):
        owners = pc.replace_substring_regex(paths, _MASK_ALIKE, "")
        paths = paths.filter(is_in(owners, without_extension(records["path"])))
    if len(paths):
        dataset.warn(
            f"These train as pictures: {list_some(paths.to_pylist(), 3)}. If they are loss masks, move them "
            "to a folder of their own, each named as its picture, and pass it as `masks`."
        )


def unlisted_masks(dataset: RawDataset, records: pa.Table) -> pa.Table:
    """OneTrainer's masks beside media that a table names."""
    ending, folders = "-masklabel.png", dataset.tree.listed()
    names = [
        each.locate(name)
        for each in folders
        for name in each.files_of_type([".png"])
        if name.endswith(ending)
    ]
    if names:
        masks = pa.array(names)
        has_owner = is_in(
            pc.utf8_slice_codeunits(masks, 0, -len(ending)), without_extension(records["location"])
        )
        is_taken = pc.or_(is_in(masks, records["location"]), is_in(masks, records["mask_location"]))
        names = masks.filter(pc.and_not(has_owner, is_taken)).to_pylist()
    return dataset.records(names)


def without_extension(paths: pa.Array) -> pa.Array:
    return without(r"\.[^./]*$", paths)
