"""The reader behind a loader over plans."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reelfeed.errors import MediaError, SettingsError
from reelfeed.loading.pixels.decode import decode_sample, settings_text
from reelfeed.loading.pixels.settings import PixelSettings
from reelfeed.loading.reader import Batch, Reader, Request, Split, choose_captions
from reelfeed.media.scanned import slow_seconds
from reelfeed.planning import Plan
from reelfeed.scheduling import count_seeds, derive_seeds, uniform
from reelfeed.workers import SupervisedPool, usable_cores

Transform = Callable[[Tensor, torch.Generator], Tensor]

# Decoding holds Python's lock for about a tenth of its time, so more threads need more processes.
_THREADS_PER_PROCESS = 8
_MOST_DEFAULT_THREADS = 64
_CROP_ATTEMPTS = 10
_FILE_COLUMNS = (
    "location",
    "mask_location",
    "captions",
    "label",
    "stamp",
    "content_hash",
    "mask_hash",
    "height",
    "width",
    "size_bytes",
)


class PixelReader(Reader):
    def __init__(
        self,
        datasets: Sequence[Plan],
        split: Split,
        pack: bool,
        settings: PixelSettings,
        caption_dropout: float,
        shared_transform: Transform | None,
        transform: Transform | None,
    ) -> None:
        if pack:
            raise SettingsError(
                "`pack` joins latents, and a plan gives pixels. Encode the plan, and load its cache."
            )
        stacks = {plan.settings.num_clips for plan in datasets}
        if len(stacks) > 1:
            raise SettingsError(
                f"The plans of a mix differ in `num_clips`: {stacks}. Give them all the same."
            )
        self.pack = False
        self.workloads = [plan.workload(split) for plan in datasets]
        self.num_threads = min(usable_cores(), _MOST_DEFAULT_THREADS)
        self._plans = datasets
        self._settings, self._caption_dropout = settings, caption_dropout
        self._shared_transform, self._transform = shared_transform, transform
        self._num_clips = stacks.pop()
        self._plan_settings = [settings_text(plan.settings) for plan in datasets]
        self._has = {
            column: any(plan.catalog.chunks.count(column) for plan in datasets)
            for column in ("label", "mask_location")
        }
        self._pool: SupervisedPool | None = None

    def start(self, num_threads: int) -> None:
        num_threads = max(1, num_threads)
        num_processes = self._settings.decode_processes
        if num_processes is None and num_threads > _THREADS_PER_PROCESS:
            num_processes = math.ceil(num_threads / _THREADS_PER_PROCESS)
        if num_processes:
            limit_seconds = max(plan.catalog.settings.time_limit_seconds for plan in self._plans)
            self._pool = SupervisedPool(num_processes, limit_seconds, math.ceil(num_threads / num_processes))

    def interrupt(self) -> None:
        if self._pool:
            self._pool.close()

    def stop(self) -> None:
        self.interrupt()

    def read(self, request: Request) -> Batch:
        visits = request.visits
        samples = list(zip(visits.dataset_ids.tolist(), visits.sample_ids.tolist(), strict=True))
        plan = self._plans[samples[0][0]]
        frames, height, width = plan.buckets[plan.bucket_ids[samples[0][1]]].tolist()
        by_plan = {
            d: iter(
                self._plans[d].files(visits.sample_ids[visits.dataset_ids == d], *_FILE_COLUMNS).to_pylist()
            )
            for d in {d for d, _ in samples}
        }
        files = [next(by_plan[d]) for d, _ in samples]
        tasks = self._tasks(samples, files, visits.seeds, width / height)

        stack = (len(samples), self._num_clips or 1)  # (B, K)
        pixels = request.buffers.empty("pixels", (*stack, frames, 3, height, width), torch.uint8)
        indices, valid = np.zeros((*stack, frames), np.int64), np.ones((*stack, frames), bool)
        cell = plan.spec.space_ratio if plan.spec else 1
        masks = np.full(
            (*stack, int(self._has["mask_location"]), 3, height // cell, width // cell), 255, np.uint8
        )

        def read_row(row: int) -> Tensor:
            outputs = (
                [pixels[row].numpy(), masks[row]] if files[row]["mask_location"] else [pixels[row].numpy()]
            )
            try:
                result = self._decode(request, files[row], tasks[row], outputs)
                indices[row], valid[row] = result["indices"], result["valid"]
            except MediaError as error:
                request.failures[row] = error
                pixels[row] = 0
            return self._apply_hooks(request, pixels[row], int(visits.seeds[row]))

        rows = request.map(read_row, range(len(samples)))
        stacked = {
            "pixels": torch.stack(rows) if self._shared_transform or self._transform else pixels,
            "frame_indices": torch.from_numpy(indices),
            "frame_mask": torch.from_numpy(valid),
        }
        if self._has["mask_location"]:
            stacked["loss_mask"] = torch.from_numpy(masks[:, :, :, :1]) / 255
        batch: Batch = {key: value if self._num_clips else value[:, 0] for key, value in stacked.items()}
        batch["caption"] = choose_captions(
            [file["captions"] for file in files], visits.seeds, self._caption_dropout
        )
        batch["source_size"] = torch.tensor([[file["height"], file["width"]] for file in files])
        if self._has["label"]:
            batch["label"] = torch.tensor([-1 if file["label"] is None else file["label"] for file in files])
        return batch

    def _tasks(
        self,
        samples: list[tuple[int, int]],
        files: list[dict[str, Any]],
        seeds: NDArray[np.int64],
        aspect: float,
    ) -> list[dict[str, Any]]:
        """All that is drawn for each visit, in the form that `decode_sample` takes."""
        clip_seeds = count_seeds(
            derive_seeds(seeds, "clips")[:, None], np.arange(self._num_clips or 1)
        )  # (B, K)
        sources = np.array([[file["height"], file["width"]] for file in files])
        boxes = draw_boxes(clip_seeds, sources, aspect, self._settings)
        flips, starts = uniform(clip_seeds, "flip") < self._settings.flip, uniform(clip_seeds, "clip start")
        return [
            {
                "settings": self._plan_settings[dataset],
                "stamp": files[row]["stamp"],
                "content_hash": files[row]["content_hash"].hex(),
                "visit": [
                    *(int(column[sample]) for column in self._plans[dataset].clips[1:]),
                    starts[row].tolist(),
                ],
                "boxes": [None] * clip_seeds.shape[1] if boxes is None else boxes[row].tolist(),
                "flips": flips[row].tolist(),
                "mask_location": files[row]["mask_location"],
                "mask_hash": (files[row]["mask_hash"] or b"").hex(),
            }
            for row, (dataset, sample) in enumerate(samples)
        ]

    def _decode(
        self, request: Request, file: dict[str, Any], task: dict[str, Any], outputs: list[Any]
    ) -> Any:
        if self._pool:
            seconds = slow_seconds(file["size_bytes"])
            result = self._pool.call(
                decode_sample, file["location"], task, outputs=outputs, extra_seconds=seconds
            )
            request.stats.add(cpu_seconds=result["cpu_seconds"])
        else:
            result = decode_sample(file["location"], task, outputs)
        request.stats.add(bytes_read=result["bytes_read"])
        for stage, seconds in result["stage_seconds"].items():
            request.stats.add_stage(stage, seconds)
        return result

    def _apply_hooks(self, request: Request, clips: Tensor, seed: int) -> Tensor:
        """`clips` is (K, T, 3, H, W)."""
        if not (self._shared_transform or self._transform):
            return clips
        generator = torch.Generator().manual_seed(int(derive_seeds(seed, "transform")))
        with request.stats.stage("transform"):
            if self._shared_transform:
                clips = self._shared_transform(clips.flatten(0, 1), generator).unflatten(0, (len(clips), -1))
            if self._transform:
                clips = torch.stack([self._transform(clip, generator) for clip in clips])
        return clips


def draw_boxes(
    clip_seeds: NDArray[np.int64], sources: NDArray[np.int64], aspect: float, settings: PixelSettings
) -> NDArray[np.int64] | None:
    """(B, K, 4) of left, top, width and height, for seeds (B, K) and sources (B, 2) of height and width.

    The area is uniform and the aspect log-uniform. None stands for the plain centre crop.
    """
    if settings.crop_scale is None:
        return None
    attempts = count_seeds(clip_seeds[..., None], np.arange(_CROP_ATTEMPTS))  # (B, K, attempts)
    limits = sources[:, None, None, ::-1]  # width, height
    areas = np.interp(uniform(attempts, "crop area"), (0, 1), settings.crop_scale) * limits.prod(-1)
    ratios = aspect * np.exp(np.interp(uniform(attempts, "crop ratio"), (0, 1), np.log(settings.crop_ratio)))
    sizes = np.sqrt(np.stack([areas * ratios, areas / ratios], axis=-1))
    excess = (sizes / limits).max(-1, keepdims=True)
    # The first attempt that fits counts. If none does, the first is scaled down until it does.
    chosen = (excess <= 1).argmax(axis=2)[..., None]
    sizes = np.take_along_axis(sizes / np.maximum(1, excess), chosen, axis=2)[:, :, 0]
    sizes = np.maximum(1, np.rint(sizes)).astype(np.int64)
    places = np.stack([uniform(clip_seeds, "crop left"), uniform(clip_seeds, "crop top")], axis=-1)
    return np.concatenate([(places * (limits[:, :, 0] - sizes + 1)).astype(np.int64), sizes], axis=-1)
