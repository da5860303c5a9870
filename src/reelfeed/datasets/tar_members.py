"""One pass over a tar, from front to back, that lists its members, keeps their texts and probes the media."""

import contextlib
import posixpath
import tarfile
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.datasets.files import (
    MAX_SAMPLE_TEXT_BYTES,
    BadFile,
    cached_table,
    extension,
    fold,
    is_media,
    is_system_name,
    stem,
    unopened,
)
from reelfeed.datasets.probes import PROBE_SCHEMA, PROBE_VERSION, File, Probe, Prober, in_batches
from reelfeed.datasets.values import MAX_VALUE_BYTES
from reelfeed.media import DECODE_VERSION
from reelfeed.workers import map_ahead

_TARS_AT_ONCE = 8  # Each holds a connection, and an S3 client has 10.
_MISSING = "This tar is missing. Restore it, or correct the pattern or the list that names it."
_REPLACED = (
    "A later member of the tar has the same name, and replaces it. To use both, give them different keys."
)
_SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "location": pa.string(),
        "data": pa.binary(),
        "reason": pa.string(),
        "size_bytes": pa.int64(),
        "probe": pa.struct([*PROBE_SCHEMA, pa.field("may_pass", pa.bool_())]),
    }
)


class Member(NamedTuple):
    """`data` is the content of a text file. A member with no name stands for damage to the tar."""

    name: str
    location: str
    data: bytes | None
    reason: str | None
    size_bytes: int = 0
    probe: Probe | None = None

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


