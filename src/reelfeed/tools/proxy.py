"""A mirror of a dataset, with small copies in place of its videos."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import xxhash

from reelfeed import storage
from reelfeed.api.scan import list_dataset
from reelfeed.datasets import ScanSettings
from reelfeed.errors import MediaError, SettingsError, blame
from reelfeed.media import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS
from reelfeed.progress import progress_bar
from reelfeed.settings import Settings, setting
from reelfeed.workers import SupervisedPool, map_ahead, usable_cores

_LIST_EXTENSIONS = (".csv", ".json", ".jsonl", ".toml", ".tsv", ".txt")
_IMPOSSIBLE_NAME = "Its key has two slashes in a row, or is also a folder's. Rename it."
_CHUNK_BYTES = 1 << 22
_BASE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 600, 10_000  # Past these, a transcode counts as hung.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProxySettings(Settings):
    short_side: int = setting(
        360, "Pixels on the shorter side. Smaller videos keep their size.", minimum=16, maximum=2**15
    )
    gop: int = setting(16, "Frames from one keyframe to the next.", minimum=1, maximum=1000)
    crf: int = setting(20, "H.264 quality: lower is better and larger.", minimum=1, maximum=51)
    keep_audio: bool = setting(False, "Keep each video's sound, as stereo AAC. Otherwise proxies are silent.")


class _Tree(NamedTuple):
    root: str
    paths: list[str]  # relative to the root
    dataset: str  # the path that stands for DATA; empty for the root itself
    impossible: Sequence[str] = ()  # keys of a store that no file on a disk can have


def write_proxies(data: str, output: str, settings: ProxySettings) -> dict[str, Any]:
    """Returns the path that stands for `data`, the counts of files, those that failed, and the leftovers."""
    if storage.is_remote(output):
        raise SettingsError(f"`output` must be a local folder, not {output}. Upload it afterwards.")
    location, output = storage.absolute(data), storage.absolute(output)
    tree = _folder_tree(location) if storage.is_folder(location) else _listed_tree(location)
    if not any(_extension(path) in VIDEO_EXTENSIONS for path in tree.paths):
        raise SettingsError(f"{data} holds no video file. Name a dataset of videos.")
    _refuse_overlap(tree, output)

    lock_path = storage.writable_cache_dir("locks") / xxhash.xxh3_64_hexdigest(os.fsencode(output))
    with filelock.FileLock(lock_path):  # A second run waits, and then finds the work done.
        counts, failed = _mirror(tree, output, settings)
        leftovers = _leftovers(tree, output)
    failed += [{"path": path, "reason": _IMPOSSIBLE_NAME} for path in tree.impossible]
    outcomes = {name: counts[name] for name in ("videos_written", "videos_reused", "other_files")}
    dataset = os.path.normpath(os.path.join(output, tree.dataset))
    return {"dataset": dataset, **outcomes, "failed": failed, "leftovers": leftovers}


def _leftovers(tree: _Tree, output: str) -> list[str]:
    """Files in the output that have no original. They may be the user's own, so they are not removed."""
    others = set(_folder_tree(output).paths if os.path.isdir(output) else ()).difference(tree.paths)
    # Several lists may share one output.
    return sorted(path for path in others if not (tree.dataset and os.path.exists(f"{tree.root}/{path}")))


