"""Adding rows to an edits table. What is in it already stays as it was written."""

import codecs
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import filelock
import xxhash

from reelfeed import storage
from reelfeed.datasets.edits import (
    COLUMNS,
    VERSION,
    Edits,
    guard,
    guard_formula,
    header_of,
    parse_edits,
    read_edits_text,
)
from reelfeed.datasets.files import BadFile
from reelfeed.errors import SettingsError
from reelfeed.settings import warn_on_rank0
from reelfeed.storage.files import write_error

Key = tuple[str, int]  # of a column, with the number of those before it that have the same


class EditsWriter:
    """Each row is on the disk when `add` returns."""

    def __init__(self, path: str, encoding: str) -> None:
        self.path, self._encoding = path, encoding
        self._stamp: str | None = None  # of the file as this writer left it
        self._added: list[tuple[int, bytes]] = []

    @classmethod
    @contextlib.contextmanager
    def alone(cls, path: str, encoding: str) -> Iterator["EditsWriter"]:
        if storage.is_remote(path) or not path.lower().endswith(".csv") or os.path.isdir(path):
            raise SettingsError(f"`output` must be a local file such as edits.csv, not {path}.")
        name = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.realpath(path)))
        lock = filelock.FileLock(os.path.join(storage.writable_cache_dir("locks"), f"{name}.lock"))
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            raise SettingsError(
                f"Another run is writing {path}. Wait for it, or choose another `output`."
            ) from None
        with held:
            yield cls(path, encoding)

    def prepare(self, own_names: Sequence[str] = ()) -> Edits:
        """Makes sure that the file is sound UTF-8, has all columns and these, and ends in a whole line."""
        exists = os.path.exists(self.path)
        text = read_edits_text(self.path, self._encoding) if exists else ""
        text = self._without_torn_row(text) if text.strip() else ",".join(COLUMNS)
        edits, header = parse_edits(text, self.path), header_of(text, self.path)
        present = _numbered(header.keys)
        missing = {key: cell for key, cell in _header_cells(own_names).items() if key not in present}
        self._delimiter, self._keys = header.delimiter, [*present, *missing]
        lines = text.removesuffix("\n").split("\n")
        lines[header.line_index] = header.delimiter.join([lines[header.line_index], *missing.values()])
        # Without the mark, Excel would not take it for UTF-8.
        data = codecs.BOM_UTF8 + "\r\n".join([*lines, ""]).encode()
        if not exists or data != storage.read_bytes(self.path):
            self._replace(data)
        self._stamp, self._added = storage.file_version(self.path), []
        return edits

    def take_over(self, others: Edits) -> None:
        """Adds the rows of another table, except for clips of which this one has a row."""
        names, columns = others.own_columns.column_names, others.own_columns.columns
        known = {_cells(row)[:3] for row in self.prepare(names).table.to_pylist()}
        keys = _header_cells(names)
        lines = [
            self._line(dict(zip(keys, (*_cells(row), *map(_own_cell, own)), strict=True)))
            for row, *own in zip(*(each.to_pylist() for each in (others.table, *columns)), strict=True)
            if _cells(row)[:3] not in known
        ]
        self._append(b"".join(lines))

    def add(self, row: Mapping[str, Any], place: int) -> None:
        """`place` is where `sort` will put it among the rows that were added."""
        if not self._is_unchanged():  # Someone has saved it meanwhile, perhaps with other delimiters.
            self.prepare()
        self._append(line := self._line(dict(zip(_numbered(COLUMNS), _cells(row), strict=True))))
        self._added.append((place, line))

    def sort(self) -> None:
        if self._added != (ordered := sorted(self._added)) and self._is_unchanged():
            tail = b"".join(line for _, line in ordered)
            self._replace(storage.read_bytes(self.path)[: -len(tail)] + tail)

    def _is_unchanged(self) -> bool:
        return os.path.exists(self.path) and storage.file_version(self.path) == self._stamp

    def _line(self, cells: Mapping[Key, str]) -> bytes:
        return (self._delimiter.join(cells.get(key, "") for key in self._keys) + "\r\n").encode()

    def _replace(self, data: bytes) -> None:
        storage.write_bytes(os.path.realpath(self.path), [data])

    def _append(self, data: bytes) -> None:
        try:
            with open(self.path, "ab", buffering=0) as file:
                size_bytes = file.tell()
                try:
                    while data:
                        data = data[file.write(data) :]
                    os.fsync(file.fileno())
                except OSError:
                    file.truncate(size_bytes)
                    raise
        except OSError as error:
            raise write_error(self.path, error) from error
        self._stamp = storage.file_version(self.path)

    def _without_torn_row(self, text: str) -> str:
        """A power cut may leave half a row. Text is always written in quotes, so that this shows."""
        whole, _, last = text.rpartition("\n")
        if last.startswith('"'):
            try:
                parse_edits(text, self.path)
            except BadFile:
                if last.count('"') % 2:
                    warn_on_rank0(f"{self.path} ends in half a row, which is removed: {last[:200]}")
                    return whole
        return text


def _header_cells(own_names: Sequence[str]) -> dict[Key, str]:
    """By the keys under which they will be read back."""
    cells = [*COLUMNS, *map(_own_cell, own_names)]
    return dict(zip(_numbered(header_of(",".join(cells), "").keys), cells, strict=True))


def _numbered(keys: Sequence[str]) -> list[Key]:
    return [(key, keys[:place].count(key)) for place, key in enumerate(keys)]


def _quoted(text: str) -> str:
    return text and '"' + text.replace('"', '""') + '"'


def _own_cell(text: str) -> str:
    return _quoted(guard_formula(text))


def _cells(row: Mapping[str, Any]) -> tuple[str, ...]:
    """Times have four decimals, since 2.063 may be read as thousands."""
    path, caption = (_quoted(guard(row[key] or "")) for key in ("path", "caption"))
    start, end = ("" if row[key] is None else f"{row[key]:.4f}" for key in ("start", "end"))
    return path, start, end, caption, {True: "yes", False: "no", None: ""}[row.get("keep")], str(VERSION)
