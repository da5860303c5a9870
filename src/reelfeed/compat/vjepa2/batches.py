"""Making a batch of V-JEPA 2's: decoding, its transforms and its collator, all in one process.

Whole frames are large, so only what the collator returns ever leaves that process.
"""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import get_worker_info

from reelfeed.compat.vjepa2.heap import reuse_freed_memory
from reelfeed.loading.pixels.decode import decode_samples
from reelfeed.loading.processes import seed_globals
from reelfeed.media.base import Pixels

Hook = Callable[[Any], Any]


class Sample(NamedTuple):
    task: dict[str, Any]  # for `decode_samples`
    shape: tuple[int, ...]  # K, T, H, W
    label: int | float | str
    seeds: list[int]  # for `seed_globals`


class Job(NamedTuple):
    samples: list[Sample]
    collator_seeds: list[int]


class Made(NamedTuple):
    batch: Any  # None if a sample failed. The loader then asks again, with another in its place.
    failures: dict[int, list[str]]  # by row: the path and the reason
    bytes_read: int


@dataclasses.dataclass(frozen=True)
class BatchMaker:
    """Its items are (image, label), or else (clips, label, the frame numbers of each clip)."""

    gives_images: bool
    shared_transform: Hook | None
    transform: Hook | None
    collator: Hook

    def __call__(self, job: Job) -> Made:
        items, failures, bytes_read = [], {}, 0
        with _restoring_generators():
            for row, sample in enumerate(job.samples):
                if get_worker_info():
                    reuse_freed_memory()
                frames = self._allocate(*sample.shape)
                outputs = [frames.transpose(0, 1, 4, 2, 3)[None], np.empty((1, 0), np.uint8)]
                task = sample.task | {"repeats_chroma": True}
                result = decode_samples(sample.task["location"], [task], outputs)
                bytes_read += result["bytes_read"]
                if "failure" in (decoded := result["samples"][0]):
                    failures[row] = decoded["failure"]
                elif not failures:
                    seed_globals(*sample.seeds)
                    items.append(self._make_item(frames, sample.label, decoded.get("indices")))
            seed_globals(*job.collator_seeds)
            return Made(None if failures else self.collator(items), failures, bytes_read)

    def _allocate(self, num_clips: int, frames: int, height: int, width: int) -> Pixels:
        """(K, T, H, W, 3). Pillow joins an image's planes faster than they could be written side by side."""
        if self.gives_images:
            return np.empty((1, 1, 3, height, width), np.uint8).transpose(0, 1, 3, 4, 2)
        return np.empty((num_clips, frames, height, width, 3), np.uint8)

    def _make_item(self, frames: Pixels, label: object, indices: list[list[int]] | None) -> tuple[Any, ...]:
        transform = self.transform or (lambda unchanged: unchanged)
        if self.gives_images:
            bands = [Image.fromarray(plane) for plane in frames[0, 0].transpose(2, 0, 1)]
            return transform(Image.merge("RGB", bands)), label
        num_clips, length = frames.shape[:2]
        video = frames.reshape(-1, *frames.shape[2:])
        if self.shared_transform:
            video = self.shared_transform(video)
        clips = [transform(video[start : start + length]) for start in range(0, num_clips * length, length)]
        return clips, label, list(np.array(indices or [[*range(length)]] * num_clips, np.int64))


@contextlib.contextmanager
def _restoring_generators() -> Iterator[None]:
    """Without workers, these are the training loop's too."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
