"""The seam between the loader, which decides what each batch holds, and the readers, which fetch it."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from reelfeed.errors import MediaError
from reelfeed.loading.buffers import BufferPool
from reelfeed.loading.stats import Stats
from reelfeed.scheduling import Visits, Workload, uniform
from reelfeed.storage import Extent, Fetched

Batch = dict[str, Any]
Split = Literal["train", "holdout"]
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False)
class Request:
    """One batch to read, and what to read it with."""

    visits: Visits
    buffers: BufferPool
    stats: Stats
    sample_threads: Executor | None
    num_tasks: int = 1  # how many parts of this batch keep the threads busy
    # Those of the visits' extents that have been fetched already. They are not checked yet.
    fetched: Fetched = field(default_factory=dict)
    # Filled in by the reader. A failed row becomes a filler, so leave finite values in it.
    failures: dict[int, MediaError] = field(default_factory=dict)
    # Set by the reader: rows that it added after the visits' own, as padding. They become fillers too.
    num_padding_rows: int = 0
    # Set by a reader whose buckets round lengths up: what to multiply each visit's weight by.
    weight_factors: NDArray[np.float64] | float = 1.0

    def split_rows(self, most_rows: int) -> list[range]:
        """The batch's rows, in runs for `map`."""
        count = len(self.visits)
        length = min(most_rows, -(-count // self.num_tasks))
        return [range(start, min(start + length, count)) for start in range(0, count, length)]

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Runs `function` on every item: side by side, if the loader has threads for samples."""
        if self.sample_threads is None:
            return [function(item) for item in items]

        def counted(item: Item) -> Result:
            with self.stats.counting_cpu():
                return function(item)

        return list(self.sample_threads.map(counted, items))


class Reader(abc.ABC):
    """Reads batches from the datasets of a mix, which are all of one kind.

    Building a reader starts no thread or process.

    It never meets a filler. A filler batch is a real visit read again, which the loader then marks: so it
    has every key, and is as safe to run through a model as any sample.
    """

    workloads: Sequence[Workload]  # one for each dataset
    pack: bool  # whether a batch may hold several buckets
    num_threads: int = 0  # the default number of threads behind `Request.map`
    samples_per_task: int = 1  # the most that it gives one of them at a time
    order_options: Mapping[str, Any] = {}  # those that change the schedule; a saved state must agree

    @abc.abstractmethod
    def read(self, request: Request) -> Batch:
        """The batch's data, with one row for each visit. Several threads call this at once."""

    def take_collate(self, collate: Callable[[Batch], Any]) -> bool:
        """Whether `read_with_keys` will apply the user's `collate`, which the loader does otherwise."""
        return False

    def read_with_keys(self, request: Request, add_keys: Callable[[Batch], Batch]) -> Any:
        """The whole batch. `add_keys` adds the loader's own, such as `weight`, from the request."""
        return add_keys(self.read(request))

    def find_extents(self, visits: Visits) -> Sequence[Sequence[Extent]]:
        """For `shuffle="shards"`: what `read` would like to find in `Request.fetched` for each visit."""
        return [()] * len(visits)

    def start(self, num_threads: int) -> None:  # noqa: B027
        """Called before the first read of each pass."""

    def interrupt(self) -> None:  # noqa: B027
        """Called as a pass ends, perhaps during reads, whose results and errors are then ignored."""

    def stop(self) -> None:  # noqa: B027
        """Called after the last read of each pass. Leaves nothing behind but what `close` ends."""

    def close(self) -> None:  # noqa: B027
        """Called by `Loader.close`. Ends what is kept from pass to pass, such as worker processes."""


def choose_variants(seeds: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Which of its sample's captions each visit gets."""
    return (uniform(seeds, "caption") * counts).astype(np.int64)


def is_dropped(seeds: NDArray[np.int64], caption_dropout: float) -> NDArray[np.bool_]:
    return uniform(seeds, "caption_dropout") < caption_dropout


def choose_captions(captions: Sequence[Sequence[str]], seeds: NDArray[np.int64], dropout: float) -> list[str]:
    """The words of each visit, by the same draws that choose among encoded texts."""
    variants, dropped = choose_variants(seeds, np.array(list(map(len, captions)))), is_dropped(seeds, dropout)
    return ["" if dropped[row] else each[variants[row]] for row, each in enumerate(captions)]
