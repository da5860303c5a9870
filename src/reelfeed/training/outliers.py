"""Finding the files whose loss is high for the noise levels that they drew."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.errors import require_known_version
from reelfeed.report.run_page import Outlier
from reelfeed.tables import concat, parquet_bytes, read_parquet

VISITS_FILE = "sample-losses.parquet"
MOST_VISITS = 50_000
"""Only the latest count, so that the work stays small on any dataset."""

_VERSION = 1
_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "expert": pa.int8(),
        "sigma": pa.float32(),
        "loss": pa.float32(),
        "path": pa.string(),
        "start_seconds": pa.float64(),
        "caption": pa.string(),
    },
    {"version": str(_VERSION)},
)
_CAPTION_CHARACTERS = 200
_MOST_BINS, _LEAST_IN_BIN = 32, 12
_NUM_LISTED = 20

_log = logging.getLogger(__name__)


class Visits:
    """The loss of each sample at each of its latest visits, with one row for each expert."""

    def __init__(self, output: Path, last_step: int | None = None) -> None:
        self._path, self._table = output / VISITS_FILE, _SCHEMA.empty_table()
        if not self._path.exists():
            return
        try:
            table = read_parquet(str(self._path))
            version = int((table.schema.metadata or {})[b"version"])
            require_known_version(str(self._path), version, _VERSION, is_file=True)
            table = table.cast(_SCHEMA)
            self._table = table if last_step is None else table.filter(pc.field("step") <= last_step)
        except (OSError, ValueError, KeyError, pa.ArrowException):
            _log.warning("Warning: %s is unreadable, so the page's list of files starts anew.", self._path)

    def add(self, columns: Mapping[str, NDArray[Any]], described: Sequence[Mapping[str, Any]]) -> None:
        """`columns` has the step, expert, sigma and loss, and `described` what `Loader.describe` gives."""
        new: dict[str, Any] = {name: columns[name] for name in ("step", "expert", "sigma", "loss")}
        new |= {name: [row[name] for row in described] for name in ("path", "start_seconds")}
        new["caption"] = [(row["captions"] or [""])[0][:_CAPTION_CHARACTERS] for row in described]
        table = concat(_SCHEMA, [self._table, pa.table(new, _SCHEMA)])
        self._table = table.slice(max(0, len(table) - MOST_VISITS))
        storage.write_bytes(str(self._path), [parquet_bytes(self._table)])

    def outliers(self) -> list[Outlier]:
        """Highest first. A loss is compared with those of the same expert, kind of media and noise level."""
        table = self._table.filter(pc.field("loss") > 0)
        if len(table) < _LEAST_IN_BIN:
            return []
        step, expert, sigma, loss = (table[name].to_numpy() for name in ("step", "expert", "sigma", "loss"))
        kinds = 2 * expert + table["start_seconds"].is_null().to_numpy()
        excess = np.log(loss)
        for kind in np.unique(kinds):
            for trend in (sigma, step):  # Losses also fall as the run goes on.
                excess[kinds == kind] -= _usual(excess[kinds == kind], trend[kinds == kind])
        files = (
            table.append_column("excess", pa.array(excess))
            .group_by(["path", "start_seconds"], use_threads=False)
            .aggregate([("excess", "mean"), ("step", "count_distinct"), ("caption", "last")])
        )
        mean, count = files["excess_mean"].to_numpy(), files["step_count_distinct"].to_numpy()
        order = np.argsort(-mean * count / (count + 1), kind="stable")  # One visit may be chance.
        order = order[mean[order] > 0][:_NUM_LISTED]
        return [
            Outlier(row["path"], row["start_seconds"], row["caption_last"], float(ratio), int(num_steps))
            for row, ratio, num_steps in zip(
                files.take(order).to_pylist(), np.exp(mean[order]), count[order], strict=True
            )
        ]


def _usual(values: NDArray[Any], along: NDArray[Any]) -> NDArray[Any]:
    """At each place, the median of the values around it."""
    bins = np.array_split(np.argsort(along), np.clip(len(values) // _LEAST_IN_BIN, 1, _MOST_BINS))
    centres, medians = ([np.median(column[each]) for each in bins] for column in (along, values))
    return np.asarray(np.interp(along, centres, medians))
