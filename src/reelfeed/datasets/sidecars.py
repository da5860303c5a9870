"""Media files in folders, each with the caption file of the same name beside it."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from reelfeed.datasets.names import extension, is_numbered_image, stem
from reelfeed.datasets.records import make_records
from reelfeed.datasets.settings import CaptionLines
from reelfeed.datasets.source import Source
from reelfeed.datasets.text import BadFile, fold, map_reads
from reelfeed.datasets.tree import Folder

CAPTION_EXTENSIONS = (".txt", ".caption")


class Item(NamedTuple):
    """A media file or folder of frames, and the folder that holds it."""

    folder: Folder
    name: str

    @property
    def location(self) -> str:
        return self.folder.locate(self.name)


def list_items(source: Source, folders: Sequence[Folder]) -> list[Item]:
    items = []
    for folder in folders:
        if source.settings.frame_folders and holds_frames(folder):
            items.append(Item(source.tree.folder(folder.location.rpartition("/")[0]), folder.name))
        else:
            items += [Item(folder, name) for name in folder.media]
    return items


def has_sidecars(source: Source, folders: Sequence[Folder]) -> bool:
    extensions = caption_extensions(source)
    return any(any(find_sidecars(list_items(source, [folder]), extensions)) for folder in folders)


def holds_frames(folder: Folder) -> bool:
    return len(folder.media) > 1 and all(map(is_numbered_image, folder.media))


def caption_extensions(source: Source, defaults: Sequence[str] = CAPTION_EXTENSIONS) -> Sequence[str]:
    given = source.settings.caption_extension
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
    source: Source,
    items: Sequence[Item],
    extensions: Sequence[str] = CAPTION_EXTENSIONS,
    lines: CaptionLines = "whole",
    blank: list[str] | None = None,
) -> pa.Table:
    """One record per item. `extensions` and `lines` are the layout's own; the user's settings win.

    `blank` stands for the captions of a caption file that holds none.
    """
    lines = source.settings.caption_lines or lines

    def read(location: str) -> list[str] | BadFile | None:
        try:
            return split_captions(source.read_text(location), lines) or blank
        except BadFile as error:
            return error

    sidecars = find_sidecars(items, caption_extensions(source, extensions))
    texts = iter(map_reads(read, [sidecar for sidecar in sidecars if sidecar]))
    results = [next(texts) if sidecar else None for sidecar in sidecars]
    locations = [item.location for item in items]
    return make_records(
        [source.show(location) for location in locations],
        location=locations,
        captions=[None if isinstance(result, BadFile) else result for result in results],
        reason=[str(result) if isinstance(result, BadFile) else None for result in results],
    )
