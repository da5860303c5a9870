"""A folder of arrays and tables that are memory-mapped, and checked piece by piece as they are first used.

Each file is named by its content, and a JSON header that is written last says what lies where. An array has a
file of its own. A table is cut into pieces of one column and a few thousand rows, each an Arrow stream, and
equal pieces, such as those of a column of nulls, are stored once.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from reelfeed import storage, tables
from reelfeed.datasets.files import PLAN_MARKER as HEADER
from reelfeed.errors import DamagedError, ReelfeedError, SettingsError, StorageError
from reelfeed.planning.arrays import LazyArray
from reelfeed.storage.mapping import Content, map_file

# A plan is written in the lowest version that has all it uses.
COLUMNS_VERSION, SOUND_VERSION, CURATION_VERSION = 2, 3, 4
FORMAT_VERSION = CURATION_VERSION
TABLE_PIECE_ROWS = 8192
ARRAY_PIECE_ROWS = 65536
FILE_BYTES = 256 << 20  # A file is held in memory on its way to a store or from one.

_OWN_FILE = re.compile(rf"([0-9a-f]{{16}}\.columns|{HEADER})(\.[0-9a-f]+{storage.PARTIAL_SUFFIX})?")
_ALIGNMENT = 64

Entry = dict[str, Any]  # what the header says of one array or table


def is_saved_plan(location: str) -> bool:
    """For DATA, which may be anything. A server that lists no folders refuses to say what is missing."""
    with contextlib.suppress(StorageError):
        return (os.path.isdir(location) or not storage.is_pattern(location)) and _has_header(location)
    return False


def refuse_other_data(location: str) -> None:
    """Files that an interrupted `Writer` left do not count."""
    root = storage.absolute(location)
    if storage.exists(root) and not (
        storage.is_folder(root)
        and (_has_header(root) or all(_OWN_FILE.fullmatch(name) for name, _ in storage.list_folder(root)))
    ):
        raise SettingsError(f"{root} holds other data. Save the plan in a new or empty folder.")


def _has_header(location: str) -> bool:
    return storage.exists(storage.join(storage.absolute(location), HEADER))


class Writer:
    """Writes into a new or empty folder. Where a plan lies already, it only finds out if that is the same."""

    def __init__(self, root: str) -> None:
        refuse_other_data(root)
        self._root, self._is_taken = root, _has_header(root)
        self._sizes: dict[str, int] = {}

    def array(self, values: NDArray[Any], narrow: bool = False) -> Entry:
        """With `narrow`, whole numbers take the smallest type that holds them."""
        least, most = values.min().item(), values.max().item()
        entry = {"dtype": values.dtype.name, "length": len(values)}
        if least == most:
            return entry | {"value": least}
        if narrow:
            entry["dtype"] = np.min_scalar_type(-max(-least, most + 1)).name

        def pieces() -> Iterator[memoryview]:
            for start in range(0, len(values), ARRAY_PIECE_ROWS):
                yield np.ascontiguousarray(values[start : start + ARRAY_PIECE_ROWS], str(entry["dtype"])).data
                tables.release_pages()

        checksums = [storage.checksum([piece]) for piece in pieces()]
        return entry | {"piece_rows": ARRAY_PIECE_ROWS, "checksums": checksums, "file": self._file(pieces)}

    def earlier_columns(self) -> list[str] | None:
        """Those of the catalog that lies there already."""
        if self._is_taken:
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                header = json.loads(storage.read_bytes(storage.join(self._root, HEADER)))
                return list(header["catalog"]["table"]["counts"])
        return None

    def table(self, chunks: tables.Chunks) -> Entry:
        files: list[str] = []
        pending, lengths, places, end = list[memoryview](), [], [], 0
        known: dict[int, NDArray[np.uint64]] = {}
        for batch in chunks:
            for start in range(0, max(1, len(batch)), TABLE_PIECE_ROWS):
                piece = pa.table(batch.slice(start, TABLE_PIECE_ROWS))
                lengths.append(len(piece))
                for column in range(piece.num_columns):
                    data = memoryview(tables.ipc_bytes(piece.select([column])))
                    if (checksum := xxhash.xxh3_64_intdigest(data)) not in known:
                        if end > FILE_BYTES:
                            files.append(self._file(pending.__iter__))
                            pending, end = [], 0
                        known[checksum] = np.array([len(files), end, len(data), checksum], np.uint64)
                        pending += [data, memoryview(bytes(-len(data) % _ALIGNMENT))]
                        end += len(data) + len(pending[-1])
                    places.append(known[checksum])
        return {
            "counts": {name: chunks.count(name) for name in chunks.names},
            "files": [*files, self._file(pending.__iter__)],
            "lengths": self.array(np.array(lengths, np.int64)),
            "places": self.array(np.concatenate(places)),  # of each piece: file, offset, bytes and checksum
        }

    def finish(self, contents: Mapping[str, Any], version: int = 1) -> None:
        header = {"version": version, **contents, "file_bytes": self._sizes}
        text = json.dumps(header | {"checksum": _digest(header)}).encode()
        if not _has_header(self._root):
            storage.write_bytes(storage.join(self._root, HEADER), [text])
        elif storage.read_bytes(storage.join(self._root, HEADER)) != text:
            raise SettingsError(
                f"{self._root} holds another plan, which a run may be reading. Save this one in a new "
                "folder, or delete that first."
            )

    def _file(self, pieces: Callable[[], Iterator[memoryview]]) -> str:
        name = f"{storage.checksum(pieces())}.columns"
        if name not in self._sizes and not self._is_taken:
            storage.write_bytes(storage.join(self._root, name), pieces())
        self._sizes[name] = sum(piece.nbytes for piece in pieces())
        return name


class Reader:
    """Opening reads the header, and sees that each file has its size."""

    def __init__(self, root: str) -> None:
        self._root = root
        if not _has_header(root):
            raise ReelfeedError(
                f"There is no saved plan in {root}. Check the path. If saving was interrupted, save it again."
            )
        try:
            self.header: Entry = json.loads(storage.read_bytes(storage.join(root, HEADER)))
            if self.header["version"] > FORMAT_VERSION:
                raise ReelfeedError(
                    f"The plan in {root} has the version {self.header['version']}, and this release reads up "
                    f"to {FORMAT_VERSION}. Upgrade reelfeed."
                )
            if self.header.pop("checksum") != _digest(self.header):
                raise self._damaged(HEADER)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self._damaged(HEADER) from None
        self._files = {name: self._map(name, lambda content: True) for name in self.header["file_bytes"]}

    def array(self, entry: Entry) -> NDArray[Any]:
        """Checked as a whole, in the type in which it is stored."""
        return StoredArray(self, entry).checked()

    def checked(self, name: str, start: int, num_bytes: int, checksum: int) -> Content:
        """A file, of which these bytes are sound. A damaged copy of a remote file is fetched again."""

        def is_sound(content: Content) -> bool:
            return xxhash.xxh3_64_intdigest(content[start : start + num_bytes].data) == checksum

        if not is_sound(self._files[name]):
            self._files[name] = self._map(name, is_sound)
        return self._files[name]

    def _map(self, name: str, is_sound: Callable[[Content], bool]) -> Content:
        size = self.header["file_bytes"][name]
        if _OWN_FILE.fullmatch(name):
            location = storage.join(self._root, name)
            content = map_file(location, "plans", lambda content: len(content) == size and is_sound(content))
            if content is not None:
                return np.asarray(content)
        raise self._damaged(name)

    def _damaged(self, name: str) -> DamagedError:
        return DamagedError(
            f"{storage.join(self._root, name)} is damaged or missing. Restore it, or delete the folder and "
            "save the plan again."
        )


class StoredArray(LazyArray):
    """Stands in for an int64 array (N,). Indexing checks and widens only the pieces that it needs."""

    def __init__(self, reader: Reader, entry: Entry) -> None:
        self._reader, self._entry = reader, entry
        self._piece_rows = entry.get("piece_rows", len(self))
        self._is_checked = np.full(-(-len(self) // self._piece_rows), "value" in entry)
        self._values: NDArray[Any] = np.broadcast_to(
            np.array(entry.get("value", 0), entry["dtype"]), len(self)
        )

    def __len__(self) -> int:
        return int(self._entry["length"])

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and index >= 0 and self._is_checked[index // self._piece_rows]:
            return np.int64(self._values[index])
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        return self.checked(rows if rows.dtype.kind in "iu" else None)[index].astype(np.int64)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.checked(), dtype or np.int64, copy=copy)

    def checked(self, rows: NDArray[Any] | None = None) -> NDArray[Any]:
        """The stored values, of which at least these rows are sound."""
        entry, size = self._entry, self._piece_rows * self._values.itemsize
        every = np.arange(len(self._is_checked))
        wanted = every if rows is None else np.ravel(rows).astype(int) % len(self) // self._piece_rows
        for piece in set(wanted[~self._is_checked[wanted]].tolist()):
            checksum = int(entry["checksums"][piece], 16)
            content = self._reader.checked(entry["file"], piece * size, size, checksum)
            self._values, self._is_checked[piece] = content.view(entry["dtype"]), True
        return self._values


class StoredTable(tables.Chunks):
    def __init__(self, reader: Reader, entry: Entry) -> None:
        super().__init__(list(entry["counts"]), reader.array(entry["lengths"]))
        self._reader, self._entry = reader, entry
        self._places = reader.array(entry["places"]).reshape(-1, len(self.names), 4)
        self._piece = functools.cache(self._read_piece)

    def batch(self, number: int, names: Sequence[str]) -> pa.RecordBatch:
        places = self._places[number].tolist()
        return pa.record_batch([self._piece(*places[self.names.index(name)]) for name in names], list(names))

    def count(self, name: str) -> int:
        return int(self._entry["counts"][name])

    def _read_piece(self, file: int, start: int, num_bytes: int, checksum: int) -> pa.Array:
        content = self._reader.checked(self._entry["files"][file], start, num_bytes, checksum)
        values = pa.ipc.open_stream(pa.py_buffer(content[start : start + num_bytes])).read_next_batch()[0]
        values.validate(full=True)  # Arrow would follow a wrong offset out of the file.
        return values


def _digest(header: Mapping[str, Any]) -> str:
    return storage.checksum([json.dumps(header).encode()])
