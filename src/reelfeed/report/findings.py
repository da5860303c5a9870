"""What a user should know before training: clips and files to look at, and why others are skipped."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.planning.cleaning import MOST_BAD_SHARE
from reelfeed.report.choosing import Ints, Mask
from reelfeed.report.survey import Survey

MAX_CAUSES = 50
_HEAVY_CROP_SHARE = 0.2
# What differs between two reasons of one cause: the file and line, quoted values, and numbers.
_PARTICULARS = (
    r"^.*?, (line|row|entry) \d+: |^\S*\.\w+ |copy of .*|'[^']*'|0x[0-9A-Fa-f]+|\d[\d.,]*|\.\w+ is not"
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """Some files, or some of their clips, and what to do about them. The page filters by `tag`."""

    tag: str
    title: str
    advice: str
    rows: Mask
    clips: Mask | None = None
    noun: str = "file"  # what `count` counts

    @property
    def num_files(self) -> int:
        return int(np.count_nonzero(self.rows))

    @property
    def count(self) -> int:
        return self.num_files if self.clips is None else int(np.count_nonzero(self.clips))


def find_concerns(survey: Survey, statuses: pa.Table, keepers: Ints) -> list[Finding]:
    """Among the files that are used. `keepers` has, for each row, the one that is best kept in its place."""
    plan, settings = survey.plan, survey.plan.settings

    def of_files(tag: str, title: str, advice: str, condition: pa.ChunkedArray | Mask) -> Finding:
        rows = pc.and_(condition, statuses["reason"].is_null()).fill_null(False).to_numpy()
        return Finding(tag, title, advice, rows)

    def of_clips(tag: str, title: str, advice: str, clips: Mask) -> Finding:
        rows = np.zeros(len(statuses), bool)
        rows[plan.clips.row[clips]] = True
        return Finding(tag, title, advice, rows, clips, "clip" if is_moving[clips].all() else "sample")

    is_moving = np.asarray(plan.clips.valid_frames) > 1
    is_black = survey.clip_values("is_black") > MOST_BAD_SHARE
    is_copy = keepers != np.arange(len(keepers))
    is_copy[keepers[is_copy & statuses["reason"].is_null().to_numpy()]] = True
    remedy = "Untick them." if settings.clean else "`clean` leaves them out."
    sound = [
        of_files(
            "silent",
            "No sound",
            "These videos have no sound track, so only their picture trains.",
            pc.and_not(pc.equal(statuses["kind"], "video"), statuses["has_audio"]),
        ),
        of_files(
            "muted",
            "Muted",
            "The plan changes their speed, so their sound is left out. Cut clips in another way to keep it.",
            statuses["muted"],
        ),
    ]
    return [
        of_clips(
            "cut",
            "May cross a cut" if settings.is_drawn_per_visit else "Across a cut",
            "They jump from one shot to another, and a model learns to do the same. `split_shots` keeps each "
            "clip within one shot.",
            survey.crosses_cut,
        ),
        of_clips(
            "uncaptioned",
            "Uncaptioned",
            "A name, the trigger or the default caption stands in. Write captions here, or run "
            "`reelfeed caption`.",
            ~plan.column("has_caption").fill_null(True).to_numpy(),
        ),
        of_files(
            "duplicated",
            "Copies",
            "They show the same as another file, so that weighs double. `drop_duplicates` keeps the one with "
            "a caption, or else the best.",
            is_copy & (not settings.drop_duplicates),
        ),
        of_files(
            "bordered",
            "Black borders",
            "A model learns the bars too. `crop_borders` cuts them off.",
            pc.and_(pc.greater(statuses["border_share"], 0), not settings.crop_borders),
        ),
        of_clips("black", "Black", f"They show next to nothing. {remedy}", is_black),
        of_clips(
            "frozen",
            "Frozen",
            f"Nothing moves in them, which teaches a model to stand still. {remedy}",
            (survey.clip_values("is_frozen") > MOST_BAD_SHARE) & is_moving & ~is_black,
        ),
        of_files(
            "upscaled",
            "Upscaled",
            "Smaller than their bucket, which teaches blur. Lower the size, or untick them.",
            pc.greater(statuses["scale"], 1),
        ),
        of_files(
            "cropped",
            "Heavily cropped",
            f"Over {_HEAVY_CROP_SHARE:.0%} of the picture is cut off. Open a clip to check that its subject "
            "stays in.",
            pc.greater(statuses["crop_share"], _HEAVY_CROP_SHARE),
        ),
        of_clips(
            "padded",
            "Padded",
            "Too short, so the last frame is repeated and masked. A shorter length in `frames` avoids it.",
            np.less(plan.clips.valid_frames, plan.clips.frames),
        ),
        *(sound if settings.audio_rate else ()),
    ]


def find_failures(statuses: pa.Table) -> Finding:
    return Finding(
        "undecodable",
        "Failed to decode",
        "They passed the scan, but their frames could not be read. `verify` skips all such files.",
        statuses["decode_error"].is_valid().to_numpy(),
    )


def find_causes(statuses: pa.Table) -> list[Finding]:
    """The causes of skipping, commonest first, each with one file as its title and that reason as its advice.

    If there are too many, the last has no title and stands for all the rest.
    """
    reasons = statuses["reason"].combine_chunks().dictionary_encode()
    kinds = pc.replace_substring_regex(reasons.dictionary, _PARTICULARS, "").dictionary_encode().indices
    codes = kinds.take(reasons.indices).fill_null(-1).to_numpy()
    by_count = np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")
    causes = []
    for number, code in enumerate(by_count[:MAX_CAUSES]):
        rows = codes == code
        first = int(rows.argmax())
        causes.append(
            Finding(f"cause-{number}", statuses["path"][first].as_py(), reasons[first].as_py(), rows)
        )
    if len(rest := by_count[MAX_CAUSES:]):
        causes.append(Finding("cause-other", "", f"for {len(rest):,} further causes.", np.isin(codes, rest)))
    return causes
