"""What a step cost: time, memory and arithmetic, summed over the ranks into one row of metrics."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from reelfeed.diffusion.noise import Ints
from reelfeed.families import Model
from reelfeed.training.cards import find_card
from reelfeed.training.parallel.dims import ParallelDims


def known_peak_tflops(device: torch.device) -> float | None:
    card = find_card(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return card.peak_tflops if card else None


def training_flops(model: Model, num_tokens: Ints, is_lora: bool) -> float:
    """Three forward passes' worth, less the gradients of frozen matrices. Recomputation does not count."""
    forward = float(model.spec.flops(num_tokens).sum())
    attention = model.spec.cost.per_token_squared * float(np.square(num_tokens, dtype=np.float64).sum())
    return 2 * forward + attention if is_lora else 3 * forward


class StepMeter:
    """Measures one step on this rank, from its creation to `finish`."""

    def __init__(self, dims: ParallelDims) -> None:
        self._dims, self._device = dims, dims.device
        self.num_samples = self.num_tokens = 0
        self.flops = self._wait_seconds = 0.0
        self._spans: list[tuple[Any, Any]] = []
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        self._start = time.perf_counter()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._wait_seconds += time.perf_counter() - start

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Around each batch, and last around the update."""
        start = self._mark()
        yield
        self._spans.append((start, self._mark()))

    def finish(self, loss: float, stop_signal: int, peak_tflops: float | None) -> tuple[dict[str, Any], int]:
        """The step's metrics, and a signal that any rank has received. Collective.

        Reading `loss` has already waited for the device.
        """
        spans = [self._seconds_between(start, end) for start, end in self._spans]
        to_sum = (loss, self.num_samples, self.num_tokens, self.flops)
        to_max = (
            time.perf_counter() - self._start,
            sum(spans),
            self._wait_seconds,
            self._peak_bytes(),
            stop_signal,
        )
        by_rank = self._dims.gather_numbers([*to_sum, *to_max])
        # The ranks that share a sequence report the same samples.
        loss, samples, tokens, flops = by_rank[:: self._dims.sequence_ranks, : len(to_sum)].sum(0).tolist()
        wall, device, wait, peak_bytes, received = by_rank[:, len(to_sum) :].max(0).tolist()
        tflops = flops / 1e12 / wall / len(by_rank) if flops else None
        row = {
            "loss": loss / self._dims.data_world_size,
            "samples": int(samples),
            "tokens": int(tokens),
            "wall_seconds": wall,
            "device_seconds": device,
            "data_wait_seconds": wait,
            "batch_seconds": spans[:-1],
            "samples_per_second": samples / wall,
            "tokens_per_second": tokens / wall,
            "tflops_per_second": tflops,
            "mfu": tflops / peak_tflops if tflops and peak_tflops else None,
            "peak_memory_bytes": int(peak_bytes) or None,
        }
        return row, int(received)

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds_between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._device.type == "cuda" else end - start)

    def _peak_bytes(self) -> int:
        """Of tensors on the GPU during this step; without one, of the whole process so far."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        if sys.platform == "win32":
            return 0
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
