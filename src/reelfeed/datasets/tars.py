"""The members of an uncompressed tar file, which are read where they lie."""

import posixpath
import tarfile
from typing import Any, NamedTuple

import pyarrow as pa

from reelfeed import storage
from reelfeed.datasets.names import extension, is_system_name
from reelfeed.datasets.remembered import remembered
from reelfeed.datasets.text import BadFile, unopened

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


def list_members(location: str) -> list[Member]:
    try:
        index = remembered(location, "tar", lambda: _index(location))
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
