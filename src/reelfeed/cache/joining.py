"""Making one manifest of the manifests of parts, and choosing which manifest a cache opens."""

import base64
import binascii
import contextlib
import itertools
import json
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import filelock
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.cache import leases, manifest
from reelfeed.cache.folder import FORMAT_VERSION, CacheFolder
from reelfeed.cache.index import find_rows
from reelfeed.cache.keys import Keys, keys_to_arrow
from reelfeed.cache.parts import JOB_NAME, Job, Result, as_ranges
from reelfeed.errors import DamagedError, NoSamplesError, ReelfeedError, SettingsError, StorageError
from reelfeed.families import ModelSpec
from reelfeed.tables import parse_parquet
from reelfeed.workers import map_ahead

# It holds all that is needed to find the same samples again, so that readers never write to the cache:
# the job, each part's attempt (0 if it was missing), and a digest of their samples.
_PARTIAL_NAME = re.compile(
    rf"parts-(?P<job>{JOB_NAME.pattern})-(?P<attempts>[a-z2-7]+)-(?P<digest>[0-9a-f]{{16}})"
)
_JOINED = "joined.json"
_READ_THREADS = 8
_MOST_CHOICES_TRIED = 4096
_RIVALS = (
    " It also has parts that do not count, as they were made with another plan, model, settings or number of "
    "parts: see `reelfeed cache info`."
)

_log = logging.getLogger(__name__)

Header = dict[str, Any]
Chosen = Sequence[tuple[Result, Header]]


class Located(NamedTuple):
    name: str
    """What opens these samples again."""
    folder: CacheFolder
    """Where the manifest lies: in the cache or, if it joins some of the parts, in the user's cache folder."""
    manifest: str


def locate_manifest(folder: CacheFolder, name: str | None, partial: bool) -> Located:
    if name is not None and (match := _PARTIAL_NAME.fullmatch(name)):
        job = Job(folder, match["job"])
        return _join_privately(job, _named(job, match))._replace(name=name)
    if name is None and (latest := Job.latest(folder)):
        return _locate_parts(latest, partial)
    names = manifest.manifest_names(folder)
    if name is None and not names and (jobs := Job.all_in(folder)):  # The latest one was dropped.
        return _locate_parts(max(jobs, key=lambda job: len(job.newest()) / job.num_parts), partial)
    if not names:
        raise ReelfeedError(
            f"No run has finished encoding into {folder.root}. "
            "Run `reelfeed encode` again: it keeps what is there."
        )
    if name is not None and name not in names:
        raise SettingsError(
            f"{folder.root} has no manifest {name!r}. Its newest are: {', '.join(names[-5:])}."
        )
    return Located(name or names[-1], folder, name or names[-1])


def join(job: Job) -> str:
    """Writes the whole manifest of a job whose parts are all finished. Any number may do so at once."""
    chosen = _best(job, job.newest())
    record = {"version": FORMAT_VERSION, "parts": _digest_names(chosen)}
    _warn_of_failures(job, chosen)
    with contextlib.suppress(DamagedError):
        for name in manifest.manifest_names(job.cache)[-1:]:
            is_joined = job.folder.read_json(_JOINED) == record | {"manifest": name}
            if is_joined and not manifest.damaged_files(job.cache, name):
                return name
    with leases.writing(job.cache):
        name = _draft(job, chosen).publish(job.cache)
        storage.write_bytes(job.folder.path(_JOINED), [json.dumps(record | {"manifest": name}).encode()])
    job.withdraw()
    return name


def awaits_join(job: Job) -> bool:
    """Whether all parts are finished, and no whole manifest was ever made of their samples."""
    if job.missing():
        return False
    try:
        chosen = _best(job, job.newest())
    except DamagedError:
        return False
    with contextlib.suppress(DamagedError):
        if job.folder.read_json(_JOINED).get("parts") == _digest_names(chosen):
            return False
    return any(header["num_samples"] for _, header in chosen)


def parts_with_failures(job: Job) -> list[int]:
    """Those that left files out. Empty if a part is damaged, which `verify` reports."""
    with contextlib.suppress(DamagedError):
        return _with_failures(_best(job, job.newest()))
    return []


def _with_failures(chosen: Chosen) -> list[int]:
    return [result.part for result, header in chosen if header["provenance"]["failed"]]


def _warn_of_failures(job: Job, chosen: Chosen) -> None:
    """Each part has named its own, in one of hundreds of logs."""
    if parts := _with_failures(chosen):
        paths = {each["path"] for _, header in chosen for each in header["provenance"]["failed"]}
        _log.warning(
            "Warning: files that failed are left out of %s (%d). Run these parts again to retry them: %s.",
            job.cache.root,
            len(paths),
            as_ranges(parts),
        )


