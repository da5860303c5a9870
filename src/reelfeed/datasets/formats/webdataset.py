"""WebDataset and img2dataset: tar files whose members share a key, as `0001.jpg` and `0001.txt` do.

Members are read where they lie, so a tar must be uncompressed.
"""

import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from reelfeed import storage
from reelfeed.datasets.columns import CAPTION_KEYS, REFERENCE_WORDS, SOURCE_WORDS, TARGET_WORDS
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import (
    MAX_SAMPLE_TEXT_BYTES,
    BadFile,
    cached_table,
    decode,
    extension,
    fold,
    is_media,
    is_system_name,
    map_reads,
    parse_json,
    require_small,
    stem,
    unopened,
)
from reelfeed.datasets.records import RECORD_SCHEMA, SOURCE_OF, Contents, join_records
from reelfeed.datasets.sidecars import CAPTION_EXTENSIONS, caption_extensions, captions_of, split_captions
from reelfeed.datasets.splits import choose_split, set_aside
from reelfeed.media import IMAGE_EXTENSIONS
from reelfeed.progress import progress_bar

NAME = "webdataset"
SUMMARY = "uncompressed tar files"
ORDER = 110
OPTIONS = ("split", "caption_column")

_TARS_AT_ONCE = 32

_CAPTION_ENDINGS = (*CAPTION_EXTENSIONS, ".text", *(f".{key}.txt" for key in CAPTION_KEYS))
_TEXT_EXTENSIONS = (".txt", ".caption", ".text", ".json", ".cls")
# What the words between a member's key and its extension may say.
_TARGET = re.compile(rf"(.+[._-])?({TARGET_WORDS})(?![a-z]).*")
_SOURCE = re.compile(rf"(.+[._-])?({SOURCE_WORDS}|before|original)(?![a-z]).*")
_REFERENCE = re.compile(rf"(.+[._-])?({REFERENCE_WORDS})(?![a-z]).*")
_MOST_IN_KEY = 100
_UNREAD = "Neither an image or video, nor the caption of one."
_SURPLUS = (
    "Its key has another image or video. If this one is a source for editing, name it as key.source.jpg."
)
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
    """`data` is the content of a text file. A member with no name stands for damage to the tar."""

    name: str
    location: str
    data: bytes | None
    reason: str | None
    size_bytes: int = 0

    @property
    def key(self) -> str:
        """The name up to its first dot."""
        folder, slash, name = fold(self.name).rpartition("/")
        return folder + slash + name.partition(".")[0]

    @property
    def ending(self) -> str:
        """The rest of the name, such as `.source.jpg`."""
        return fold(self.name)[len(self.key) :]

    @property
    def role(self) -> str:
        """`source` for `0001.source.jpg`, and nothing for `0001.jpg`."""
        return stem(self.ending)[1:]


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
            listed = map_reads(lambda location: list_members(dataset, location), batch)
            for location, members in zip(batch, listed, strict=True):
                parts.append(read_tar(dataset, location, members))
            advance(len(batch))
    # img2dataset writes these beside each tar, and they repeat what is in it.
    dataset.mark_used(stem(tar) + ending for tar in tars for ending in (".parquet", "_stats.json"))
    return Contents(join_records([*parts, set_aside(dataset, others)]))


def read_tar(dataset: RawDataset, location: str, members: Sequence[Member], by_key: bool = True) -> pa.Table:
    """Without `by_key`, every image or video is a sample, even if it shares its key with another."""
    dataset.mark_used([location])
    tar = _Tar(dataset, dataset.show(location), members)
    media = [each for each in members if each.reason is None and is_media(each.name)]
    samples = [_cast(group) for group in tar.group(media)] if by_key else [_Sample(each) for each in media]
    has_pairs = any(sample.sources for sample in samples)
    records = [record for sample in samples for record in tar.describe(sample, has_pairs)]

    unused = [each for each in members if each.name not in tar.used]
    keys = {sample.target.key for sample in samples} if unused else set()
    endings = (each.ending for each in unused if each.reason is None and each.key in keys)
    dataset.notes.usage.track("Tar members with these endings are not read", filter(None, endings))
    records += [
        tar.record(each, reason=each.reason or (_SURPLUS if is_media(each.name) else _UNREAD))
        for each in unused
    ]
    return pa.Table.from_pylist(records, RECORD_SCHEMA.append(SOURCE_OF) if has_pairs else RECORD_SCHEMA)


class _Sample(NamedTuple):
    target: Member
    sources: Sequence[Member] = ()
    mask: Member | None = None


def _cast(group: list[Member]) -> _Sample:
    """Gives the media of one key their parts. Those that get none are listed."""
    if len(group) == 1:
        return _Sample(group[0])
    group = sorted(group, key=lambda each: (len(each.role), each.role))  # source2 comes before source10
    masks = [each for each in group if each.role in ("mask", "masklabel")]

    def rank(each: Member) -> tuple[bool, ...]:
        is_image = extension(each.name) in IMAGE_EXTENSIONS
        return (
            each in masks,
            not _TARGET.fullmatch(each.role),
            bool(_SOURCE.fullmatch(each.role)),
            bool(each.role),
            is_image,
        )

    target = min(group, key=rank)
    sources = [
        each
        for each in group
        if each != target and (_SOURCE.fullmatch(each.role) or (target.role and not each.role))
    ]
    if _SOURCE.fullmatch(target.role):
        sources = []
    sources.sort(key=lambda each: bool(_REFERENCE.fullmatch(each.role)))
    return _Sample(target, sources, next((each for each in masks if each != target), None))


