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
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.datasets.columns import CAPTION_KEYS, PAIRED_SOURCE_WORDS, REFERENCE_WORDS, TARGET_WORDS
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
from reelfeed.datasets.records import RECORD_SCHEMA, SOURCE_OF, Contents, join_records, skip_where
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
_MOST_IN_KEY = 100  # More than this share a prefix, and not a key.
_SOURCE = re.compile(rf"(.+[._-])?({PAIRED_SOURCE_WORDS})(?![a-z]).*")
_REFERENCE = re.compile(rf"(.+[._-])?({REFERENCE_WORDS})(?![a-z]).*")
_WORD = re.compile(r"[a-z][a-z_]*\d?")
_MAIN_ROLES = ("", "image", "img", "rgb", "video")
_MASK_ROLES = ("mask", "masklabel")
_UNDECIDED = (
    "Its key has several images or videos, and none is named as the sample. Name that one as key.jpg."
)
_HALF = "Its key lacks a source or a target, while other keys have both. Add the missing one."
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
        return stem(self.ending)[1:] if self.name.count(".") > 1 else ""


def recognise(dataset: RawDataset) -> bool:
    num_loose = sum(len(folder.media) for folder in dataset.folders) if dataset.is_folder else 0
    return len(dataset.files_of_type([".tar"])) > num_loose


def read(dataset: RawDataset) -> Contents:
    if not (tars := dataset.files_of_type([".tar"])):
        raise BadFile(f"{dataset.location} is not a .tar file, and holds none.")
    wanted, others = choose_split(dataset, tars)
    parts = []
    halves: list[str] = []
    with progress_bar("Listing tars", len(wanted)) as advance:
        for start in range(0, len(wanted), _TARS_AT_ONCE):
            batch = wanted[start : start + _TARS_AT_ONCE]
            listed = map_reads(lambda location: list_members(dataset, location), batch)
            for location, members in zip(batch, listed, strict=True):
                parts.append(read_tar(dataset, location, members, halves=halves))
            advance(len(batch))
    # img2dataset writes these beside each tar, and they repeat what is in it.
    dataset.mark_used(stem(tar) + ending for tar in tars for ending in (".parquet", "_stats.json"))
    records = join_records([*parts, set_aside(dataset, others)])
    if halves and SOURCE_OF.name in records.column_names:
        records = skip_where(records, pc.is_in(records["path"], pa.array(halves)), _HALF)
    return Contents(records)


def read_tar(
    dataset: RawDataset,
    location: str,
    members: Sequence[Member],
    by_key: bool = True,
    halves: list[str] | None = None,
) -> pa.Table:
    """Without `by_key`, every image or video is a sample, even if it shares its key with another.

    `halves` gains the paths of samples that are named as a source or a target, and have no partner.
    """
    dataset.mark_used([location])
    tar = _Tar(dataset, dataset.show(location), members)
    media = [each for each in members if each.reason is None and is_media(each.name)]
    samples = [_cast(group) for group in tar.group(media)] if by_key else [_Sample(each) for each in media]
    has_pairs = any(sample.sources for sample in samples)
    records = [record for sample in samples for record in tar.describe(sample)]
    if halves is not None:
        lone = (sample.target for sample in samples if not sample.sources)
        halves += [tar.record(each)["path"] for each in lone if _is_for_editing(each.role)]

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
    reason: str | None = None


def _is_for_editing(role: str) -> bool:
    return bool(role and (_SOURCE.fullmatch(role) or _TARGET.fullmatch(role)))


def _cast(group: list[Member]) -> _Sample:
    """Gives the media of one key their parts. Those that get none are listed."""
    if len(group) == 1:
        return _Sample(group[0])
    group = sorted(group, key=lambda each: (len(each.role), each.role))  # source2 comes before source10
    masks = [each for each in group if each.role in _MASK_ROLES]

    def rank(each: Member) -> tuple[bool, ...]:
        is_image = extension(each.name) in IMAGE_EXTENSIONS
        return (
            each.role in _MASK_ROLES,
            not _TARGET.fullmatch(each.role),
            bool(_SOURCE.fullmatch(each.role)),
            bool(each.role),
            each.role not in _MAIN_ROLES,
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
    is_named = target.role in _MAIN_ROLES or _is_for_editing(target.role)
    reason = None if is_named or len(group) - len(sources) - len(masks) < 2 else _UNDECIDED
    return _Sample(target, sources, next((each for each in masks if each != target), None), reason)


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
        groups = defaultdict(list)
        for key, alike in by_key.items():
            roles = {each.role for each in alike}
            has_source = len(alike) <= _MOST_IN_KEY and any(map(_SOURCE.fullmatch, roles))
            is_shared = has_source or self._find([key], (*self._caption_endings, ".json", ".cls"))
            # With no text to join them, `0.depth.png` still belongs to `0.jpg`.
            has_parts = not roles.isdisjoint(_MAIN_ROLES) and any(map(_WORD.fullmatch, roles))
            for each in alike:
                is_part = is_shared or (has_parts and (not each.role or _WORD.fullmatch(each.role)))
                if each.role and self._find([stem(fold(each.name))], self._caption_endings):
                    is_pair = has_source and any(map(_TARGET.fullmatch, roles))
                    is_part = is_pair and _is_for_editing(each.role)
                groups[key if is_part else each].append(each)
        places = {each.name: place for place, each in enumerate(media)}
        return sorted(groups.values(), key=lambda group: places[group[0].name])

    def record(self, member: Member, **columns: Any) -> dict[str, Any]:
        path = f"{self._path}/{member.name}" if member.name else self._path
        return {"path": path, "location": member.location, "repeats": 1, "group": 0, **columns}

    def describe(self, sample: _Sample) -> list[dict[str, Any]]:
        """The records of a sample's target and sources."""
        target, sources, mask, reason = sample
        self.used.update(each.name for each in (target, *sources, mask) if each)
        record = self.record(target, mask_location=mask and mask.location, reason=reason)
        try:
            record |= {
                "captions": self._captions(target, bool(sources)),
                "label": self._label(self._beside(target, [".cls"])),
            }
        except BadFile as error:
            record["reason"] = str(error)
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

    def _captions(self, member: Member, has_sources: bool) -> list[str] | None:
        if has_sources and self._find([member.key], self._caption_endings):
            # The key's text is the instruction, while the target's own describes a picture.
            member = member._replace(name=member.key + extension(member.name))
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
