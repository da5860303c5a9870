"""Finding the files that a list or table names, by listing each folder once and joining in Arrow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.datasets.dataset import RawDataset, absolute, resolve
from reelfeed.datasets.files import MAX_NESTING, Folder, fold, is_media, stem
from reelfeed.datasets.rows import NO_TEXT, Rows, combine_chunks

_WEB = ("http://", "https://")


class Found(NamedTuple):
    """Three columns of records."""

    path: pa.Array
    location: pa.Array
    reason: pa.Array


def find_listed(dataset: RawDataset, rows: Rows, written: pa.Array, folder: str) -> Found:
    """Looks up the paths in `written`, one for each of `rows`, starting from `folder`.

    A path may have backslashes, and may differ from the file's in letter case, in how accents are
    composed or by lacking the extension, as long as only one file fits.
    """
    written = combine_chunks(pc.utf8_trim(written, "\"'") if _are_quoted(written) else written)
    paths = pc.utf8_rtrim(pc.replace_substring(pc.fill_null(written, ""), "\\", "/"), "/")
    starts = starting_points(dataset, folder)
    searches = (_search(dataset, paths, start) for start in starts)
    search = next(searches)
    if search.is_empty:
        search = next((other for other in searches if not other.is_empty), search)
    if search.is_empty and not pc.any(pc.match_substring(paths, "/")).as_py():
        search = search._replace(found=_match_below(dataset, paths, starts[0]))

    reason = pc.coalesce(
        rows.row_errors(written.is_null(), "no file is named. Fill in its path, or remove the row."),
        rows.row_errors(
            pc.invert(search.is_allowed),
            "'",
            written,
            "' lies outside the dataset, where a downloaded dataset may not reach. If the list is your "
            "own, pass it as DATA in place of its folder.",
        ),
        rows.row_errors(
            search.found.is_null(),
            "there is no file '",
            written,
            f"', or several fit. Mend the path, which starts from {search.start}, or set `media_root`.",
        ),
    )
    location = pc.coalesce(search.found, search.wanted)
    location = pc.if_else(written.is_null(), resolve(dataset.root, rows.name), location)
    return Found(show_all(dataset, location), location, reason)


def starting_points(dataset: RawDataset, folder: str) -> list[str]:
    """Where relative paths may start, in order. Many tools take them from the working directory."""
    if dataset.settings.media_root is not None:
        dataset.honour("media_root")
        return [absolute(dataset.settings.media_root)]
    is_own = not dataset.is_confined and not storage.is_remote(dataset.root)
    return list(dict.fromkeys([folder, dataset.root, *([absolute(".")] if is_own else [])]))


class _Search(NamedTuple):
    start: str
    wanted: pa.Array
    found: pa.Array
    is_allowed: pa.Array

    @property
    def is_empty(self) -> bool:
        return bool(self.found.null_count == len(self.found))


def _search(dataset: RawDataset, paths: pa.Array, start: str) -> _Search:
    names = pc.replace_substring_regex(paths, "(?s)^.*/", "")
    parents = pc.replace_substring_regex(paths, "[^/]+$", "").dictionary_encode()

    def by_row(values: list[Any], kind: pa.DataType) -> pa.Array:
        return pa.array(values, kind).take(parents.indices)

    homes = [resolve(start, parent) for parent in parents.dictionary.to_pylist()]
    allowed = [dataset.may_read(home) or f"{home}/".startswith(f"{start}/") for home in homes]
    # A web server need not list its folders: the probe tells whether the file is there.
    is_trusted = dataset.settings.trust_table  # Listing would take longer than all the rest.
    on_web = [ok and (is_trusted or home.startswith(_WEB)) for home, ok in zip(homes, allowed, strict=True)]
    listable = [home for home, ok, web in zip(homes, allowed, on_web, strict=True) if ok and not web]
    folders = dict(zip(listable, dataset.tree.folders(listable), strict=True))
    folders |= {home: _respell(dataset, home) for home, listed in folders.items() if listed.error}

    homes = [folders[home].location if home in folders else home for home in homes]
    wanted = pc.binary_join_element_wise(by_row(homes, pa.string()), names, "/")
    wanted = pc.if_else(pc.match_substring_regex(paths, "^https?://"), paths, wanted)
    found = pc.if_else(by_row(on_web, pa.bool_()), wanted, _match(wanted, list(folders.values())))
    return _Search(start, wanted, found, by_row(allowed, pa.bool_()))


def show_all(dataset: RawDataset, locations: pa.Array) -> pa.Array:
    """`RawDataset.show` for a column."""
    prefix = dataset.root + "/"
    return pc.if_else(
        pc.starts_with(locations, prefix), pc.utf8_slice_codeunits(locations, len(prefix)), locations
    )


def fold_all(names: pa.Array) -> pa.Array:
    """`fold` for a column."""
    return pc.utf8_lower(pc.utf8_normalize(names, "NFC"))


def look_up(wanted: pa.Array, keys: pa.Array, values: pa.Array) -> pa.Array:
    """The value of each wanted key; null if the key is missing, or is there more than once."""
    counts = pc.value_counts(keys)
    is_single = pc.equal(counts.field("counts"), 1)
    wanted = pc.if_else(
        pc.is_in(wanted, counts.field("values").filter(pc.invert(is_single))), NO_TEXT, wanted
    )
    return values.take(pc.index_in(wanted, keys, skip_nulls=True))


def _are_quoted(written: pa.Array) -> bool:
    """Windows' "Copy as path" and some scripts put every path in quotes."""
    return bool(pc.all(pc.match_substring_regex(written, "^(\".*\"|'.*')$")).as_py())


