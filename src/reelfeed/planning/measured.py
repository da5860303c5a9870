"""What the pass over their files says about a plan's clips."""

import numpy as np
import pyarrow as pa

from reelfeed.catalog import Catalog
from reelfeed.catalog.measuring import measure_rows
from reelfeed.catalog.shelf import Shelf
from reelfeed.catalog.shots import Shots, Spans
from reelfeed.planning.clips import Clips
from reelfeed.planning.clock import Clock, Ints
from reelfeed.planning.settings import PlanSettings
from reelfeed.settings import warn_on_rank0
from reelfeed.workers import Ranks

_NUDGE_SECONDS = 1e-4  # It keeps a time that lies on the edge of a frame on one side of that.


class MeasuredFiles:
    """Some usable rows of a catalog, in rising order, which it measures. Its shots have the plan's times."""

    def __init__(
        self,
        catalog: Catalog,
        settings: PlanSettings,
        rows: Ints,
        ranks: Ranks | None = None,
        with_fingerprints: bool = False,
    ) -> None:
        self.rows, self._settings, clock = rows, settings, Clock.of(settings)
        self.fingerprints = Shelf() if with_fingerprints else None
        self.table = measure_rows(
            catalog.chunks, catalog.settings, rows, ranks or Ranks(), fingerprints=self.fingerprints
        )
        self._files = files = catalog.chunks.take(
            rows, "path", "rate_num", "rate_den", "start_seconds", "end_seconds"
        )
        self.ranges = Spans.of_rows(files)
        self._ticks_per_second = clock.ticks_per_second(files)
        rates = files["rate_num"].to_numpy() / files["rate_den"].to_numpy()
        self._rates = np.where(rates > 0, rates, 1)
        self.shots = Shots(self.table, self._rates if clock.counts_frames else None)

    def spans(self, clips: Clips) -> Spans:
        """From the middle of each clip's first frame to that of its last, or of all that it is drawn from."""
        files = self.rows.searchsorted(clips.row)
        per_second, half_frame = self._ticks_per_second[files], 0.5 / self._rates[files]
        last_ticks = clips.start_ticks + (clips.valid_frames - 1) * clips.step_ticks
        if self._settings.is_drawn_per_visit:
            last_ticks = clips.end_ticks
        latest = np.maximum(0, clips.end_ticks / per_second - _NUDGE_SECONDS)
        first, last = (
            np.minimum(ticks / per_second + half_frame + _NUDGE_SECONDS, latest)
            for ticks in (clips.start_ticks, last_ticks)
        )
        return Spans(files, first, last)

    def scores(self, clips: Clips) -> dict[str, pa.Array]:
        """Those of each clip's shot if shots are split, or else of all that its row uses of the file."""
        if self._settings.split_shots:
            found = self.shots.scores(self.spans(clips))
        else:
            files = self.rows.searchsorted(clips.row)
            found = {name: each[files] for name, each in Shots(self.table).scores(self.ranges).items()}
        return {name: pa.array(values, from_pandas=True) for name, values in found.items()}

    def warn_of_failures(self) -> None:
        if len(failed := np.flatnonzero(self.table["reason"].is_valid())):
            path, reason = (each[failed[0]] for each in (self._files["path"], self.table["reason"]))
            warn_on_rank0(
                f"Files that cannot be measured, and so have no scores: {len(failed):,}, such as {path}. "
                f"{reason}"
            )
