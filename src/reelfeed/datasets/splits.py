"""Choosing among a dataset's splits, so that nobody trains on a test set by accident."""

import re
from collections.abc import Sequence

import pyarrow as pa

from reelfeed.datasets.records import make_records
from reelfeed.datasets.source import Source
from reelfeed.datasets.text import fold
from reelfeed.errors import SettingsError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def is_split_name(name: str) -> bool:
    return fold(name) in _SPLITS


def split_of(path: str) -> str | None:
    """The split that a word of the path names, as in `train/metadata.csv` or `data/test-00000.parquet`."""
    return next((_SPLITS[word] for word in re.split(r"[^a-z]+", fold(path)) if word in _SPLITS), None)


def choose_split(source: Source, locations: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divides files or folders into those of the wanted split, and the others."""
    splits = [split_of(source.show(location)) for location in locations]
    given = source.settings.split
    if given == "all" or (given is None and "train" not in splits):
        return list(locations), []
    wanted = _SPLITS.get(fold(given or "train"))
    if wanted is None or wanted not in splits:
        choices = ", ".join([*sorted({split for split in splits if split}), "all"])
        raise SettingsError(f"split cannot be {given!r} for {source.location}. Choose from: {choices}.")
    # What names no split is training data.
    is_wanted = [(split or "train") == wanted for split in splits]
    return (
        [location for location, keep in zip(locations, is_wanted, strict=True) if keep],
        [location for location, keep in zip(locations, is_wanted, strict=True) if not keep],
    )


def set_aside(source: Source, locations: Sequence[str]) -> pa.Table:
    """One record for each file or folder of another split, standing for all that it holds."""
    prefixes = tuple(f"{location}/" for location in locations)
    source.used.update(folder.location for folder in source.searched if folder.location.startswith(prefixes))
    paths = [source.show(location) for location in locations]
    splits = [split_of(path) or "train" for path in paths]
    reasons = [
        f"Belongs to the {split} split. To read it, pass --split {split} or --split all." for split in splits
    ]
    return make_records(paths, location=list(locations), reason=reasons)
