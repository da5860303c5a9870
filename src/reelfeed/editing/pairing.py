"""How each media item of a sample relates to the sample's primary target, which is its first."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.planning.clock import Clock, Ints
from reelfeed.planning.settings import PlanSettings

Flags = NDArray[np.bool_]

ASPECT_TOLERANCE = 0.02  # for sizes that were rounded, as 1920x1080 is to 1920x1088
_RATE_TOLERANCE = 1e-4


class Pairing:
    """Arrays with a row for each use of a media item. `primaries` and `rows` index the catalog."""

    def __init__(self, table: pa.Table, messages: pa.Table) -> None:
        self.table, self.warnings = table, list[str]()
        self._uses = messages.filter(messages["row"].is_valid())
        self.primaries: Ints = self._uses["primary"].to_numpy()
        self.is_target: Flags = self._uses["is_target"].to_numpy()
        targets = np.flatnonzero(self.is_target)
        firsts = targets[np.diff(self.primaries[targets], prepend=-1) != 0]
        self._primary_uses = firsts[self.primaries[firsts].searchsorted(self.primaries)]
        self.is_primary = self._primary_uses == np.arange(len(self.primaries))
        self.is_primary_row = np.isin(np.arange(len(table)), self.primaries)
        self.rows: Ints = np.where(self.is_primary, self.primaries, self._uses["row"].to_numpy())
        self.is_video: Flags = pc.equal(table["kind"], "video").fill_null(False).to_numpy()[self.rows]
        self.sizes = np.stack([self.numbers("height"), self.numbers("width")], axis=1)
        # Paired: it takes the primary target's size and crop. Timed: its timestamps too.
        self.is_paired = self.is_timed = self.is_primary
        self._reasons: dict[int, str] = {}
        self._remarks: dict[int, str] = {}
        # A message may use only a part of its video.
        whole = self.numbers("duration_num") / self.numbers("duration_den")
        self.seconds = np.minimum(whole, self._uses["seconds"].fill_null(np.inf).to_numpy())
        self.is_part: Flags = self.is_video & (self.seconds < whole)
        rates = np.maximum(self.numbers("rate_num"), 1) / self.numbers("rate_den")
        spare_frames = (whole - self.seconds) * rates * self._uses["anchor"].fill_null(0).to_numpy()
        self.offset_seconds = np.floor(spare_frames + 1e-6) / rates * self.is_part
        self.lead_seconds = self.offset_seconds - self.offset_seconds[self._primary_uses]
        self._start_seconds, self._end_seconds = (
            table[name].fill_null(default).to_numpy().copy()
            for name, default in (("start_seconds", 0), ("end_seconds", np.inf))
        )
        is_cut = self.is_part & self.is_primary
        np.maximum.at(self._start_seconds, self.primaries[is_cut], self.offset_seconds[is_cut])
        np.minimum.at(self._end_seconds, self.primaries[is_cut], (self.offset_seconds + self.seconds)[is_cut])

    def numbers(self, column: str) -> Ints:
        return np.asarray(self.table[column].fill_null(1).to_numpy(), np.int64)[self.rows]

    def path(self, use: int) -> str:
        return str(self.table["path"][self.rows[use]].as_py())

    def skip(self, failing: Flags, why: Callable[[int], str]) -> None:
        """Skips the samples of these uses."""
        for use in np.flatnonzero(failing).tolist():
            self._reasons.setdefault(int(self.primaries[use]), why(use))

    def check(self, settings: PlanSettings) -> None:
        reasons = self.table["reason"]
        self.skip(
            reasons.is_valid().to_numpy()[self.rows],
            lambda use: f"Its media item {self.path(use)} is unusable. {reasons[self.rows[use]].as_py()}",
        )
        if limit := settings.max_file_bytes:
            self.skip(
                self.numbers("size_bytes") > limit,
                lambda use: f"{self.path(use)} is larger than {limit:,} bytes. Raise `max_file_bytes`.",
            )

    def pair(self, settings: PlanSettings) -> None:
        """Decides what is paired, and ends each primary target with the shortest of its paired videos."""
        primaries = self._primary_uses
        aspects = np.log(self.sizes[:, 1] / self.sizes[:, 0])
        is_same_kind = self.is_video == self.is_video[primaries]
        is_alike = is_same_kind & (np.abs(aspects - aspects[primaries]) <= ASPECT_TOLERANCE)
        self.is_paired = pc.coalesce(self._uses["is_paired"], pa.array(is_alike)).to_numpy() | self.is_primary
        self.is_timed = self.is_paired & is_same_kind
        is_sound = ~np.isin(self.primaries, list(self._reasons))
        self._warn(
            is_sound & is_same_kind & ~self.is_paired & self._uses["is_paired"].is_null().to_numpy(),
            "Sources that are used as references, because their aspect is not their target's",
        )

        is_video = is_sound & self.is_timed & self.is_video
        rates = np.maximum(self.numbers("rate_num"), 1) / self.numbers("rate_den")
        seconds = self.offset_seconds[primaries] + self.seconds  # where each ends, in its target's time
        if Clock.of(settings).counts_frames:
            self.skip(
                is_video & (np.abs(rates / rates[primaries] - 1) > _RATE_TOLERANCE),
                lambda use: (
                    f"Its paired input {self.path(use)} has another frame rate, so counting frames would "
                    "take other moments from it. Set `fps`."
                ),
            )
        is_shorter = is_video & (seconds < np.minimum(seconds[primaries], self._end_seconds[self.primaries]))
        np.minimum.at(self._end_seconds, self.primaries[is_shorter], seconds[is_shorter])
        is_unequal = is_video & (
            np.abs(seconds - seconds[primaries]) > 1 / np.minimum(rates, rates[primaries]) - 1e-6
        )
        self._warn(is_unequal, "Paired videos whose length is not their target's are cut to the common part")
        for use in np.flatnonzero(is_unequal & is_shorter).tolist():
            self._remarks[int(self.primaries[use])] = (
                f" Its paired input {self.path(use)} ends at {seconds[use]:.3g} s."
            )

    def reasons(self, of_others: str) -> pa.ChunkedArray:
        """For each row of the catalog: why it is the primary target of no sample."""
        others = pc.if_else(self.is_primary_row, None, pa.scalar(of_others))
        return pc.coalesce(self.table["reason"], self._by_row(self._reasons), others)

    def times(self) -> dict[str, pa.Array]:
        """For each row of the catalog: where a primary target starts and ends, so that its pairs keep up."""
        return {
            "start_seconds": pa.array(self._start_seconds),
            "end_seconds": pa.array(self._end_seconds, mask=np.isinf(self._end_seconds)),
        }

    def explain(self, reasons: pa.ChunkedArray) -> pa.ChunkedArray:
        """A primary target may be too short only because a paired input is."""
        return pc.binary_join_element_wise(reasons, self._by_row(self._remarks).fill_null(""), "")

    def tasks(self, uses: Ints) -> pa.Array:
        """The task of these uses' samples: the one that is given, or else the usual name for such media."""

        def has_source(is_kind: Flags) -> Flags:
            return np.isin(self.primaries[uses], self.primaries[is_kind & ~self.is_target])

        codes = (
            4 * self.is_video[self._primary_uses[uses]]
            + 2 * has_source(self.is_video)
            + has_source(~self.is_video)
        )
        implied = pa.array(["t2i", "i2i", "v2i", "rv2i", "t2v", "r2v", "v2v", "rv2v"]).take(codes)
        return pc.coalesce(self._uses["task"].take(uses).cast(pa.string()), implied).combine_chunks()

    def _warn(self, concerned: Flags, what: str) -> None:
        if concerned.any():
            self.warnings.append(
                f"{what}: {concerned.sum():,}, such as {self.path(int(concerned.argmax()))}."
            )

    def _by_row(self, texts: dict[int, str]) -> pa.Array:
        places = pc.index_in(pa.array(np.arange(len(self.table))), pa.array(texts.keys(), pa.int64()))
        return pa.array(texts.values(), pa.string()).take(places)
