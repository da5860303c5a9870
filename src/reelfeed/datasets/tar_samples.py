"""The samples of one tar, whose members share a key as `0001.jpg` and `0001.txt` do."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from reelfeed.datasets.columns import CAPTION_KEYS, PAIRED_SOURCE_WORDS, REFERENCE_WORDS, TARGET_WORDS
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import (
    MAX_SAMPLE_TEXT_BYTES,
    BadFile,
    decode,
    extension,
    fold,
    is_media,
    parse_json,
    require_small,
    stem,
)
from reelfeed.datasets.filters import is_named
from reelfeed.datasets.probes import MASK_PROBE, PROBE_SCHEMA
from reelfeed.datasets.records import RECORD_SCHEMA, SOURCE_OF
from reelfeed.datasets.sidecars import CAPTION_EXTENSIONS, caption_extensions, captions_of, split_captions
from reelfeed.datasets.tables import as_text
from reelfeed.datasets.tar_members import Member
from reelfeed.datasets.usage import JSON_KEYS, Fields
from reelfeed.datasets.values import file_endings, parse_file, pick
from reelfeed.media import IMAGE_EXTENSIONS

# Further columns, for what can be decided only once all tars are read.
SPLIT = pa.field("split", pa.string())
IS_HALF = pa.field("is_half", pa.bool_())  # named as a source or a target, and without a partner
VALUES = "values"  # of a row, and no column: what `columns` and `where` ask for, by key

_PROBED = [field for field in PROBE_SCHEMA if field.name not in RECORD_SCHEMA.names]
TAR_SCHEMA = pa.schema([*RECORD_SCHEMA, *_PROBED, MASK_PROBE, SOURCE_OF, SPLIT, IS_HALF])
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
_UNREAD = "Neither an image or video, nor the caption of one."
_SURPLUS = (
    "Its key has another image or video. If this one is a source for editing, name it as key.source.jpg."
)


def text_extensions(dataset: RawDataset) -> set[str]:
    return {*_TEXT_EXTENSIONS, *map(extension, caption_extensions(dataset))}


def tar_records(
    dataset: RawDataset, location: str, members: Sequence[Member], by_key: bool
) -> list[dict[str, Any]]:
    """Rows of TAR_SCHEMA. Without `by_key`, media that share a key are samples of their own."""
    tar = _Tar(dataset, dataset.show(location), members)
    media = [each for each in members if each.reason is None and is_media(each.name)]
    samples = [_cast(group) for group in tar.group(media)] if by_key else [_Sample(each) for each in media]
    described = [tar.describe(sample, with_split=by_key) for sample in samples]

    unused = [each for each in members if each.name not in tar.used]
    keys = {sample.target.key for sample in samples} if unused else set()
    endings = (each.ending for each in unused if each.reason is None and each.key in keys)
    dataset.notes.usage.track("Tar members with these endings are not read", filter(None, endings))
    records = [record for records in described for record in records]
    records += [
        tar.record(each, reason=each.reason or (_SURPLUS if is_media(each.name) else _UNREAD))
        for each in unused
    ]
    return records


class _Sample(NamedTuple):
    target: Member
    sources: Sequence[Member] = ()
    mask: Member | None = None
    reason: str | None = None


def _if_sound(source: Member) -> dict[str, Any]:
    """A bad source is left for the catalog to find, so that its sample is skipped with it."""
    return source.probe if source.probe and not source.probe.get("reason") else {}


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
    is_marked = target.role in _MAIN_ROLES or _is_for_editing(target.role)
    reason = None if is_marked or len(group) - len(sources) - len(masks) < 2 else _UNDECIDED
    return _Sample(target, sources, next((each for each in masks if each != target), None), reason)


class _Tar:
    def __init__(self, dataset: RawDataset, path: str, members: Sequence[Member]) -> None:
        self._dataset, self._path = dataset, path
        self._texts = {
            fold(each.name): each for each in members if each.reason is None and not is_media(each.name)
        }
        self._caption_endings = caption_extensions(dataset, _CAPTION_ENDINGS)
        self._value_endings = file_endings(dataset.settings)
        self._json_keys = dataset.notes.usage.track(JSON_KEYS)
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
                groups[key if is_part else each.name].append(each)
        places = {each.name: place for place, each in enumerate(media)}
        return sorted(groups.values(), key=lambda group: places[group[0].name])

    def record(self, member: Member, **columns: Any) -> dict[str, Any]:
        path = f"{self._path}/{member.name}" if member.name else self._path
        return {"path": path, "location": member.location, "repeats": 1, "group": 0, **columns}

    def describe(self, sample: _Sample, with_split: bool) -> list[dict[str, Any]]:
        """The records of a sample's target and sources."""
        target, sources, mask, reason = sample
        self.used.update(each.name for each in (target, *sources, mask) if each)
        record = self.record(target, **{**(target.probe or {}), "reason": reason})
        details: dict[str, Any] = {}
        if mask:
            record |= {"mask_location": mask.location, MASK_PROBE.name: mask.probe}
        record[IS_HALF.name] = not sources and _is_for_editing(target.role)
        try:
            record |= {
                "captions": self._captions(target, bool(sources), details),
                "label": self._label(self._beside(target, [".cls"])),
            }
        except BadFile as error:
            record["reason"] = str(error)
        record["reason"] = record["reason"] or (target.probe or {}).get("reason")
        record[SPLIT.name] = self._split(details) if with_split else None
        if self._value_endings or self._dataset.settings.where:
            record[VALUES] = self._values(target, details)
        links = [
            {"target": record["path"], "is_reference": bool(_REFERENCE.fullmatch(each.role))}
            for each in sources
        ]
        return [
            record,
            *(
                self.record(each, **_if_sound(each), source_of=link)
                for each, link in zip(sources, links, strict=True)
            ),
        ]

    def _values(self, member: Member, details: dict[str, Any]) -> dict[str, Any]:
        """What `columns` and `where` ask for, from a sample's JSON or else from members of their own."""
        settings = self._dataset.settings
        found = pick(Fields(details, self._json_keys), settings.where, self._value_endings)
        for key, endings in self._value_endings.items():
            if key not in found and (own := self._beside(member, endings)):
                found[key] = parse_file(own.data, f"{self._path}/{own.name}", settings.encoding)
        return found

    def _split(self, details: dict[str, Any]) -> str | None:
        """A filter on that key is the user's own choice of a split."""
        settings, split = self._dataset.settings, details.get(SPLIT.name)
        if not isinstance(split, str | int | float):
            return None
        self._json_keys.used.add(SPLIT.name)
        is_tested = settings.where and is_named(SPLIT.name, settings.where)
        return None if is_tested and not settings.split else (as_text(split) or "").strip() or None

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

    def _captions(self, member: Member, has_sources: bool, values: dict[str, Any]) -> list[str] | None:
        """`values` gains what the sample's JSON holds."""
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
            values.update(fields.unnoted)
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