def list_members(
    tars: Sequence[str], text_extensions: Collection[str], endings: tuple[str, ...], prober: Prober | None
) -> Iterator[list[Member]]:
    """The members of each tar in turn. A tar that was read before, and has not changed, is not read again.

    The `data` of texts is kept, and that of members with these `endings`, which hold values of columns.
    """
    versions, texts = storage.listed_versions(tars), sorted(text_extensions)
    purpose = f"tar with {texts}" + (f" and probes {PROBE_VERSION}.{DECODE_VERSION}" if prober else "")
    num_at_once = max(1, min(_TARS_AT_ONCE, len(tars)))
    num_calls = max(2, -(-prober.num_processes // num_at_once)) if prober else 0

    def list_one(tar: str) -> list[Member]:
        try:
            if (version := versions[tar] if tar in versions else storage.file_version(tar)) is None:
                raise FileNotFoundError
        except (FileNotFoundError, NotADirectoryError):
            return [Member("", tar, None, _MISSING)]
        except (OSError, ValueError) as error:  # A listed path may hold a character that no path can.
            return [_unread(tar, error)]
        one_pass = _Pass(tar, version, texts, endings, prober)
        try:
            index = cached_table(tar, purpose, lambda: one_pass.run(num_calls), one_pass.is_spared, version)
        except OSError as error:
            return [_unread(tar, error)]
        rows = zip(*(column.to_pylist() for column in index.columns), strict=True)
        return [one_pass.tried_again(Member(*row)) for row in rows]

    return map_ahead(list_one, tars, num_at_once, 2 * num_at_once)


def _unread(tar: str, error: Exception) -> Member:
    blamed = unopened(posixpath.basename(tar), error if isinstance(error, OSError) else OSError(str(error)))
    if not isinstance(blamed, BadFile):
        raise blamed from error
    return Member("", tar, None, str(blamed))


class _Pass:
    def __init__(
        self, tar: str, version: str, texts: Collection[str], endings: tuple[str, ...], prober: Prober | None
    ) -> None:
        self._endings = endings
        self._tar, self._version, self._texts, self._prober = tar, version, texts, prober
        self._members: dict[str, dict[str, Any]] = {}  # A later one replaces an earlier one of its name.

    def run(self, num_calls: int) -> pa.Table:
        """Reading goes on while up to `num_calls` batches of media are being probed."""
        with contextlib.closing(self._walk()) as files:
            probes: dict[str, Probe] = {}
            if self._prober:
                for batch in map_ahead(self._prober.probe, in_batches(files), num_calls, num_calls):
                    probes |= {probe["location"]: probe for probe in batch}
            else:
                next(files, None)  # It gives none.
        rows = [member | {"probe": probes.get(member["location"])} for member in self._members.values()]
        return pa.Table.from_pylist(rows, _SCHEMA)

    def is_spared(self, index: pa.Table) -> bool:
        """Whether an earlier pass has done all that this one would."""
        if self._endings:
            unread = index.select(["name", "size_bytes"]).filter(
                pc.and_(index["data"].is_null(), index["reason"].is_null())
            )
            if any(map(self._is_kept, *(column.to_pylist() for column in unread.columns))):
                return False
        if not (self._prober and self._prober.verify):
            return True
        return all(not each or each["is_verified"] or each["reason"] for each in index["probe"].to_pylist())

    def _is_kept(self, name: str, size_bytes: int) -> bool:
        if extension(name) in self._texts:
            return size_bytes <= MAX_SAMPLE_TEXT_BYTES
        return bool(self._endings) and size_bytes <= MAX_VALUE_BYTES and fold(name).endswith(self._endings)

    def tried_again(self, member: Member) -> Member:
        """What hung or crashed in an earlier scan gets another chance, as the time limit may be higher."""
        if self._prober and not self._members and member.probe and member.probe["may_pass"]:
            [probe] = self._prober.probe([File(member.location, member.probe["stamp"])])
            return member._replace(probe=probe)
        return member

    def _walk(self) -> Generator[File, None, None]:
        """Fills in the members, and yields the media to probe."""
        size_bytes, members = storage.version_size(self._version), self._members
        try:
            with (
                storage.open_in_order(self._tar, size_bytes) as file,
                tarfile.open(fileobj=file, mode="r:", errors="replace") as tar,
            ):
                for info in tar:
                    if info.offset_data + info.size > size_bytes and not info.issparse():
                        raise tarfile.ReadError("unexpected end of data")
                    if info.isdir():
                        continue
                    member = self._describe(info)
                    earlier = members.get(member["name"], member)
                    members[member["name"]] = member
                    if earlier["location"] != member["location"]:
                        name = f"{earlier['name']} (before byte {info.offset})"
                        members[name] = earlier | {"name": name, "data": None, "reason": _REPLACED}
                    if member["reason"] or not info.isreg():
                        continue
                    file.seek(info.offset_data)
                    if self._is_kept(member["name"], info.size):
                        member["data"] = file.read(info.size)
                    elif self._prober and is_media(member["name"]):
                        stamp = storage.range_version(self._version, info.offset_data, info.size)
                        data = file.read(info.size) if info.size <= storage.JUMP_BYTES else None
                        if data is not None and len(data) < info.size:
                            raise tarfile.ReadError("unexpected end of data")
                        yield File(member["location"], stamp, data)
                # tarfile also stops, without a word, at a damaged or missing header.
                file.seek(tar.offset)
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("no end marker")
        except tarfile.TarError as error:
            reason = (
                f"The tar breaks off after {len(members)} members ({error}). Download it again."
                if members
                else f"Not an uncompressed tar file ({error}). Decompress it, or download it again."
            )
            members[""] = {"name": "", "location": self._tar, "size_bytes": 0, "reason": reason}

    def _describe(self, info: tarfile.TarInfo) -> dict[str, Any]:
        name, reason = _clean(info.name), None
        parts = name.split("/")
        if parts[0] in ("", ".."):
            reason = "Its name leads outside the tar. Pack it again with relative names."
        elif any(map(is_system_name, parts)):
            reason = "A hidden or system file. Nothing needs doing."
        elif info.islnk() and _clean(info.linkname) in self._members:
            return self._members[_clean(info.linkname)] | {"name": name}
        elif not info.isreg() or info.issparse():
            reason = "A link or special file, which a tar may not follow. Pack it with tar -h."
        location = storage.range_location(self._tar, info.offset_data, info.size)
        return {"name": name, "location": location, "size_bytes": info.size, "reason": reason}


def _clean(name: str) -> str:
    return posixpath.normpath(name.encode(errors="replace").decode().replace("\\", "/"))
