"""The tars that a pattern, a Python list or a text file names."""

import contextlib
import os
import re
from collections.abc import Sequence

from reelfeed import storage
from reelfeed.datasets.dataset import RawDataset, absolute, resolve
from reelfeed.datasets.files import BadFile, extension, map_reads, numbered_lines
from reelfeed.datasets.usage import list_some
from reelfeed.errors import SettingsError, StorageError

_LIST_EXTENSIONS = ("", ".txt", ".text", ".list", ".lst", ".urls", ".csv", ".tsv")
_SAMPLE_BYTES = 1 << 16
_COMMENT = re.compile(r"^#.*|\s#(\s.*|$)")
_BRACES = re.compile(r"\{.*\}")
_SEPARATOR = re.compile(r"[,;\t|]")
_BLANKS = " \t\xa0\u200b\ufeff\x1a"


def expand_all(patterns: Sequence[str], folder: str | None = None) -> list[str]:
    """The locations of the tars, in the order given. Paths start from `folder`, or the working directory."""
    if command := next((each for each in patterns if each.startswith("pipe:")), None):
        raise SettingsError(f"{command} is a command, which reelfeed never runs. Give the tars' own URL.")

    def locate(name: str) -> str:
        return absolute(name) if folder is None or name.startswith("~/") else resolve(folder, name)

    braced = list(dict.fromkeys(each for each in patterns if "{" in each))
    is_real = dict(zip(braced, map_reads(_exists, list(map(locate, braced))), strict=True))
    names: list[str] = []
    for each in patterns:
        names += [each] if is_real.get(each, True) else storage.expand_pattern(each, len(names))
    return list(map(locate, names))


def _exists(location: str) -> bool:
    """A real file may have braces in its name. A store that hides its listing refuses a key that it lacks."""
    with contextlib.suppress(StorageError, OSError, ValueError):
        return storage.exists(location)
    return False


def common_folder(tars: Sequence[str]) -> str:
    """The deepest folder that holds them all, so that no two have the same path from there."""
    folders = [folder.split("/") for folder in {tar.rpartition("/")[0] for tar in tars}]
    return "/".join(os.path.commonprefix(folders))  # noqa: RUF071 (It compares whole names here.)


def without_repeats(dataset: RawDataset, tars: Sequence[str]) -> list[str]:
    first: dict[str, str] = {}
    repeated: dict[str, None] = {}
    for tar in tars:
        if (identity := tar if storage.is_remote(tar) else _real_path(tar)) in first:
            repeated[dataset.show(tar)] = None
        first.setdefault(identity, tar)
    if repeated:
        dataset.warn(
            f"These tars are named again, and are read only once: {list_some(list(repeated))}. "
            "To draw some samples more often, use rf.mix."
        )
    return list(first.values())


def _real_path(path: str) -> str:
    with contextlib.suppress(ValueError):  # Whoever opens such a name gives the reason.
        return os.path.realpath(path)
    return path


def read_tar_list(dataset: RawDataset) -> list[str]:
    """The tars on the lines of the dataset's file. There are none if it is another kind of file."""
    name, media_root = dataset.show(dataset.location), dataset.settings.media_root
    folder = absolute(media_root) if media_root else dataset.root
    may_be_list = not dataset.is_folder and extension(dataset.location) in _LIST_EXTENSIONS
    if not (may_be_list and _seems_list(dataset, folder)):
        return []
    if media_root:
        dataset.honour("media_root")
    entries = _entries(dataset.read_text(dataset.location))
    if others := [f"line {number} ({entry})" for number, entry in entries if not storage.is_tar_name(entry)]:
        dataset.warn(f"These lines of {name} name no tar, and are not read: {list_some(others)}.")
    tars = expand_all([entry for _, entry in entries if storage.is_tar_name(entry)], folder)
    if outside := next((tar for tar in tars if not dataset.may_read(tar)), None):
        raise BadFile(f"{name} names {outside}, outside the dataset, where a downloaded one may not reach.")
    return tars


def _seems_list(dataset: RawDataset, folder: str) -> bool:
    """Whether the file's first lines name tars, and little else."""
    try:
        with storage.open_file(dataset.location) as file:
            start = file.read(_SAMPLE_BYTES)
    except OSError:  # Whoever reads it next gives the reason.
        return False
    # The endings are ASCII in every encoding, once the zeros of UTF-16 are gone.
    entries = _entries(start.replace(b"\0", b"").replace(b"\r", b"\n").decode("utf-8-sig", "ignore"))
    names = [entry for _, entry in entries if storage.is_tar_name(entry)]
    # A table's row may end with the name of the shard that its file came from.
    if not (dataset.settings.layout or (names and os.path.isfile(resolve(folder, names[0])))):
        names = [name for name in names if not _SEPARATOR.search(_BRACES.sub("", name))]
    return 2 * len(names) >= len(entries) > 0


def _entries(text: str) -> list[tuple[int, str]]:
    """Each line that says something, without the comments, quotes and commas that people and tools add."""
    cleaned = (
        (number, _COMMENT.sub("", line).strip(_BLANKS + ",;").strip("\"'").strip(_BLANKS))
        for number, line in numbered_lines(text)
    )
    return [(number, re.sub(r"\\(?![{,}])", "/", entry)) for number, entry in cleaned if entry]