class _Tar:
    def __init__(self, dataset: RawDataset, path: str, members: Sequence[Member]) -> None:
        self._dataset, self._path = dataset, path
        self._texts = {
            fold(each.name): each for each in members if each.reason is None and not is_media(each.name)
        }
        self._caption_endings = caption_extensions(dataset, _CAPTION_ENDINGS)
        self.used: set[str] = set()

    def group(self, media: Sequence[Member]) -> list[list[Member]]:
        """A key ends at a name's first dot. `v1.2.jpg` and `v1.3.jpg` may still be unrelated."""
        by_key = defaultdict(list)
        for each in media:
            by_key[each.key].append(each)
        if len(by_key) == len(media):
            return list(by_key.values())
        endings = (*self._caption_endings, ".json", ".cls")
        groups = defaultdict(list)
        for each in media:
            key: str | Member = each.key
            if len(alike := by_key[each.key]) > 1:
                has_own_caption = each.role and self._find([stem(fold(each.name))], self._caption_endings)
                is_shared = self._find([each.key], endings) or (
                    len(alike) <= _MOST_IN_KEY and any(_SOURCE.fullmatch(other.role) for other in alike)
                )
                key = key if is_shared and not has_own_caption else each
            groups[key].append(each)
        return list(groups.values())

    def record(self, member: Member, **columns: Any) -> dict[str, Any]:
        path = f"{self._path}/{member.name}" if member.name else self._path
        return {"path": path, "location": member.location, "repeats": 1, "group": 0, **columns}

    def describe(self, sample: _Sample, has_pairs: bool) -> list[dict[str, Any]]:
        """The records of a sample's target and sources. `has_pairs` says that the tar is one for editing."""
        target, sources, mask = sample
        self.used.update(each.name for each in (target, *sources, mask) if each)
        record = self.record(target, mask_location=mask and mask.location)
        try:
            record |= {
                "captions": self._captions(target),
                "label": self._label(self._beside(target, [".cls"])),
            }
        except BadFile as error:
            record["reason"] = str(error)
        if has_pairs and not sources and (_SOURCE.fullmatch(target.role) or _TARGET.fullmatch(target.role)):
            record["reason"] = (
                "Its key lacks a source or a target, while other keys have both. Add the missing one."
            )
        links = [
            {"target": record["path"], "is_reference": bool(_REFERENCE.fullmatch(each.role))}
            for each in sources
        ]
        return [
            record,
            *(self.record(each, source_of=link) for each, link in zip(sources, links, strict=True)),
        ]

    def _find(self, keys: Sequence[str], endings: Sequence[str]) -> Member | None:
        for key in keys:
            for ending in endings:
                if found := self._texts.get(key + ending.lower()):
                    return found
        return None

    def _beside(self, member: Member, endings: Sequence[str]) -> Member | None:
        name = fold(member.name)
        keys = [stem(name), member.key, name] if name.count(".") > 1 else [stem(name), name]
        if found := self._find(keys, endings):
            self.used.add(found.name)
        return found

    def _read(self, member: Member) -> tuple[str, str]:
        name = f"{self._path}/{member.name}"
        self._dataset.honour("encoding")
        require_small(member.size_bytes, MAX_SAMPLE_TEXT_BYTES, name)
        return decode(member.data or b"", name, self._dataset.settings.encoding), name

    def _captions(self, member: Member) -> list[str] | None:
        settings, details = self._dataset.settings, self._beside(member, [".json"])
        captions = None
        if settings.caption_column is None and (text := self._beside(member, self._caption_endings)):
            self._dataset.honour("caption_extension", "caption_lines")
            captions = split_captions(self._read(text)[0], settings.caption_lines or "whole")
        if details is None:
            return captions
        try:
            content, name = self._read(details)
            value = parse_json(content, name)
            self._warn_of_borders(value)
            fields = self._dataset.fields(value, name)
            # img2dataset repeats the caption there, and such a key is no news.
            if captions is None or value.get("caption") == captions[0]:
                in_json = captions_of(self._dataset, fields, name)
                return captions or in_json
        except BadFile:
            if captions is None:
                raise
            self.used.discard(details.name)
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


def list_members(dataset: RawDataset, location: str) -> list[Member]:
    texts = sorted({*_TEXT_EXTENSIONS, *map(extension, caption_extensions(dataset))})
    try:
        index = cached_table(location, f"tar with {texts}", lambda: _index(location, texts))
    except BadFile as error:
        return [Member("", location, None, str(error))]
    return [
        Member(
            name,
            storage.range_location(location, offset, size) if name else location,
            data,
            reason,
            size or 0,
        )
        for name, offset, size, data, reason in zip(
            *(column.to_pylist() for column in index.columns), strict=True
        )
    ]


def _index(location: str, text_extensions: Sequence[str]) -> pa.Table:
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
                    is_text = extension(info.name) in text_extensions and info.size <= MAX_SAMPLE_TEXT_BYTES
                    if info.isreg() and not member["reason"] and is_text:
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
