"""The account of what was delivered, dropped or lost, and the budget for failures."""

import logging
from collections.abc import Sequence

from reelfeed.errors import MediaError, ReelfeedError
from reelfeed.loading.stats import Stats
from reelfeed.loading.tasks import BatchTask, Replica

_logger = logging.getLogger("reelfeed")

_FAILURES_FORGIVEN = 10
_FAILURE_SHARE = 0.01
_FAILURES_NAMED = 3


class FailureBudget:
    """Counts by epoch, for one rank."""

    def __init__(self, stats: Stats, replica: Replica, max_failures: int | None) -> None:
        self._stats, self._replica, self._max_failures = stats, replica, max_failures
        self._epoch: int | None = None
        self._step = self._num_read = 0
        self._failures: list[MediaError] = []

    def record(self, job: BatchTask, failures: Sequence[MediaError]) -> None:
        epoch = job.step.epoch
        position = job.step.position
        if epoch.number != self._epoch or position.step < self._step:
            self._epoch, self._num_read, self._failures = epoch.number, 0, []
            self._stats.add(dropped=epoch.num_dropped)
            if epoch.num_dropped and self._replica.number == 0:
                total = epoch.num_visits + epoch.num_dropped
                message = "drop_last leaves %d of %d samples out of epoch %d; loader.dropped() lists them."
                _logger.warning(message, epoch.num_dropped, total, epoch.number)

        self._step = position.step
        num_real = 0 if job.weights is None else len(job.visits)
        self._num_read += num_real
        self._stats.add(
            batches=1, samples=num_real - len(failures), fillers=job.weights is None, failures=len(failures)
        )
        for failure in failures:
            _logger.warning("A filler stands in for a sample of step %d: %s", position.step, failure)
        self._failures += failures
        if failures and len(self._failures) > (budget := self._budget(epoch.num_visits)):
            latest = "; ".join(map(str, self._failures[-_FAILURES_NAMED:]))
            raise ReelfeedError(
                f"{len(self._failures)} of the {self._num_read} samples that this rank read in epoch "
                f"{epoch.number} failed to load, and the budget is {budget}. The latest: {latest}. "
                "Find the damaged files with `reelfeed scan --verify`, or raise max_failures."
            )

    def _budget(self, samples_in_epoch: int) -> int:
        if self._max_failures is not None:
            return self._max_failures
        # In a small set, ten failures could be all of it.
        forgiven = min(_FAILURES_FORGIVEN, max(1, samples_in_epoch // (2 * self._replica.total)))
        return forgiven + int(_FAILURE_SHARE * self._num_read)
