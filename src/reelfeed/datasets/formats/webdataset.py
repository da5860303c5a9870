"""WebDataset and img2dataset: tar files whose members share a key, as `0001.jpg` and `0001.txt` do.

Members are read where they lie, so a tar must be uncompressed.
"""

import posixpath
import tarfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from reelfeed import storage
from reelfeed.datasets.dataset import RawDataset, choose_split, set_aside
from reelfeed.datasets.files import (
    BadFile,
    cached_table,
    decode,
    extension,
    fold,
    is_media,
    is_system_name,
    map_reads,
    parse_json,
    stem,
    unopened,
)
from reelfeed.datasets.records import RECORD_SCHEMA, Contents, join_records
from reelfeed.datasets.sidecars import caption_extensions, captions_of, split_captions
from reelfeed.progress import progress_bar

NAME = "webdataset"
SUMMARY = "uncompressed tar files"
ORDER = 110
OPTIONS = ("split", "caption_column")

_TARS_AT_ONCE = 32

_TEXT_EXTENSIONS = (".txt", ".caption", ".json", ".cls")
_MAX_TEXT_BYTES = 1 << 20
_SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("offset", pa.int64()),
        ("size_bytes", pa.int64()),
        ("data", pa.binary()),
        ("reason", pa.string()),
    ]
)


class Member(NamedTuple):
    """`data` is the content of a small text file. A member with no name stands for damage to the tar."""

    name: str
    location: str
    data: bytes | None
    reason: str | None


def recognise(dataset: RawDataset) -> bool:
    num_loose = sum(len(folder.media) for folder in dataset.folders) if dataset.is_folder else 0
    return len(dataset.files_of_type([".tar"])) > num_loose


def read(dataset: RawDataset) -> Contents:
    if not (tars := dataset.files_of_type([".tar"])):
        raise BadFile(f"{dataset.location} is not a .tar file, and holds none.")
    wanted, others = choose_split(dataset, tars)
    parts = []
    with progress_bar("Listing tars", len(wanted)) as advance:
        for start in range(0, len(wanted), _TARS_AT_ONCE):
            batch = wanted[start : start + _TARS_AT_ONCE]
            for location, members in zip(batch, map_reads(list_members, batch), strict=True):
                parts.append(read_tar(dataset, location, members))
            advance(len(batch))
    # img2dataset writes these beside each tar, and they repeat what is in it.
    dataset.mark_used(stem(tar) + ending for tar in tars for ending in (".parquet", "_stats.json"))
    return Contents(join_records([*parts, set_aside(dataset, others)]))


def read_tar(dataset: RawDataset, location: str, members: Sequence[Member]) -> pa.Table:
    dataset.mark_used([location])
    tar = _Tar(
        dataset, dataset.show(location), {fold(each.name): each for each in members if each.data is not None}
    )
    samples = [tar.sample(each) for each in members if each.reason is None and is_media(each.name)]
    others = [
        tar.record(each) | {"reason": each.reason or "Neither an image or video, nor the caption of one."}
        for each in members
        if each.reason is not None or not (is_media(each.name) or each.name in tar.used)
    ]
    return pa.Table.from_pylist(samples + others, RECORD_SCHEMA)


class _Tar:
    def __init__(self, dataset: RawDataset, path: str, texts: Mapping[str, Member]) -> None:
        self._dataset, self._path, self._texts = dataset, path, texts
        self.used: set[str] = set()

    def record(self, member: Member) -> dict[str, Any]:
        path = f"{self._path}/{member.name}" if member.name else self._path
        return {"path": path, "location": member.location, "repeats": 1, "group": 0}

    def sample(self, member: Member) -> dict[str, Any]:
        text, details, label = (
            self._beside(member, endings)
            for endings in (caption_extensions(self._dataset), [".json"], [".cls"])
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
        self._dataset.honour("encoding")
        return decode(member.data or b"", name, self._dataset.settings.encoding), name

    def _captions(self, text: Member | None, details: Member | None) -> list[str] | None:
        settings = self._dataset.settings
        captions = None
        if text and settings.caption_column is None:
            self._dataset.honour("caption_extension", "caption_lines")
            captions = split_captions(self._read(text)[0], settings.caption_lines or "whole")
        if details is None:
            return captions
        try:
            content, name = self._read(details)
            value = parse_json(content, name)
            self._warn_of_borders(value)
            return captions or captions_of(self._dataset, self._dataset.fields(value, name), name)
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
                self._dataset.warn(
                    "These images were stored at 256x256, which img2dataset by default fills out with white "
                    "borders that a model would learn. If so, download them with --resize_mode keep_ratio."
                )


def list_members(location: str) -> list[Member]:
    try:
        index = cached_table(location, "tar", lambda: _index(location))
    except BadFile as error:
        return [Member("", location, None, str(error))]
    return [
        Member(name, storage.range_location(location, offset, size) if name else location, data, reason)
        for name, offset, size, data, reason in zip(
            *(column.to_pylist() for column in index.columns), strict=True
        )
    ]


def _index(location: str) -> pa.Table:
    members: dict[str, dict[str, Any]] = {}  # A later member replaces an earlier one of the same name.
    try:
        size_bytes = storage.size_bytes(location)
        with (
            storage.open_file(location) as file,
            tarfile.open(fileobj=file, mode="r:", errors="replace") as tar,
        ):
            for info in tar:
                if info.offset_data + info.size > size_bytes and not info.issparse():
                    raise tarfile.ReadError("unexpected end of data")
                if not info.isdir():
                    member = _describe(info, members)
                    if info.isreg() and not member["reason"] and _is_small_text(info):
                        file.seek(info.offset_data)
                        member["data"] = file.read(info.size)
                    members[member["name"]] = member
            # tarfile also stops, without a word, at a damaged or missing header.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end marker")
    except OSError as error:
        raise unopened(posixpath.basename(location), error) from error
    except tarfile.TarError as error:
        reason = (
            f"The tar breaks off after {len(members)} members ({error}). Download it again."
            if members
            else f"Not an uncompressed tar file ({error}). Decompress it, or download it again."
        )
        members[""] = {"name": "", "reason": reason}
    return pa.Table.from_pylist(list(members.values()), _SCHEMA)


def _is_small_text(info: tarfile.TarInfo) -> bool:
    return extension(info.name) in _TEXT_EXTENSIONS and info.size <= _MAX_TEXT_BYTES


def _describe(info: tarfile.TarInfo, earlier: dict[str, dict[str, Any]]) -> dict[str, Any]:
    name = _clean(info.name)
    member = {"name": name, "offset": info.offset_data, "size_bytes": info.size, "reason": None}
    parts = name.split("/")
    if parts[0] in ("", ".."):
        return member | {"reason": "Its name leads outside the tar. Pack it again with relative names."}
    if any(map(is_system_name, parts)):
        return member | {"reason": "A hidden or system file. Nothing needs doing."}
    if info.islnk() and _clean(info.linkname) in earlier:
        return earlier[_clean(info.linkname)] | {"name": name}
    if not info.isreg() or info.issparse():
        return member | {"reason": "A link or special file, which a tar may not follow. Pack it with tar -h."}
    return member


def _clean(name: str) -> str:
    return posixpath.normpath(name.encode(errors="replace").decode().replace("\\", "/"))
