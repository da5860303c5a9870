"""Loss masks in a folder of their own, paired with the media by name."""

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.listed import fold_all, look_up
from reelfeed.datasets.names import extension
from reelfeed.datasets.records import with_columns
from reelfeed.datasets.source import Source, absolute
from reelfeed.datasets.text import fold
from reelfeed.errors import SettingsError
from reelfeed.media import IMAGE_EXTENSIONS

_MASK_FOLDERS = {"mask", "masks"}
_MEDIA_FOLDERS = {"image", "images", "img", "imgs", "video", "videos"}


def find_mask_folder(source: Source) -> str | None:
    """The folder that the user named, or a `masks` that cannot be one class among others."""
    if source.settings.masks is not None:
        location = absolute(source.settings.masks)
        if source.tree.folder(location).error:
            raise SettingsError(f"masks: there is no folder {source.settings.masks!r}. Check the path.")
        return location
    if not source.is_folder:
        return None
    top = source.top
    masks = [name for name in top.subfolders if fold(name) in _MASK_FOLDERS]
    others = {fold(name) for name in top.subfolders} - _MASK_FOLDERS
    if len(masks) != 1 or not others <= _MEDIA_FOLDERS or not (others or top.media):
        return None
    source.warn(f"{masks[0]}/ is read as loss masks. If it holds samples, rename it.")
    return top.locate(masks[0])


def attach_masks(source: Source, records: pa.Table, folder: str, default: str | None = None) -> pa.Table:
    """Gives `images/x/a.jpg` the first of `images/x/a.*`, `x/a.*` and `a.*` below `folder`."""
    locations = [
        each.locate(name)
        for each in source.tree.walk(folder)
        for name in each.files
        if extension(name) in IMAGE_EXTENSIONS
    ]
    unpaired = "A mask that fits no media file, or one of two that fit the same. Name it as its media."
    source.unused_reasons.update(dict.fromkeys(locations, unpaired))
    masks = pa.array(locations, pa.string())
    keys = _stems(fold_all(pc.utf8_slice_codeunits(masks, len(folder) + 1)))

    paths = fold_all(records["path"])
    tails = [paths, *(pc.replace_substring_regex(paths, head, "") for head in ("^[^/]*/", "(?s)^.*/"))]
    found = [look_up(spelling, keys, masks) for tail in tails for spelling in (tail, _stems(tail))]
    chosen = pc.coalesce(records["mask_location"], *found, pa.scalar(default, pa.string()))
    if num_without := chosen.filter(records["reason"].is_null()).null_count:
        source.warn(
            f"Samples with no mask in {source.show(folder)} train on the whole picture: {num_without}."
        )
    return with_columns(records, mask_location=chosen)


def _stems(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, r"\.[^./]*$", "")
