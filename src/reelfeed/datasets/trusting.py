"""`trust_table`: taking each file's size and timing from its row, in place of a probe.

Such a file's `stamp` is the row's claim (see `media.claims`). Its `content_hash` comes from its path alone,
so that the hold-out does not move when a row is corrected. `encoding.files` finds the real ones.
"""

import contextlib
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from reelfeed import media, storage
from reelfeed.datasets.dataset import RawDataset, absolute
from reelfeed.datasets.rows import Rows, combine_chunks, read_numbers, read_seconds
from reelfeed.errors import SettingsError
from reelfeed.media.claims import CLAIM, ROUNDING, find_disagreement, is_claim
from reelfeed.tables import constant, in_chunks, map_chunks, spill

# Each in order of preference.
_KEYS = {
    "width": ("width", "video_width", "image_width", "img_width", "frame_width", "w"),
    "height": ("height", "video_height", "image_height", "img_height", "frame_height", "h"),
    "fps": ("fps", "frame_rate", "framerate", "video_fps", "avg_frame_rate", "r_frame_rate"),
    "num_frames": (
        *("num_frames", "n_frames", "nb_frames", "frame_count", "total_frames", "frame_num", "nframes"),
        *("frames", "frame"),
    ),
    "duration": ("duration", "duration_seconds", "duration_sec", "duration_s", "video_duration", "seconds"),
}
_SOUND_SECONDS = 0.1  # A container's duration includes its sound, which may run on for so long.
_RATE_DEN = 1001_000
_MOST_FRAMES, _MOST_FPS = 10**9, 10**4

Floats = NDArray[np.float64]


def trusted_columns(
    dataset: RawDataset, rows: Rows, locations: pa.Array, times: Mapping[str, Any]
) -> tuple[dict[str, Any], pa.Array]:
    """What a probe would give, null where a row says too little, and why a row cannot be right."""
    dataset.honour("trust_table")
    keys = {name: found[0] for name, usual in _KEYS.items() if (found := rows.flat(usual))}
    named_video = map_chunks(lambda some: pa.array(_ends_in(some, media.VIDEO_EXTENSIONS)), locations)
    _require_columns(rows, keys, has_only_videos=pc.all(named_video).as_py())
    # Whole columns are read, as the other cells show whether a comma is a decimal mark.
    numbers = {name: _read(rows, keys.get(name), name) for name in _KEYS}
    if "start_seconds" in times and "end_seconds" in times:
        numbers["width"] = _unless_of_clips(dataset, numbers, times["start_seconds"], times["end_seconds"])
    given = pa.table({"location": locations, "named_video": named_video, **numbers})
    table = spill(_trusted(dataset, chunk) for chunk in in_chunks(given))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if not pc.any(is_absurd := columns.pop("is_absurd")).as_py():
        return columns, rows.no_texts()
    counts, rates, lengths = (rows.text(keys[name]) for name in ("num_frames", "fps", "duration"))
    words = counts, " frames at ", rates, " fps do not last ", lengths, " seconds. Correct the row."
    return columns, rows.row_errors(is_absurd, *words)


def _unless_of_clips(dataset: RawDataset, numbers: Mapping[str, Any], starts: Any, ends: Any) -> pa.Array:
    """The widths, less those of rows that give the length of their clip and not of its file.

    Where a clip starts at 0, the two look the same. Only the table's other rows can tell.
    """

    def is_of_clip(*columns: pa.Array) -> pa.Array:
        start, end, fps, frames, seconds = (
            each.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) for each in columns
        )
        with np.errstate(all="ignore"):
            return pa.array(
                np.abs(np.where(seconds > 0, seconds, frames / fps) - (end - start)) < _SOUND_SECONDS
            )

    of_clips = map_chunks(
        is_of_clip, starts, ends, *(numbers[name] for name in ("fps", "num_frames", "duration"))
    )
    if not pc.any(pc.and_(of_clips, pc.greater(starts, 1))).as_py():
        return numbers["width"]
    dataset.warn(
        "Some rows give the length of their clip and not of its file, so `trust_table` cannot spare probing "
        "those files. To spare it, give the length of each whole file."
    )
    return pc.if_else(of_clips, None, numbers["width"])


