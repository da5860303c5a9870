"""Filters on a catalog, a plan or a cache: the columns that they may name, and the test of many rows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed.datasets.filters import MEASURED, Filter
from reelfeed.datasets.records import CLIP_EDITS
from reelfeed.datasets.rows import Rows, column_key
from reelfeed.errors import SettingsError
from reelfeed.tables import CHUNK_ROWS, release_pages

COLUMN = "column:"
"""What goes before the name of a user's column in a catalog or a manifest, whose own it must not replace."""

_TIMES = ("duration_num", "duration_den", "start_seconds", "end_seconds")
_SOURCES = {
    "caption": ("captions",),
    "fps": ("rate_num", "rate_den"),
    "duration": _TIMES,
    "frames": ("num_frames", *_TIMES),
    "has_audio": ("has_audio", "kind", "reason"),
}

Facts = Callable[[NDArray[np.int64], Sequence[str]], Mapping[str, pa.Array]]
"""From rising row numbers and names to those columns."""


class Columns(Protocol):
    """Those of a catalog, with a row for each file or for each clip."""

    @property
    def names(self) -> list[str]: ...

    def take(self, rows: ArrayLike, *names: str) -> pa.Table: ...


def user_columns(names: Collection[str]) -> list[str]:
    return [name.removeprefix(COLUMN) for name in names if name.startswith(COLUMN)]


def has_any_caption(files: pa.Table) -> NDArray[np.bool_]:
    """Whether each file has a caption, or else one of its clips has, from an edits table."""
    has_caption = np.array(files["has_caption"].fill_null(False).to_numpy(), bool)
    if CLIP_EDITS.name in files.column_names:
        edits = files[CLIP_EDITS.name].combine_chunks()
        has_caption[edits.value_parent_indices().filter(edits.flatten().field("captions").is_valid())] = True
    return has_caption


def sample_rows(num_rows: int, messages: pa.Table | None) -> NDArray[np.bool_]:
    """Which rows of a catalog a filter judges. A source for editing goes with its target."""
    is_sample = np.full(num_rows, messages is None)
    if messages is not None:
        is_sample[messages["primary"].to_numpy()] = True
    return is_sample


def file_facts(
    files: Columns, label_names: Sequence[str], rows: NDArray[np.int64], names: Sequence[str]
) -> dict[str, pa.Array]:
    """Columns for some rows of a catalog. A user's column goes before a measured one of the same name."""

    def sources(name: str) -> list[str]:
        return [each for each in _SOURCES.get(name, [name]) if each in files.names]

    return {
        name: files.take(rows, COLUMN + name)[0]
        if COLUMN + name in files.names
        else measure(files.take(rows, *sources(name)), name, label_names)
        for name in names
    }


def measure(files: pa.Table, name: str, label_names: Sequence[str] = ()) -> pa.Array:
    """One of MEASURED. Where a row has times, its part of the file stands for the whole.

    A score must be among the columns already.
    """
    assert name in MEASURED

    def numbers(column: str) -> NDArray[np.float64]:
        return np.asarray(files[column].cast(pa.float64(), safe=False).to_numpy())

    with np.errstate(all="ignore"):
        if name == "fps":
            return pa.array(numbers("rate_num") / numbers("rate_den"), from_pandas=True)
        if name in ("duration", "frames"):
            whole = numbers("duration_num") / numbers("duration_den")
            seconds = np.maximum(
                0, np.fmin(whole, numbers("end_seconds")) - np.fmax(0, numbers("start_seconds"))
            )
            if name == "duration":
                return pa.array(seconds.round(6), from_pandas=True)
            frames = np.rint(numbers("num_frames") * np.where(whole > 0, seconds / whole, 1))
            return pa.array(frames, from_pandas=True).cast(pa.int64())
    if name == "label" and label_names:
        return pa.array(label_names, pa.string()).take(files[name])
    if name == "has_audio":
        flags = audio_flags(files)
        if pc.any(pc.and_(flags.is_null(), files["reason"].is_null())).as_py():
            raise SettingsError(
                "It is not known which files have sound, so has_audio cannot be used. They must be probed: "
                "scan them without `trust_table`, or with `verify`. A saved plan may have to be made again."
            )
        return flags
    if name == "size_bytes":  # A file that a table vouches for has 0.
        return pc.if_else(pc.greater(files[name], 0), files[name], None)
    return files[_SOURCES.get(name, [name])[0]]


def audio_flags(files: pa.Table) -> pa.ChunkedArray:
    """Null for a video that a table vouches for, or that an earlier release probed."""
    known = files["has_audio"] if "has_audio" in files.column_names else pa.scalar(None, pa.bool_())
    return pc.and_kleene(pc.equal(files["kind"], "video"), known)


def parse_filter(expression: str, names: Collection[str]) -> tuple[Filter, dict[str, str]]:
    """The test, and for each of its keys the name of that column."""
    if not isinstance(expression, str):
        raise SettingsError(f"A filter is text, such as 'aesthetic > 5', not {expression!r}.")
    spellings = {column_key(name): name for name in names}
    test = Filter(expression, spellings, "the data", "The filter")
    test.require(spellings, "To test another column of your own, name it in `columns` when you scan.")
    return test, {key: spellings[key] for key in test.keys}


def passing_rows(expression: str, names: Collection[str], facts: Facts, num_rows: int) -> NDArray[np.bool_]:
    """Only the columns that the expression names are read, a chunk at a time."""
    test, spellings = parse_filter(expression, names)
    passes = np.empty(num_rows, bool)
    for start in range(0, num_rows, CHUNK_ROWS):
        ids = np.arange(start, min(start + CHUNK_ROWS, num_rows))
        found = facts(ids, [spellings[key] for key in test.keys])
        table = pa.table({key: found[spellings[key]] for key in test.keys})
        verdicts, unreadable = test.run(Rows("", table, ids))
        for why in filter(len, (pc.drop_null(each) for each in unreadable)):
            raise SettingsError(f"The filter {expression!r} compares text with a number: {why[0].as_py()}")
        passes[ids] = np.asarray(verdicts.fill_null(False))
        release_pages()
    return passes
