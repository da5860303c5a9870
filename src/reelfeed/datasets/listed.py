"""Finding the files that a list or table names, by listing each folder once and joining in Arrow."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.datasets.dataset import RawDataset, absolute, resolve
from reelfeed.datasets.files import MAX_NESTING, Folder, fold, is_media, stem
from reelfeed.datasets.lookups import is_in, look_up
from reelfeed.datasets.rows import NO_TEXT, Rows
from reelfeed.tables import CHUNK_ROWS, map_chunks, spill

FOLDERS = "(?s)^.*/"  # a pattern for all of a path but the name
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
    if _are_quoted(written):
        written = map_chunks(lambda some: pc.utf8_trim(some, "\"'"), written)
    paths = map_chunks(
        lambda some: pc.utf8_rtrim(pc.replace_substring(some.fill_null(""), "\\", "/"), "/"), written
    )
    starts = starting_points(dataset, folder)
    searches = (_search(dataset, paths, start) for start in starts)
    search = next(searches)
    if search.is_empty:
        search = next((other for other in searches if not other.is_empty), search)
    if search.is_empty and not pc.any(pc.match_substring(paths, "/")).as_py():
        search = search._replace(found=_match_below(dataset, paths, starts[0]))

    reason = map_chunks(
        pc.coalesce,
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
    location = search.found
    if location.null_count or written.null_count:
        table = resolve(dataset.root, rows.name)
        location = map_chunks(
            lambda name, *choices: pc.if_else(name.is_null(), table, pc.coalesce(*choices)),
            *(written, search.found, search.wanted),
        )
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
    parents = without("[^/]+$", paths)
    distinct = pc.unique(parents)
    owners = pc.index_in(parents, distinct)

    homes = [resolve(start, parent) for parent in distinct.to_pylist()]
    allowed = [dataset.may_read(home) or f"{home}/".startswith(f"{start}/") for home in homes]
    # A web server need not list its folders: the probe tells whether the file is there.
    is_trusted = dataset.settings.trust_table  # Listing would take longer than all the rest.
    on_web = [ok and (is_trusted or home.startswith(_WEB)) for home, ok in zip(homes, allowed, strict=True)]
    listable = [home for home, ok, web in zip(homes, allowed, on_web, strict=True) if ok and not web]
    folders = dict(zip(listable, dataset.tree.folders(listable), strict=True))
    folders |= {home: _respell(dataset, home) for home, listed in folders.items() if listed.error}

    places = pa.array([folders[home].location if home in folders else home for home in homes], pa.string())

    def locate(some: pa.Array, owner: pa.Array) -> pa.Array:
        joined = pc.binary_join_element_wise(
            places.take(owner), pc.replace_substring_regex(some, FOLDERS, ""), "/"
        )
        return pc.if_else(pc.match_substring_regex(some, "^https?://"), some, joined)

    found = wanted = map_chunks(locate, paths, owners)
    if not all(on_web):
        found = _match(wanted, pa.array(on_web, pa.bool_()).take(owners), list(folders.values()))
    return _Search(start, wanted, found, pa.array(allowed, pa.bool_()).take(owners))


def show_all(dataset: RawDataset, locations: pa.Array) -> pa.Array:
    """`RawDataset.show` for a column."""
    prefix = dataset.root + "/"
    return map_chunks(
        lambda some: pc.if_else(
            pc.starts_with(some, prefix), pc.utf8_slice_codeunits(some, len(prefix)), some
        ),
        locations,
    )


def fold_all(names: pa.Array) -> pa.Array:
    """`fold` for a column."""
    return map_chunks(lambda some: pc.utf8_lower(pc.utf8_normalize(some, "NFC")), names)


def without(pattern: str, texts: pa.Array) -> pa.Array:
    """Each text, less what matches a regular expression."""
    return map_chunks(lambda some: pc.replace_substring_regex(some, pattern, ""), texts)


def _are_quoted(written: pa.Array) -> bool:
    """Windows' "Copy as path" and some scripts put every path in quotes."""
    return bool(pc.all(pc.match_substring_regex(written, "^(\".*\"|'.*')$")).as_py())


def _entries(folders: Sequence[Folder], keep: Callable[[str], object] = bool) -> pa.Array:
    distinct = {folder.location: folder for folder in folders}.values()
    locations = (
        folder.locate(name)
        for folder in distinct
        for names in (filter(keep, folder.files), folder.subfolders, folder.passed_over)
        for name in names
    )
    return text_column(locations)


def text_column(texts: Iterable[str | None]) -> pa.ChunkedArray:
    """Spilled, so that they are never all in memory."""
    texts = iter(texts)
    lists = itertools.chain([[]], iter(lambda: list(itertools.islice(texts, CHUNK_ROWS)), []))
    return spill(pa.table({"text": pa.array(some, pa.string())}) for some in lists)[0]


def _match(wanted: pa.Array, is_taken_as_written: pa.Array, folders: Sequence[Folder]) -> pa.Array:
    entries = _entries(folders)
    is_found = pc.or_(is_taken_as_written, is_in(wanted, entries))
    if pc.all(is_found).as_py():
        return wanted
    missing = map_chunks(lambda found, some: pc.if_else(found, NO_TEXT, some), is_found, wanted)
    return map_chunks(pc.if_else, is_found, wanted, _match_loosely(missing, entries, entries))


def _match_loosely(wanted: pa.Array, keys: pa.Array, entries: pa.Array) -> pa.Array:
    def stems(some: pa.Array) -> pa.Array:
        return pa.array([stem(key) if is_media(key) else None for key in some.to_pylist()], pa.string())

    wanted, keys = fold_all(wanted), fold_all(keys)
    found = look_up(wanted, keys, entries)
    if found.null_count > wanted.null_count:
        found = map_chunks(pc.coalesce, found, look_up(wanted, map_chunks(stems, keys), entries))
    return found


def _match_below(dataset: RawDataset, paths: pa.Array, folder: str) -> pa.Array:
    """Tables such as OpenVid's give bare names, and the media lie in subfolders that they do not name."""
    entries = _entries(dataset.tree.walk(folder), keep=is_media)
    return _match_loosely(paths, without(FOLDERS, entries), entries)


def _respell(dataset: RawDataset, location: str) -> Folder:
    """The folder at `location`, or else the one whose path differs only in case or accents."""
    folder = dataset.tree.folder(location)
    parent, _, name = location.rpartition("/")
    if folder.error is None or not parent or parent.endswith("/") or parent.count("/") > MAX_NESTING:
        return folder
    above = _respell(dataset, parent)
    fitting = [other for other in above.subfolders if fold(other) == fold(name)]
    return dataset.tree.folder(above.locate(fitting[0])) if len(fitting) == 1 else folder