def _trusted(dataset: RawDataset, given: pa.Table) -> pa.Table:
    locations, named_video = given["location"], given["named_video"].to_numpy()
    numbers = (given[name].cast(pa.float64(), safe=False).to_numpy() for name in _KEYS)
    # Tools write 0 or -1 for what they could not find.
    width, height, fps, frames, seconds = (
        np.where(np.isfinite(each) & (each > 0), each, np.nan) for each in numbers
    )
    with np.errstate(all="ignore"):
        is_video = named_video | (frames > 1) | (fps * seconds > 1.5)
        is_still = ~is_video & _ends_in(locations, media.IMAGE_EXTENSIONS - {".gif", ".apng"})
        num_frames, rate, is_sure = _timing(fps, frames, seconds)
        slack = np.where(seconds % 1 == 0, 1, _SOUND_SECONDS + 1 / fps) + ROUNDING * seconds / fps
        is_absurd = is_video & (np.abs(frames / fps - seconds) > slack)
        has_size = (width % 1 == 0) & (height % 1 == 0) & (width * height <= media.MAX_FRAME_PIXELS)
    is_trusted = has_size & (is_still | (is_video & is_sure))

    def column(of_video: Any, of_still: Any) -> pa.Array:
        values = np.where(is_trusted, np.where(is_video, of_video, of_still), 0)
        return pa.array(np.rint(values).astype(np.int64), mask=~is_trusted)

    columns = {
        "width": column(width, width).cast(pa.int32()),
        "height": column(height, height).cast(pa.int32()),
        "num_frames": column(num_frames, 1),
        "rate_num": column(rate * _RATE_DEN, 0),
        "rate_den": column(_RATE_DEN, 1),
    }
    common = np.gcd(*(columns[name].fill_null(1).to_numpy() for name in ("rate_num", "rate_den")))
    columns |= {name: pc.divide(columns[name], common) for name in ("rate_num", "rate_den")}
    claims = pc.binary_join_element_wise(
        CLAIM[:-1], *(each.cast(pa.string()) for each in columns.values()), ":"
    )
    columns |= {
        "stamp": claims,
        "kind": pa.array(["image", "video"]).take(column(1, 0)),
        "duration_num": pc.multiply(column(num_frames, 0), columns["rate_den"]),
        "duration_den": pc.max_element_wise(columns["rate_num"], 1, skip_nulls=False),
        "size_bytes": column(0, 0),
        "is_verified": pa.repeat(False, len(given)),
        "content_hash": pc.if_else(is_trusted, _path_hashes(dataset, locations), None),
    }
    return pa.table(columns | {"is_absurd": is_absurd})


def warn_if_absent(dataset: RawDataset, records: pa.Table) -> None:
    """No folder was listed, so one look must tell a user whose paths all start from somewhere else."""
    first = pc.index(records["reason"].is_null(), True).as_py()
    with contextlib.suppress(ValueError):
        if first >= 0 and not storage.exists(location := records["location"][first].as_py()):
            dataset.warn(
                f"There is no file {location}. With `trust_table`, paths are taken as they are written. "
                "Check them, or set `media_root`."
            )


def find_disagreements(claims: pa.Array, probes: pa.Table) -> pa.Array:
    """For `verify`: why each file is not as its row claims, or null."""

    def compare(claim: str | None, probe: dict[str, Any]) -> str | None:
        if not (is_claim(claim) and probe["kind"]):
            return None
        times = (Fraction(probe[f"{name}_num"], probe[f"{name}_den"]) for name in ("rate", "duration"))
        sizes = (probe[name] for name in ("kind", "width", "height", "num_frames"))
        return find_disagreement(media.MediaInfo(*sizes, *times), claim)

    return pa.array(map(compare, claims.to_pylist(), probes.to_pylist()), pa.string())