def _locate_parts(job: Job, partial: bool) -> Located:
    newest = job.newest()
    missing = sorted(set(range(job.num_parts)) - newest.keys())
    if not missing:  # The last part is joining them now, or was killed while it did.
        with contextlib.suppress(StorageError):
            return Located(name := join(job), job.cache, name)
    elif not (partial and newest):
        earlier = manifest.manifest_names(job.cache)[-1:]
        has_rivals = any(other != job and other.missing() for other in Job.all_in(job.cache))
        raise ReelfeedError(
            f"{job.cache.root} is being encoded in {job.num_parts:,} parts, and these are not finished: "
            f"{as_ranges(missing)}. Wait for them, or run them again."
            + _RIVALS * has_rivals
            + " To use what is finished, pass `partial=True`." * bool(newest)
            + "".join(f" The manifest from before them opens with `name={name!r}`." for name in earlier)
            + f" If they were begun by mistake, run `reelfeed cache gc {job.cache.root} --drop {job.name}`."
        )
    _log.info("%d of the %d parts of %s are finished.", len(newest), job.num_parts, job.cache.root)
    chosen = _best(job, newest)
    if missing:  # Otherwise `join` has warned.
        _warn_of_failures(job, chosen)
    return _join_privately(job, chosen)


def _best(job: Job, candidates: dict[int, list[Result]]) -> Chosen:
    return [min(twins, key=lambda twin: -twin[1]["num_samples"]) for twins in _with_headers(job, candidates)]


def _with_headers(job: Job, candidates: dict[int, list[Result]]) -> list[Chosen]:
    headers = iter(job.headers([result for twins in candidates.values() for result in twins]))
    return [[(result, next(headers)) for result in twins] for twins in candidates.values()]


def _name(job: Job, chosen: Chosen) -> str:
    attempts = np.zeros(job.num_parts, "<u2")
    attempts[[result.part for result, _ in chosen]] = [result.attempt for result, _ in chosen]
    packed = base64.b32encode(zlib.compress(attempts.tobytes(), 9)).decode().rstrip("=").lower()
    return f"parts-{job.name}-{packed}-{_digest_samples(chosen)}"


def _named(job: Job, name: re.Match[str]) -> Chosen:
    with contextlib.suppress(binascii.Error, zlib.error, ValueError, IndexError):
        packed = base64.b32decode(name["attempts"] + "=" * (-len(name["attempts"]) % 8), casefold=True)
        attempts = np.frombuffer(zlib.decompress(packed), "<u2")
        candidates: dict[int, list[Result]] = {part: [] for part in np.flatnonzero(attempts).tolist()}
        # A later attempt serves too if it has the same samples, as after a repair.
        for result in job.results():
            if result.part in candidates and result.attempt >= attempts[result.part]:
                candidates[result.part].append(result)
        choices = []
        for found in _with_headers(job, candidates):
            newest = {header["fingerprint"]: (result, header) for result, header in found}
            named = {
                header["fingerprint"] for result, header in found if result.attempt == attempts[result.part]
            }
            choices.append([newest[fingerprint] for fingerprint in sorted(named or newest)])
        for chosen in itertools.islice(itertools.product(*choices), _MOST_CHOICES_TRIED):
            if _digest_samples(chosen) == name["digest"]:
                return chosen
    raise SettingsError(
        f"{job.cache.root} lacks the parts that {name[0]!r} names. Check the name, and that they were not "
        "dropped with `reelfeed cache gc`."
    )


def _digest_names(chosen: Chosen) -> str:
    return storage.checksum(result.name.encode() for result, _ in chosen)


def _digest_samples(chosen: Chosen) -> str:
    return storage.checksum(f"{result.part} {header['fingerprint']} ".encode() for result, header in chosen)


def _join_privately(job: Job, chosen: Chosen) -> Located:
    """The ranks of a machine join the parts once, and map one file."""
    home = storage.writable_cache_dir("joined")
    folder = CacheFolder(str(home / _digest_names(chosen)))

    def find() -> str | None:
        names = manifest.manifest_names(folder)
        return names[-1] if names and not manifest.damaged_files(folder, names[-1]) else None

    if not (name := find()):
        with filelock.FileLock(f"{folder.root}.lock"):
            name = find() or _draft(job, chosen).publish(folder)
    return Located(_name(job, chosen), folder, name)


