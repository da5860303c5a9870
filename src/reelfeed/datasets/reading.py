"""From what the user names as the dataset to its listing."""

from typing import Protocol

import pyarrow as pa

from reelfeed import storage
from reelfeed.compat.formats import bernini, label_list, mini_imagenet, nemo
from reelfeed.datasets import hub
from reelfeed.datasets.captions import finish_captions
from reelfeed.datasets.formats import (
    diffusion_pipe,
    finetrainers,
    folder,
    huggingface,
    imagenet,
    kohya,
    musubi,
    table,
    webdataset,
)
from reelfeed.datasets.leftovers import list_leftovers
from reelfeed.datasets.masks import attach_masks, find_mask_folder
from reelfeed.datasets.names import extension
from reelfeed.datasets.records import Listing, join_records
from reelfeed.datasets.settings import ScanSettings
from reelfeed.datasets.source import Source, absolute
from reelfeed.datasets.subsets import keep_subset
from reelfeed.datasets.text import BadFile
from reelfeed.editing.datasets.linking import link_conversations
from reelfeed.errors import ReelfeedError, SettingsError


class Layout(Protocol):
    def recognise(self, source: Source) -> bool: ...

    def read(self, source: Source) -> pa.Table: ...


# The first that recognises a dataset reads it.
LAYOUTS: dict[str, Layout] = {
    "bernini": bernini,
    "musubi": musubi,
    "huggingface": huggingface,
    "diffusion-pipe": diffusion_pipe,
    "finetrainers": finetrainers,
    "kohya": kohya,
    "label-list": label_list,
    "mini-imagenet": mini_imagenet,
    "nemo": nemo,
    "table": table,
    "webdataset": webdataset,
    "imagenet": imagenet,
    "folder": folder,
}

# The layouts that can honour an option. With any other it would be ignored, so it is refused.
_TABLES = ("huggingface", "table", "mini-imagenet")
_LAYOUTS_BY_OPTION = {
    "where": _TABLES,
    "path_column": _TABLES,
    "caption_column": (*_TABLES, "musubi", "nemo", "webdataset"),
    "split": (*_TABLES, "imagenet", "webdataset", "folder", "bernini"),
    "frame_folders": ("folder", "imagenet", "nemo", "huggingface", "table", "label-list", "finetrainers"),
}


def read_layout(data: str, settings: ScanSettings) -> Listing:
    """Lists a folder, a list, table, TOML, tar or media file, a URL of any of these, or a hub dataset."""
    source = _open(data, settings)
    masks = find_mask_folder(source)
    source.companions += [each for each in (masks, settings.control and absolute(settings.control)) if each]
    try:
        name = settings.layout or _recognise(source)
        _require_options(name, settings)
        records = LAYOUTS[name].read(source)
    except BadFile as error:
        if source.is_folder and settings.layout is None:
            raise BadFile(f"{error} To read the folder without it, pass --layout folder.") from error
        raise
    if settings.subset_file is not None:
        records = keep_subset(source, records, settings.subset_file)
    if masks is not None:
        records = attach_masks(source, records, masks)

    records = link_conversations(source, records)
    records = join_records([records, list_leftovers(source, records)])
    return Listing(
        layout=name,
        root=source.root,
        records=finish_captions(records, settings.caption_prefix),
        groups=tuple(source.groups) or ({},),
        warnings=tuple(source.warnings),
        conversations=source.conversations,
        label_names=tuple(source.label_names),
        probes=source.probes,
    )


def _open(data: str, settings: ScanSettings) -> Source:
    location = absolute(hub.download(data) if hub.is_hub_id(data) else data)
    if not data or not storage.exists(location):
        raise ReelfeedError(f"There is no file or folder {data!r}. Check the path.")
    root = location if storage.is_folder(location) else location.rpartition("/")[0]
    source = Source(location, root, settings, is_confined=hub.is_from_hub(location + "/"))
    if source.is_folder:
        source.searched += source.tree.walk(root)
    return source


def _recognise(source: Source) -> str:
    for name, layout in LAYOUTS.items():
        is_recognised = layout.recognise(source)
        source.used.clear()  # A file that was only looked at still needs its fate.
        if is_recognised:
            return name
    if extension(source.location) == ".toml":
        raise BadFile(
            f"{source.location} has neither [[datasets]] (musubi-tuner) nor [[directory]] (diffusion-pipe). "
            "Pass the dataset's TOML, not the training's."
        )
    raise BadFile(
        f"{source.location} is no kind of dataset that reelfeed reads. Pass a folder, an image or video, or "
        "a .csv, .tsv, .jsonl, .json, .parquet, .txt, .npy, .toml or .tar file. Unpack a compressed archive "
        "first, and save a spreadsheet as CSV."
    )


def _require_options(layout: str, settings: ScanSettings) -> None:
    for option, layouts in _LAYOUTS_BY_OPTION.items():
        if getattr(settings, option) and layout not in layouts:
            raise SettingsError(
                f"{option} has no meaning in this dataset's layout, {layout}. Leave it out, or set layout "
                f"to one of: {', '.join(layouts)}."
            )
