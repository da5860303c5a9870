"""The choice among a dataset's splits, which are named by its files, its folders or a column."""

import posixpath
import re
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import extension, fold
from reelfeed.datasets.rows import NO_TEXT
from reelfeed.datasets.usage import list_some
from reelfeed.errors import SettingsError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# Words that leave no doubt about a split's name, as in `test_set` and `train-00000-of-00002.parquet`.
_FILLERS = {
    "",
    *[
        "set",
        "data",
        "split",
        "of",
        "part",
        "shard",
        "list",
        "metadata",
        "images",
        "videos",
        "csv",
        "tsv",
        "json",
        "jsonl",
        "parquet",
        "tar",
    ],
}


def is_split_name(name: str) -> bool:
    return fold(name) in _SPLITS


def split_of(path: str) -> str | None:
    """The split that a word of the path names, as in `train/metadata.csv` or `data/test-00000.parquet`."""
    return _read_name(path)[0]


def _read_name(path: str) -> tuple[str | None, tuple[str, ...], str]:
    """The split, the other words in the clearest part of the path that names one, and that part."""
    readings: list[tuple[str | None, tuple[str, ...], str]] = []
    for part in fold(path).split("/"):
        words = [word for word in re.split(r"[^a-z]+", part) if word not in _FILLERS]
        if split := next((_SPLITS[word] for word in words if word in _SPLITS), None):
            readings.append((split, tuple(word for word in words if word not in _SPLITS), part))
    return min(readings, key=lambda reading: bool(reading[1]), default=(None, (), ""))


def _clear_splits(paths: Sequence[str]) -> list[str | None]:
    """`k400_val` beside `k400_train` is a split, and so is `val_seen` beside `train`. `test tubes` is not."""
    names = [_read_name(path) for path in paths]
    by_words: dict[tuple[str, ...], set[str]] = {}
    for split, words, _ in names:
        if split:
            by_words.setdefault(words, set()).add(split)
    clear = {words for words, splits in by_words.items() if not words or len(splits) > 1}
    return [split if words in clear or (clear and " " not in part) else None for split, words, part in names]


def choose_split(dataset: RawDataset, locations: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divides files or folders into those of the wanted split, and the others."""
    paths = [dataset.show(location) for location in locations]
    named = [split_of(path) for path in paths]
    splits = named if dataset.settings.split else _clear_splits(paths)
    wanted = _wanted_split(dataset, set(splits))
    # What names no split is training data.
    is_wanted = [wanted in (None, split or "train") for split in splits]
    kept = [(path, name) for path, name, keep in zip(paths, named, is_wanted, strict=True) if keep]
    doubtful = [path for path, name in kept if name in ("val", "test")]
    if doubtful and len({name for _, name in kept}) > 1 and not dataset.settings.split:
        dataset.warn(
            f"These are read as training data, though they may be another split: {list_some(doubtful)}. "
            "To keep to one split, pass `split`."
        )
    return (
        [location for location, keep in zip(locations, is_wanted, strict=True) if keep],
        [location for location, keep in zip(locations, is_wanted, strict=True) if not keep],
    )


def choose_rows(dataset: RawDataset, cells: pa.Array, is_chosen_already: bool) -> pa.Array:
    """Why each row is left out, given the cells of a `split` column. Null for the rows that are wanted.

    If the user's split chose the tables already, a column that never names it is about something else.
    """
    distinct = pc.unique(cells)
    splits = [cell and _split_in(cell) for cell in distinct.to_pylist()]
    if is_chosen_already and _split_in(dataset.settings.split or "") not in splits:
        return pa.nulls(len(cells), pa.string())
    wanted = _wanted_split(dataset, splits)
    if len(set(splits)) > 1 and not wanted and not dataset.settings.split:
        names = list_some(sorted(set(filter(None, splits))))
        dataset.warn(
            f"No row is marked as train, so all splits are read: {names}. To keep to one, pass `split`."
        )
    reasons = [NO_TEXT if wanted in (None, split or "train") else _why_aside(split) for split in splits]
    return pa.array(reasons, pa.string()).take(pc.index_in(cells, distinct))


def names_given_split(dataset: RawDataset, path: str) -> bool:
    return split_of(path) == _split_in(dataset.settings.split or "")


def _split_in(text: str) -> str:
    """`Train` and `train2017` are the training split, while `restval` and `val_seen` are their own."""
    split, words, _ = _read_name(text)
    return split if split and not words else fold(text)


def _wanted_split(dataset: RawDataset, splits: Collection[str | None]) -> str | None:
    """None stands for all of them."""
    given = dataset.settings.split
    if any(splits):
        dataset.honour("split")
    if given == "all" or (given is None and "train" not in splits):
        return None
    if (wanted := _split_in(given or "train")) not in splits:
        choices = list_some([*sorted({split for split in splits if split}), "all"], 20)
        raise SettingsError(f"`split` cannot be {given!r} for {dataset.location}. Choose from: {choices}.")
    return wanted


def _why_aside(split: str | None) -> str:
    split = split or "train"
    return f"Belongs to the {split} split. To read it, pass `split='{split}'` or `split='all'`."


def set_aside(dataset: RawDataset, locations: Sequence[str]) -> pa.Table:
    """One record for each file or folder of another split, standing for all that it holds."""
    prefixes = tuple(f"{location}/" for location in locations)
    below = dataset.tree.walk(dataset.root) if dataset.is_folder else []
    dataset.mark_used(folder.location for folder in below if folder.location.startswith(prefixes))
    return dataset.records(locations, reason=[_why_aside(split_of(dataset.show(each))) for each in locations])


def sibling_splits(dataset: RawDataset) -> list[str]:
    """For a dataset that is one split, such as `k400_val.csv`, the files or folders of the others."""
    parent, name = posixpath.split(dataset.location)
    split, words, _ = _read_name(name)
    if split is None:
        return []
    folder = dataset.tree.folder(parent)
    names = folder.subfolders if dataset.is_folder else folder.files_of_type([extension(name)])
    readings = {other: _read_name(other) for other in names}
    return [
        folder.locate(other)
        for other, (its, rest, _) in readings.items()
        if its not in (None, split) and rest == words
    ]