def _draft(job: Job, chosen: Chosen) -> manifest.Draft:
    """The manifest that one `encode` of all these samples writes, whichever shards hold them."""
    failed = {each["path"]: each for _, header in chosen for each in header["provenance"]["failed"]}
    if not (chosen := [(result, header) for result, header in chosen if header["num_samples"]]):
        raise NoSamplesError(
            f"No finished part of {job.cache.root} holds a sample",
            pa.Table.from_pylist(list(failed.values())),
        )
    parts = list(map_ahead(lambda each: _Part(job, *each), chosen, _READ_THREADS, _READ_THREADS))
    first = parts[0].header
    shapes = [np.array(part.header["buckets"], np.int64) for part in parts]
    buckets, places = np.unique(np.concatenate(shapes), axis=0, return_inverse=True)
    renumberings = np.split(places.reshape(-1).astype(np.int32), np.cumsum(list(map(len, shapes))))
    names = [name for name in parts[0].arrays if "." not in name and not name.startswith("entry_")]
    columns = {name: np.concatenate([part.arrays[name] for part in parts]) for name in names}
    columns["bucket_ids"] = np.concatenate(
        [numbers[part.arrays["bucket_ids"]] for part, numbers in zip(parts, renumberings, strict=False)]
    )
    contents = manifest.Contents(
        spec=first["spec"] and ModelSpec.from_dict(first["spec"]),
        buckets=buckets,
        columns=columns,
        slots={
            slot: _join_slot(parts[:1] if slot in manifest.SHARED_SLOTS else parts, slot)
            for slot in first["slots"]
        },
        empty_text=None
        if first["empty_text"] is None
        else parts[0].arrays["entry_key"][[first["empty_text"]]],
        descriptions=_join_descriptions(parts),
        provenance=first["provenance"] | {"failed": list(failed.values())},
        extras=first["extras"],
    )
    entries = pa.concat_tables(part.entries() for part in parts).unify_dictionaries()
    return manifest.Draft(contents, lambda keys: find_rows(entries, keys))


class _Part:
    def __init__(self, job: Job, result: Result, header: Header) -> None:
        self._job, self._result, self.header = job, result, header
        with job.reading(result):
            # Copied, since each map holds a file open.
            arrays = manifest.read_arrays(job.folder, result.name, header["checksums"]["safetensors"])
            self.arrays = {name: np.array(array) for name, array in arrays.items()}
            self._checksums = np.array(manifest.read_checksums(job.folder, result.name, header))

    def entries(self) -> pa.Table:
        """As rows of the index."""
        named = {
            name: pa.DictionaryArray.from_arrays(self.arrays[f"entry_{name}"], self.header[f"{name}s"])
            for name in ("shard", "layout")
        }
        starts = np.arange(len(self._checksums) + 1) * self._checksums.shape[1]
        return pa.table(
            {"key": keys_to_arrow(self.arrays["entry_key"]), "offset": self.arrays["entry_offset"], **named}
            | {"checksums": pa.ListArray.from_arrays(starts.astype(np.int32), self._checksums.ravel())}
        )

    def descriptions(self) -> pa.Table:
        location = manifest.manifest_path(self._job.folder, self._result.name, "parquet")
        with self._job.reading(self._result):
            with contextlib.suppress(FileNotFoundError):
                if (
                    storage.checksum([data := storage.read_bytes(location)])
                    == self.header["checksums"]["parquet"]
                ):
                    return parse_parquet(data)
            raise self._job.folder.damaged(location)


def _join_slot(parts: Sequence[_Part], slot: str) -> tuple[Keys, NDArray[np.int64]]:
    keys, counts = [], [np.zeros(1, np.int64)]
    for part in parts:
        keys.append(part.arrays["entry_key"][part.arrays[f"{slot}.entries"]])
        offsets = part.arrays.get(f"{slot}.offsets")
        counts.append(np.ones(len(keys[-1]), np.int64) if offsets is None else np.diff(offsets))
    return np.concatenate(keys), np.cumsum(np.concatenate(counts))


def _join_descriptions(parts: Sequence[_Part]) -> memoryview:
    """As Parquet. The captions of only a few parts are unpacked at a time."""

    def groups() -> Iterator[pa.Table]:
        rest: list[pa.Table] = []
        for table in map_ahead(_Part.descriptions, parts, _READ_THREADS, 2):
            table = pa.concat_tables([*rest, table])
            whole = len(table) - len(table) % manifest.ROWS_PER_GROUP
            rest = [table[whole:]]
            yield table[:whole]
        yield from rest

    tables, sink = filter(len, groups()), pa.BufferOutputStream()
    first = next(tables)
    with pq.ParquetWriter(sink, first.schema, compression="zstd", write_page_checksum=True) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table, manifest.ROWS_PER_GROUP)
    return memoryview(sink.getvalue())
