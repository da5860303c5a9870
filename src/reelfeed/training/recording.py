"""Keeping the run's page current. Rank 0 writes it on a thread, from numbers that the host already has."""

import collections
import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

import reelfeed as rf
from reelfeed.report.run_page import SavedStep, write_run_page
from reelfeed.training.checkpoints import list_checkpoints, step_of
from reelfeed.training.history import History, list_branches, rewind_history
from reelfeed.training.loras import kept_loras
from reelfeed.training.outliers import MOST_VISITS, Visits
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.steps import BatchLoss

PAGE_FILE = "index.html"

_PAGE_SECONDS = 20
_GATHER_STEPS = 25
_VISIT = np.dtype(
    [
        ("step", "i8"),
        ("expert", "i1"),
        ("dataset_id", "i8"),
        ("sample_id", "i8"),
        ("sigma", "f4"),
        ("loss", "f4"),
    ]
)
_log = logging.getLogger(__name__)


class Recorder:
    """Every rank has one, and makes the same calls. Without an `output`, it records nothing."""

    def __init__(
        self,
        output: Path | None,
        model_name: str,
        loader: rf.Loader,
        dims: ParallelDims,
        step: int,
        num_steps: int,
    ) -> None:
        self._model_name, self._loader, self._dims = model_name, loader, dims
        self._step, self._num_steps = step, num_steps
        self._own: list[bytes] = []
        self._gathered: collections.deque[bytes] = collections.deque()
        self._wake, self._ending = threading.Event(), ""
        self._thread = threading.Thread(target=self._keep_current, name="reelfeed-page", daemon=True)
        self._history: History | None = None
        if output and dims.is_first:
            rewind_history(output, step)
            self._output, self._history, self._visits = output, History(output, step), Visits(output, step)

    def __enter__(self) -> Self:
        if self._history:
            self._thread.start()
            _log.info("To watch the run, open %s", self._output / PAGE_FILE)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ending = "Finished" if self._step == self._num_steps else "Stopped"
        if isinstance(error, Exception):
            self._ending = "Ended with an error"
        self._wake.set()
        if self._history:
            self._thread.join()

    def add_step(
        self, row: Mapping[str, Any], batches: Sequence[BatchLoss], losses: Sequence[float], is_due: bool
    ) -> None:
        """`losses` is each batch's `by_expert`, flattened. Collective now and then, and if it `is_due`."""
        self._step = row["step"]
        if self._history:
            self._history.add(row)
        if self._dims.ranks.rank % self._dims.sequence_ranks == 0:  # The others have the same samples.
            visits = np.concatenate([_visits(batch) for batch in batches])
            visits["step"], visits["loss"] = self._step, losses
            self._own.append(visits[visits["sample_id"] >= 0].tobytes())
        if is_due or self._step % _GATHER_STEPS == 0:
            parts = self._dims.ranks.gather(b"".join(self._own))
            self._own.clear()
            if self._history:
                self._gathered.append(b"".join(parts))

    def note(self, step: int, **facts: Any) -> None:
        """As `History.note`. The page shows it at once."""
        if self._history:
            self._history.note(step, **facts)
            self._wake.set()

    def best(self) -> tuple[int | None, float | None]:
        """The best step and its held-out loss. Only rank 0 knows."""
        best = self._history.best(_saved(self._output, self._step)) if self._history else None
        return (best.step, best.loss) if best else (None, None)

    def _keep_current(self) -> None:
        has_warned = False
        while True:
            self._wake.clear()
            ending = self._ending
            try:
                self._write(
                    f"{ending or 'Training'} at step {self._step:,} of {self._num_steps:,}", not ending
                )
            except Exception as error:  # A page is no reason to lose a run.
                if not has_warned:
                    _log.warning(
                        "Warning: the run's page could not be written, and training goes on. %s", error
                    )
                has_warned = True
            if ending:
                return
            self._wake.wait(_PAGE_SECONDS)

    def _write(self, status: str, is_running: bool) -> None:
        assert self._history
        if data := b"".join(self._gathered.popleft() for _ in range(len(self._gathered))):
            visits = np.frombuffer(data, _VISIT)[-MOST_VISITS:]
            columns = {name: visits[name].copy() for name in _VISIT.names or ()}
            self._visits.add(columns, self._loader.describe(columns))
        write_page(self._output, self._history, self._visits, self._model_name, status, is_running)


def write_page(
    output: Path, history: History, visits: Visits, model_name: str, status: str, is_running: bool = False
) -> None:
    loras, resumable = _saved(output, history.step), set(map(step_of, list_checkpoints(output)))
    steps = np.array(history.steps[:])  # Slices, since training appends meanwhile.
    write_run_page(
        output / PAGE_FILE,
        model_name=model_name,
        status=status,
        is_running=is_running,
        steps=steps,
        losses=np.array(history.losses[: len(steps)]),
        curves=history.curves(),
        best=history.best(loras),
        saved=[
            SavedStep(step, [path.relative_to(output) for path in loras.get(step, ())], step in resumable)
            for step in sorted({*loras, *resumable})
        ],
        previews=history.previews(),
        outliers=visits.outliers(),
        branches=[f"branches/{folder.name}/{PAGE_FILE}" for folder in list_branches(output)],
    )


def _saved(output: Path, last_step: int) -> dict[int, list[Path]]:
    return {step: paths for step, paths in kept_loras(output).items() if step <= last_step}


def _visits(batch: BatchLoss) -> np.ndarray:
    visits = np.zeros(batch.by_expert.shape, _VISIT)  # (experts, B)
    visits["expert"], visits["sigma"] = np.arange(len(visits))[:, None], batch.sigmas
    for name in ("dataset_id", "sample_id"):
        visits[name] = batch.ids[name].numpy()
    return visits.ravel()