def _entries(folders: Sequence[Folder], keep: Callable[[str], object] = bool) -> pa.Array:
    distinct = {folder.location: folder for folder in folders}.values()
    return pa.array(
        [
            folder.locate(name)
            for folder in distinct
            for names in (filter(keep, folder.files), folder.subfolders, folder.passed_over)
            for name in names
        ],
        pa.string(),
    )


def _match(wanted: pa.Array, folders: Sequence[Folder]) -> pa.Array:
    entries = _entries(folders)
    found = pc.if_else(pc.is_in(wanted, entries), wanted, NO_TEXT)
    if found.null_count:
        missing = found.is_null()
        found = pc.replace_with_mask(found, missing, _match_loosely(wanted.filter(missing), entries, entries))
    return found


def _match_loosely(wanted: pa.Array, keys: pa.Array, entries: pa.Array) -> pa.Array:
    wanted, keys = fold_all(wanted), fold_all(keys)
    found = look_up(wanted, keys, entries)
    if found.null_count:
        stems = pa.array([stem(key) if is_media(key) else None for key in keys.to_pylist()], pa.string())
        found = pc.coalesce(found, look_up(wanted, stems, entries))
    return found


def _match_below(dataset: RawDataset, paths: pa.Array, folder: str) -> pa.Array:
    """Tables such as OpenVid's give bare names, and the media lie in subfolders that they do not name."""
    entries = _entries(dataset.tree.walk(folder), keep=is_media)
    return _match_loosely(paths, pc.replace_substring_regex(entries, "(?s)^.*/", ""), entries)


def _respell(dataset: RawDataset, location: str) -> Folder:
    """The folder at `location`, or else the one whose path differs only in case or accents."""
    folder = dataset.tree.folder(location)
    parent, _, name = location.rpartition("/")
    if folder.error is None or not parent or parent.endswith("/") or parent.count("/") > MAX_NESTING:
        return folder
    above = _respell(dataset, parent)
    fitting = [other for other in above.subfolders if fold(other) == fold(name)]
    return dataset.tree.folder(above.locate(fitting[0])) if len(fitting) == 1 else folder
