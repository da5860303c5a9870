"""WebDataset and img2dataset: tar files whose members share a key, as `0001.jpg` and `0001.txt` do."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from reelfeed.datasets.json_captions import captions_of
from reelfeed.datasets.names import is_media, stem
from reelfeed.datasets.records import RECORD_SCHEMA, join_records
from reelfeed.datasets.sidecars import caption_extensions, split_captions
from reelfeed.datasets.source import Source
from reelfeed.datasets.splits import choose_split, set_aside
from reelfeed.datasets.tars import Member, list_members
from reelfeed.datasets.text import BadFile, decode, fold, map_reads, parse_json
from reelfeed.progress import progress_bar

_TARS_AT_ONCE = 32


def recognise(source: Source) -> bool:
    num_loose = sum(len(folder.media) for folder in source.folders) if source.is_folder else 0
    return len(source.files_of_type([".tar"])) > num_loose


def read(source: Source) -> pa.Table:
    if not (tars := source.files_of_type([".tar"])):
        raise BadFile(f"{source.location} is not a .tar file, and holds none.")
    wanted, others = choose_split(source, tars)
    parts = []
    with progress_bar("Listing tars", len(wanted)) as advance:
        for start in range(0, len(wanted), _TARS_AT_ONCE):
            batch = wanted[start : start + _TARS_AT_ONCE]
            for location, members in zip(batch, map_reads(list_members, batch), strict=True):
                parts.append(read_tar(source, location, members))
            advance(len(batch))
    # img2dataset writes these beside each tar, and they repeat what is in it.
    source.used.update(stem(tar) + ending for tar in tars for ending in (".parquet", "_stats.json"))
    return join_records([*parts, set_aside(source, others)])


def read_tar(source: Source, location: str, members: Sequence[Member]) -> pa.Table:
    source.used.add(location)
    tar = _Tar(
        source, source.show(location), {fold(each.name): each for each in members if each.data is not None}
    )
    samples = [tar.sample(each) for each in members if each.reason is None and is_media(each.name)]
    others = [
        tar.record(each) | {"reason": each.reason or "Neither an image or video, nor the caption of one."}
        for each in members
        if each.reason is not None or not (is_media(each.name) or each.name in tar.used)
    ]
    return pa.Table.from_pylist(samples + others, RECORD_SCHEMA)


class _Tar:
    def __init__(self, source: Source, path: str, texts: Mapping[str, Member]) -> None:
        self._source, self._path, self._texts = source, path, texts
        self.used: set[str] = set()

    def record(self, member: Member) -> dict[str, Any]:
        path = f"{self._path}/{member.name}" if member.name else self._path
        return {"path": path, "location": member.location, "repeats": 1, "group": 0}

    def sample(self, member: Member) -> dict[str, Any]:
        text, details, label = (
            self._beside(member, endings)
            for endings in (caption_extensions(self._source), [".json"], [".cls"])
        )
        try:
            return self.record(member) | {
                "captions": self._captions(text, details),
                "label": self._label(label),
            }
        except BadFile as error:
            return self.record(member) | {"reason": str(error)}

    def _beside(self, member: Member, endings: Sequence[str]) -> Member | None:
        """A key ends at the name's first dot; in a tar of a plain folder, it ends at the last."""
        name = fold(member.name)
        first_dot = name.index(".", name.rfind("/") + 1)
        for key in (stem(name), name[:first_dot]):
            for ending in endings:
                if found := self._texts.get(key + ending.lower()):
                    self.used.add(found.name)
                    return found
        return None

    def _read(self, member: Member) -> tuple[str, str]:
        name = f"{self._path}/{member.name}"
        return decode(member.data or b"", name, self._source.settings.encoding), name

    def _captions(self, text: Member | None, details: Member | None) -> list[str] | None:
        settings = self._source.settings
        captions = None
        if text and settings.caption_column is None:
            captions = split_captions(self._read(text)[0], settings.caption_lines or "whole")
        if details is None:
            return captions
        try:
            content, name = self._read(details)
            value = parse_json(content, name)
            self._warn_of_borders(value)
            return captions or captions_of(self._source, value, name)
        except BadFile:
            if captions is None:
                raise
            return captions

    def _label(self, member: Member | None) -> int | None:
        if member is None:
            return None
        text, name = self._read(member)
        if not (text := text.strip()).removeprefix("-").isdecimal() or len(text) > 15:
            raise BadFile(f"{name} holds {text[:40]!r}, and not the number of a class. Mend it.")
        return int(text)

    def _warn_of_borders(self, value: Any) -> None:
        match value:
            case {"width": 256, "height": 256, "original_width": width, "original_height": height} if (
                width != height
            ):
                self._source.warn(
                    "These images were stored at 256x256, which img2dataset by default fills out with white "
                    "borders that a model would learn. If so, download them with --resize_mode keep_ratio."
                )
