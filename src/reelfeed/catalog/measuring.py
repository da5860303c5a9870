"""The pass over a catalog's files that finds their shots, borders, scores and fingerprints."""

import base64
import contextlib
import logging
from collections.abc import Callable, Generator, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed import media
from reelfeed.catalog.probing import read_any_copy
from reelfeed.catalog.remembering import KEY, Memory, Places, Row, recall_or_work_out
from reelfeed.catalog.shelf import Shelf
from reelfeed.datasets import ScanSettings
from reelfeed.datasets.filters import SCORES
from reelfeed.errors import MediaError, SettingsError
from reelfeed.media.scanned import slow_seconds
from reelfeed.progress import progress_bar
from reelfeed.tables import Chunks, spill
from reelfeed.workers import Ranks, SupervisedPool, find_rank, map_ahead, usable_cores

_SCORES = dict.fromkeys(SCORES, pa.float64())
_EDGES = ("start", "end", "inner_start", "inner_end")  # The inner ones leave a margin beside each transition.
_SHOT = pa.struct(
    _SCORES
    | {"is_black": pa.bool_(), "is_frozen": pa.bool_()}
    | {f"{edge}_seconds": pa.float64() for edge in _EDGES}
    | {f"{edge}_frame": pa.int64() for edge in _EDGES}
)
_SCHEMA = pa.schema(
    {KEY.name: KEY.type, "reason": pa.string(), "box": pa.list_(pa.int32()), "shots": pa.list_(_SHOT)}
    | _SCORES
    | {"fingerprint": pa.large_binary()}
)
_FILE_COLUMNS = ("location", "stamp", "content_hash", "checksum", "kind", "size_bytes")
_CALL_PIXELS, _MOST_CALL_FILES = 50_000_000, 32
_REMOTE_THREADS = 3  # While one waits for a store, another decodes.
_CALLS_AHEAD = 256
_NOTABLE_PIXELS = 2e9  # They take several seconds.

_ALONE = Ranks()
_log = logging.getLogger(__name__)


def why_unmeasurable(settings: ScanSettings, files: Chunks) -> str | None:
    if settings.trust_table:
        return (
            "Shots, borders, copies and scores are found by decoding every file, and `trust_table` promises "
            "to open none. Scan without it."
        )
    if not files.count("stamp"):
        return "This dataset holds latents in place of media, so it has no shots, borders or scores to find."
    return None


def measure_rows(
    files: Chunks,
    settings: ScanSettings,
    rows: ArrayLike,
    ranks: Ranks = _ALONE,
    *,
    fingerprints: Shelf | None = None,
    recall_only: bool = False,
) -> pa.Table:
    """For each of these usable rows of a catalog: its `box`, `shots` and scores, or else a `reason`.

    The box is left, top, width and height in displayed pixels. With `recall_only`, nothing is decoded, and a
    file that was never measured has only nulls. With a shelf for `fingerprints`, the column `fingerprint`
    has each file's number there.
    """
    # These take a while to import, and most commands never measure.
    from reelfeed.curation.measuring import MEASURE_VERSION
    from reelfeed.curation.worker import RESULT_VERSION

    if why := why_unmeasurable(settings, files):
        raise SettingsError(why)
    rows = np.asarray(rows, np.int64)
    known = spill(files.walk(rows, "content_hash", "num_frames", "height", "width"))
    pixels = np.prod([side.to_numpy().astype(np.float64) for side in known.columns[1:]], axis=0)
    folder = f"measurements/v{MEASURE_VERSION}.{RESULT_VERSION}.{media.DECODE_VERSION}"
    memory = Memory(folder, _SCHEMA, settings.scan_workers or usable_cores())

    def work(places: Places) -> Generator[Row, None, None]:
        if not recall_only:
            num_frames = int(known["num_frames"].to_numpy()[places].sum())
            yield from _measure(files, rows[places], pixels[places], num_frames, settings, memory)

    names = _SCHEMA.names[1 : None if fingerprints else -1]
    return recall_or_work_out(memory, known["content_hash"], names, pixels, work, ranks, fingerprints)


def _measure(
    files: Chunks,
    rows: Places,
    pixels: NDArray[np.float64],
    num_frames: int,
    settings: ScanSettings,
    memory: Memory,
) -> Iterator[Row]:
    is_remote = any(
        pc.any(pc.match_substring(some[0], "://")).as_py() for some in files.walk(np.sort(rows), "location")
    )
    if pixels.sum() > _NOTABLE_PIXELS and find_rank()[0] == 0:
        _log.info("Measuring the footage. The results are remembered for later runs.")
    threads = _REMOTE_THREADS if is_remote else 1
    with (
        SupervisedPool(settings.scan_workers or usable_cores(), settings.time_limit_seconds, threads) as pool,
        progress_bar("Measuring frames", num_frames) as advance,
    ):

        def measure_some(some: Places) -> list[Row]:
            chosen = files.take(some, *_FILE_COLUMNS, "num_frames").to_pylist()
            num_shown, num_due = 0, sum(file["num_frames"] for file in chosen)

            def show(num_done: int) -> None:
                nonlocal num_shown
                advance(count := max(0, min(num_done, num_due) - num_shown))  # A retry counts from 0 again.
                num_shown += count

            results = _ask(pool, chosen, show)
            for row, file, result in zip(some.tolist(), chosen, results, strict=True):
                if not result["is_lasting"]:
                    result |= _from_any_copy(pool, files, row, file, result["reason"])
                result[KEY.name] = file["content_hash"]
                if "fingerprint" in result:
                    result["fingerprint"] = base64.b64decode(result["fingerprint"])
            lasting = [result for result in results if result["is_lasting"]]
            memory.add(lasting, sum(result["work_seconds"] for result in lasting))
            show(num_due)
            return results

        # Small files share a call, but every thread should get several calls.
        most_files = min(_MOST_CALL_FILES, len(rows) // (4 * pool.capacity) + 1)
        shares = np.clip(pixels / _CALL_PIXELS, 1 / most_files, 1)
        calls = np.split(rows, np.flatnonzero(np.diff(np.floor(np.cumsum(shares) - shares))) + 1)
        with contextlib.closing(map_ahead(measure_some, calls, pool.capacity, _CALLS_AHEAD)) as answers:
            for results in answers:
                yield from results


def _ask(pool: SupervisedPool, chosen: list[Row], show: Callable[[int], None] | None = None) -> list[Row]:
    from reelfeed.curation.worker import measure_files

    tasks = [
        {name: file[name] for name in _FILE_COLUMNS[:-1]} | {"content_hash": file["content_hash"].hex()}
        for file in chosen
    ]
    # Decoding reports its progress. Fetching, hashing and indexing a file do not.
    seconds = slow_seconds(max(file["size_bytes"] for file in chosen))
    try:
        return list(
            pool.call(measure_files, tasks[0]["location"], tasks, extra_seconds=seconds, on_progress=show)
        )
    except MediaError as error:
        if len(chosen) == 1:
            return [{"reason": error.reason, "is_lasting": False}]
    return [_ask(pool, [file])[0] for file in chosen]  # One of them hung or crashed the decoder.


def _from_any_copy(pool: SupervisedPool, files: Chunks, row: int, file: Row, reason: str) -> Row:
    """Equal files are measured once, so the loss of the one that was to be read must not cost them all."""
    found: Row = {}

    def read(location: str) -> None:
        if location == file["location"]:
            raise MediaError(location, reason)
        found.update({"reason": None} | _ask(pool, [file | {"location": location}])[0])

    with contextlib.suppress(MediaError):
        read_any_copy(files, row, read)
    return found