def _folder_tree(root: str) -> _Tree:
    def walk(folder: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in ancestors:  # A link that leads back up.
            return
        entries = storage.list_folder(folder)
        subfolders = {name for name, is_folder in entries if is_folder}
        for name, is_folder in entries:
            if name.startswith("."):
                continue
            if is_folder:
                yield from walk(storage.join(folder, name), f"{prefix}{name}/", (*ancestors, real))
            elif "/" in name or name in subfolders:
                impossible.append(prefix + name)
            else:
                yield prefix + name

    impossible: list[str] = []
    return _Tree(root, list(walk(root, "", ())), "", impossible)


def _listed_tree(data: str) -> _Tree:
    """The list, the files that it names and their sidecars, below the deepest folder that holds them all."""
    if storage.is_remote(data) or not storage.exists(data):
        raise SettingsError(f"{data} is neither a folder nor a local file. Check the path.")
    records = list_dataset(data, ScanSettings())[0].records
    named = {*records["location"].drop_null().to_pylist(), *records["mask_location"].drop_null().to_pylist()}
    wanted = {os.path.normpath(storage.split_range(location)[0]) for location in (data, *named)}
    files = set(filter(os.path.exists, wanted))
    stems = {os.path.splitext(file)[0] for file in files}
    for folder in {file if os.path.isdir(file) else os.path.dirname(file) for file in files}:
        for name in os.listdir(folder):
            is_media = _extension(name) in IMAGE_EXTENSIONS | VIDEO_EXTENSIONS
            if folder in files or (not is_media and os.path.join(folder, os.path.splitext(name)[0]) in stems):
                files.add(os.path.join(folder, name))
    root = os.path.commonpath([os.path.dirname(file) for file in files])
    # A file that has gone stays in the tree, so that it fails and loses its old copy.
    files |= {file for file in wanted if Path(file).is_relative_to(root)}
    paths = sorted(
        os.path.relpath(file, root).replace(os.sep, "/") for file in files if not os.path.isdir(file)
    )
    return _Tree(root, paths, os.path.relpath(data, root).replace(os.sep, "/"))


def _refuse_overlap(tree: _Tree, output: str) -> None:
    """No folder that is written to may lie in one of the dataset's, wherever links lead either."""
    folders = {os.path.dirname(path) for path in tree.paths if path != tree.dataset}
    list_folder = os.path.dirname(tree.dataset)
    if any(Path(folder).is_relative_to(list_folder) for folder in folders):
        folders.add(list_folder)
    protected = {Path(os.path.realpath(os.path.join(tree.root, folder))) for folder in folders}
    for folder in {"", list_folder, *folders}:
        written = Path(os.path.realpath(os.path.join(output, folder)))
        for enclosing in protected.intersection([written, *written.parents]):
            storage.refuse_inside(str(written), str(enclosing), "output")


def _mirror(tree: _Tree, output: str, settings: ProxySettings) -> tuple[Counter[str], list[dict[str, str]]]:
    from reelfeed.media.transcode import write_proxy

    # A list that names its files by absolute path has to name the copies.
    tops = {path.partition("/")[0] for path in tree.paths}
    old, new = (os.fsencode(storage.join(folder, "x"))[:-1] for folder in (tree.root, output))
    absolute_path = re.compile(rb"(?<![\w./-])" + re.escape(old) + rb"(?=([^/\r\n\t,\"']*))")

    def redirect(match: re.Match[bytes]) -> bytes:
        return new if not tree.dataset or old != b"/" or os.fsdecode(match[1]) in tops else old

    def mirror_file(path: str) -> str | MediaError:
        source, target = storage.join(tree.root, path), os.path.join(output, path)
        try:
            if _extension(path) in VIDEO_EXTENSIONS:
                options = (settings.short_side, settings.gop, settings.crf, settings.keep_audio)
                extra_seconds = storage.size_bytes(source) / _SLOWEST_BYTES_PER_SECOND
                is_new = pool.call(write_proxy, source, target, *options, extra_seconds=extra_seconds)
                return "videos_written" if is_new else "videos_reused"
            if _extension(path) in _LIST_EXTENSIONS:
                text = absolute_path.sub(redirect, storage.read_bytes(source))
                if not os.path.exists(target) or storage.read_bytes(target) != text:
                    storage.write_bytes(target, [text])
            elif not os.path.exists(target) or any(
                a != b for a, b in zip_longest(_chunks(source), _chunks(target))
            ):
                storage.open_file(source).close()  # A fault of the source must not pass for one of the disk.
                storage.write_bytes(target, _chunks(source))
            return "other_files"
        except (MediaError, OSError) as error:
            if not isinstance(blamed := blame(source, error), MediaError):
                raise blamed from error
            return blamed

    counts: Counter[str] = Counter()
    failed = []
    cores = usable_cores()
    with SupervisedPool(cores, _BASE_SECONDS) as pool, progress_bar("Proxies", len(tree.paths)) as advance:
        for path, outcome in zip(
            tree.paths, map_ahead(mirror_file, tree.paths, cores, 64 * cores), strict=True
        ):
            if isinstance(outcome, MediaError):
                failed.append({"path": path, "reason": outcome.reason})
            else:
                counts[outcome] += 1
            advance(1)
    # A copy of what a file once held would train. But if the originals are only away, it may be the last.
    has_videos = counts["videos_written"] + counts["videos_reused"] > 0
    for file in failed:
        if os.path.isfile(target := os.path.join(output, file["path"])):
            if _is_away(storage.join(tree.root, file["path"]), has_videos):
                file["reason"] += " Its earlier copy is kept, and trains unless you remove it."
            else:
                storage.remove(target)
    return counts, failed


def _is_away(source: str, are_others_there: bool) -> bool:
    if storage.is_remote(source):
        return not are_others_there
    if os.path.exists(source):
        return not os.access(source, os.R_OK)
    return not (are_others_there and os.path.isdir(os.path.dirname(os.path.realpath(source))))


def _chunks(location: str) -> Iterator[bytes]:
    with storage.open_file(location) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()
