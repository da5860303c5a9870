"""What a user should know before training: files to look at, why others are skipped, and what is lost."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.planning import Plan
from reelfeed.report.statuses import crops
from reelfeed.scheduling import Forecast

MAX_CAUSES = 12
MAX_BUCKETS = 60
_HEAVY_CROP_SHARE = 0.2
_LOSS_EDGES = (0.02, 0.05, 0.1, 0.2, 0.5)
# What differs between two reasons of one cause: the file and line, quoted values, and numbers.
_PARTICULARS = r"^[^:]*, (line|row|entry) \d+: |^\S*\.\w+ |'[^']*'|\d[\d.,]*|\.\w+ is not"


@dataclasses.dataclass(frozen=True)
class Finding:
    """Some files, and what to do about them. `tag` names them in the page's filter."""

    tag: str
    title: str
    advice: str
    rows: NDArray[np.bool_]

    @property
    def count(self) -> int:
        return int(self.rows.sum())


def find_concerns(plan: Plan, statuses: pa.Table) -> list[Finding]:
    """Among the files that are used."""

    def where(condition: pa.ChunkedArray) -> NDArray[np.bool_]:
        return np.asarray(pc.and_(condition, statuses["reason"].is_null()).fill_null(False).to_numpy())

    is_padded = np.zeros(len(statuses), bool)
    is_padded[plan.clips.row[plan.clips.valid_frames < plan.clips.frames]] = True
    sound = [
        Finding(
            "silent",
            "No sound",
            "These videos have no sound track, so only their picture trains.",
            where(pc.and_not(pc.equal(statuses["kind"], "video"), statuses["has_audio"])),
        ),
        Finding(
            "muted",
            "Muted",
            "The plan changes their speed, so their sound is left out. Cut clips in another way to keep it.",
            where(statuses["muted"]),
        ),
    ]
    return [
        Finding(
            "uncaptioned",
            "Uncaptioned",
            "A name, the trigger or the default caption stands in. Add a caption for each.",
            where(pc.invert(statuses["has_caption"])),
        ),
        Finding(
            "duplicated",
            "Duplicated",
            "The same bytes as an earlier file, so they weigh double. Remove the copies.",
            where(statuses["duplicate_of"].is_valid()),
        ),
        Finding(
            "upscaled",
            "Upscaled",
            "Smaller than their bucket, which teaches blur. Lower the size, or remove them.",
            where(pc.greater(statuses["scale"], 1)),
        ),
        Finding(
            "bordered",
            "Black borders",
            "A model learns the bars too. Crop them off.",
            where(pc.greater(statuses["border_share"], 0)),
        ),
        Finding(
            "cropped",
            "Heavily cropped",
            f"Over {_HEAVY_CROP_SHARE:.0%} of the picture is cut off. Check that the subject stays in it.",
            where(pc.greater(statuses["crop_share"], _HEAVY_CROP_SHARE)),
        ),
        Finding(
            "padded",
            "Padded",
            "Too short, so the last frame is repeated and masked. A shorter length in --frames avoids it.",
            is_padded,
        ),
        Finding(
            "undecodable",
            "Failed to decode",
            "They passed the scan, but their frames could not be read. --verify finds all such files.",
            where(statuses["decode_error"].is_valid()),
        ),
        *(sound if plan.settings.audio_rate else ()),
    ]


def find_causes(statuses: pa.Table) -> list[Finding]:
    """The commonest causes of skipping, each with one file as its title and that reason as its advice."""
    reasons = statuses["reason"].combine_chunks().dictionary_encode()
    kinds = pc.replace_substring_regex(reasons.dictionary, _PARTICULARS, "").dictionary_encode().indices
    codes = kinds.take(reasons.indices).fill_null(-1).to_numpy()
    counts = np.bincount(codes[codes >= 0])
    causes = []
    for number, code in enumerate(np.argsort(-counts, kind="stable")[:MAX_CAUSES]):
        rows = codes == code
        first = int(rows.argmax())
        causes.append(
            Finding(f"cause-{number}", statuses["path"][first].as_py(), reasons[first].as_py(), rows)
        )
    return causes


def describe_buckets(plan: Plan, forecast: Forecast) -> list[dict[str, Any]]:
    """The largest buckets, longest clips first."""
    counts = np.bincount(plan.bucket_ids)
    largest = np.argsort(-counts, kind="stable")[:MAX_BUCKETS]
    return [
        dict(zip(("frames", "height", "width"), plan.buckets[bucket].tolist(), strict=True))
        | {"count": int(counts[bucket]), "loss_share": float(forecast.buckets.loss_weight[bucket])}
        for bucket in largest[np.argsort(-plan.buckets[largest, 0], kind="stable")]
    ]


def describe_losses(plan: Plan, statuses: pa.Table) -> dict[str, Any]:
    crop_shares = crops(plan)[0]
    seconds, used = (statuses[name].fill_null(0).to_numpy() for name in ("seconds", "used_seconds"))
    is_cut = statuses["reason"].is_null().to_numpy() & (seconds > 0)
    return {
        "crop_share": float(crop_shares.mean()),
        "crop_counts": _histogram(crop_shares),
        "seconds": float(seconds[is_cut].sum()),
        "used_seconds": float(used[is_cut].sum()),
        "skipped_seconds": float(seconds[~is_cut].sum()),
        "trim_counts": _histogram(1 - used[is_cut] / seconds[is_cut]),
    }


def _histogram(shares: NDArray[np.float64]) -> dict[str, int]:
    labels = [*(f"<{edge:.0%}" for edge in _LOSS_EDGES), "more"]
    counts = np.bincount(np.searchsorted(_LOSS_EDGES, shares, side="right"), minlength=len(labels))
    return dict(zip(labels, counts.tolist(), strict=True))