def _timing(fps: Floats, frames: Floats, seconds: Floats) -> tuple[Floats, Floats, NDArray[np.bool_]]:
    """Frames and rates from any two of the three, and whether rounding leaves them sure to half a frame.

    A rate that is in doubt is taken at its highest, so that no clip is planned past the end of its file.
    """
    has_fps = np.isfinite(fps)
    given = np.where(has_fps, fps, frames / seconds)
    doubt = np.where(np.abs(fps - fps.round(2)) < 1e-5, ROUNDING, fps * 1e-6)
    doubt = np.where(has_fps, doubt, frames / (seconds - ROUNDING) - given)
    rate, is_usual = given + doubt, np.zeros(len(fps), bool)
    for usual in (np.rint(given * 1.001) / 1.001, np.rint(given * 2) / 2, np.rint(given)):
        fits = np.abs(given - usual) <= np.where(has_fps, np.clip(doubt, 5e-5, None), doubt)
        fits |= np.abs(fps - usual.round(3)) < 1e-5
        rate, is_usual = np.where(fits, usual, rate), is_usual | fits
    has_frames = np.isfinite(frames)
    frames = np.where(has_frames, frames, np.rint(seconds * rate))
    frames_in_doubt = 2 * doubt * frames / rate * ~is_usual + ROUNDING * rate * ~has_frames
    is_sane = (
        (frames % 1 == 0) & (frames >= 1) & (frames <= _MOST_FRAMES) & (rate >= 0.01) & (rate <= _MOST_FPS)
    )
    return frames, rate, is_sane & (frames_in_doubt < 0.5)


def _read(rows: Rows, key: str | None, name: str) -> pa.Array:
    if key is None:
        return constant(pa.scalar(None, pa.float64()), len(rows))
    column = rows.column(key)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column
    numbers = (read_seconds if name == "duration" else read_numbers)(rows, key)[0]
    if name == "fps" and numbers.null_count:  # ffprobe writes 30000/1001.
        ratios = pc.extract_regex(rows.text(key), r"^(?P<over>\d{1,9})/(?P<under>\d{1,9})$")
        over, under = (pc.struct_field(ratios, side).cast(pa.float64()) for side in range(2))
        numbers = pc.coalesce(numbers, pc.divide(over, under))
    return numbers


def _require_columns(rows: Rows, keys: dict[str, str], has_only_videos: bool) -> None:
    lacks_timing = has_only_videos and len(keys.keys() & {"fps", "num_frames", "duration"}) < 2
    if lacks_timing or not {"width", "height"} <= keys.keys():
        raise SettingsError(
            "`trust_table` needs the columns width and height, and for videos two of fps, num_frames and "
            f"duration. {rows.name} has: {', '.join(rows.table.column_names)}. Add the others, or leave "
            "the option out."
        )


def _ends_in(locations: pa.Array, extensions: frozenset[str]) -> NDArray[np.bool_]:
    pattern = rf"\.({'|'.join(sorted(each[1:] for each in extensions))})$"
    matches = pc.match_substring_regex(pc.utf8_slice_codeunits(locations, -5), pattern, ignore_case=True)
    return np.asarray(combine_chunks(matches.fill_null(False)).to_numpy(zero_copy_only=False))


def _path_hashes(dataset: RawDataset, locations: pa.Array) -> pa.Array:
    """Of the paths below the media's root, which stay the same when the dataset moves."""
    root = absolute(dataset.settings.media_root or dataset.root) + "/"
    paths = pc.if_else(
        pc.starts_with(locations, root), pc.utf8_slice_codeunits(locations, len(root)), locations
    )
    digests = b"".join(map(xxhash.xxh3_128_digest, paths.fill_null("").cast(pa.binary()).to_numpy()))
    return pa.Array.from_buffers(pa.binary(16), len(paths), [None, pa.py_buffer(digests)])
