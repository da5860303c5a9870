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
from reelfeed.tables import map_chunks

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
_HELD_OUT_FILE = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|testing|eval)(list|set|split)")

OWN_NUMBERING = (
    "Labels are numbered from this split alone, so they may differ from the training split's. For one "
    "numbering, pass the folder that holds both splits, with `split`, or keep lists side by side under names "
    "such as train.csv and val.csv."
)


def is_split_name(name: str) -> bool:
    return fold(name) in _SPLITS


def is_only_split(name: str) -> bool:
    """Whether a name says nothing but a split, as `train2017` does and `steam train` does not."""
    return _split_in(name) in _SPLITS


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


def _clear_splits(dataset: RawDataset, paths: Sequence[str]) -> list[str | None]:
    """A file's name is taken at its word. A folder's may be a subject, as `test tubes` is.

    The folder `k400_val` beside `k400_train` is a split, and so is `val_seen` beside `train`.
    """
    names = []
    by_words: dict[tuple[str, ...], set[str]] = {}
    for path in paths:
        split, words, part = _read_name(path)
        words = () if part == fold(posixpath.basename(path)) else words
        names.append((split, words, part))
        if split:
            by_words.setdefault(words, set()).add(split)
    clear = {words for words, splits in by_words.items() if not words or len(splits) > 1}
    splits = [
        split if words in clear or (clear and " " not in part) else None for split, words, part in names
    ]
    guessed = {
        part
        for split, (_, words, part) in zip(splits, names, strict=True)
        if split in ("val", "test") and words not in clear
    }
    if guessed and "train" in splits:
        dataset.warn(
            f"These folders are taken for other splits, and are not read: {list_some(sorted(guessed))}. If "
            "they hold training data, pass `split='all'`. `split='train'` ends this warning."
        )
    return splits


def choose_split(dataset: RawDataset, locations: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divides files or folders into those of the wanted split, and the others."""
    paths = [dataset.show(location) for location in locations]
    named = [split_of(path) for path in paths]
    splits = named if dataset.settings.split else _clear_splits(dataset, paths)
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
    return map_chunks(pa.array(reasons, pa.string()).take, pc.index_in(cells, distinct))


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


def seems_held_out(location: str) -> bool:
    """Whether a list's name or its folder's suggests validation or testing, as `testlist01.txt` does."""
    folder, name = ["", *fold(location).split("/")][-2:]
    split = split_of(name) or _split_in(folder)
    return split in ("val", "test") or _HELD_OUT_FILE.search(name) is not None


def warn_of_own_classes(dataset: RawDataset, label_names: Sequence[str]) -> None:
    """For a folder such as `val`, unless the training folder beside it has the same classes."""
    if label_names and dataset.is_folder and split_of(dataset.show(dataset.root)) in ("val", "test"):
        siblings = dataset.tree.folders(sibling_splits(dataset))
        training = [each for each in siblings if split_of(each.name) == "train"]
        if any(sorted(each.subfolders) != list(label_names) for each in training):
            dataset.warn(OWN_NUMBERING)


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
