"""The reader behind a loader over plans."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reelfeed import storage
from reelfeed.errors import MediaError, SettingsError
from reelfeed.loading.pixels.decode import decode_samples, settings_text
from reelfeed.loading.pixels.settings import PixelSettings
from reelfeed.loading.reader import Batch, Reader, Request, Split, choose_captions
from reelfeed.media.files import is_surely_file
from reelfeed.media.scanned import READ_WHOLE_BYTES, slow_seconds
from reelfeed.planning import Plan
from reelfeed.scheduling import Visits, count_seeds, derive_seeds, uniform
from reelfeed.workers import SupervisedPool, usable_cores

Transform = Callable[[Tensor, torch.Generator], Tensor]

# Decoding holds Python's lock for about a tenth of its time, so more threads need more processes.
_THREADS_PER_PROCESS = 8
_MOST_DEFAULT_THREADS = 64
# A small picture takes only ten times as long to decode as to hand to a thread or a process.
_PIXELS_PER_TASK, _MOST_SAMPLES_PER_TASK = 2**20, 16
_CROP_ATTEMPTS = 10
_LEAST_SHARE_USED = 2 / 3  # of a large file's clips, for fetching it whole
_FILE_COLUMNS = (
    "location",
    "kind",
    "mask_location",
    "captions",
    "label",
    "stamp",
    "content_hash",
    "checksum",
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
        most_pixels = max(int(plan.buckets.prod(1).max(initial=1)) for plan in datasets)
        fitting = _PIXELS_PER_TASK // (most_pixels * (self._num_clips or 1))
        self.samples_per_task = min(max(1, fitting), _MOST_SAMPLES_PER_TASK)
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
        plan = self._plans[visits.dataset_ids[0]]
        frames, height, width = plan.buckets[plan.bucket_ids[visits.sample_ids[0]]].tolist()
        files = self._files(visits)
        tasks = self._tasks(files, visits.seeds, width / height)

        stack = (len(visits), self._num_clips or 1)  # (B, K)
        pixels = request.buffers.empty("pixels", (*stack, frames, 3, height, width), torch.uint8)
        indices, valid = np.zeros((*stack, frames), np.int64), np.ones((*stack, frames), bool)
        cell = plan.spec.space_ratio if plan.spec else 1
        masks = np.zeros(
            (*stack, int(self._has["mask_location"]), 3, height // cell, width // cell), np.uint8
        )
        outputs, has_hooks = [pixels.numpy(), masks], self._shared_transform or self._transform

        def read_rows(rows: range) -> list[Tensor]:
            for row, sample in zip(rows, self._decode(request, tasks, outputs, rows), strict=True):
                if "failure" in sample:
                    request.failures[row] = MediaError(*sample["failure"])
                    pixels[row], masks[row] = 0, 255
                elif "indices" in sample:
                    indices[row], valid[row] = sample["indices"], sample["valid"]
            return [
                self._apply_hooks(request, pixels[row], int(visits.seeds[row])) for row in rows if has_hooks
            ]

        parts = request.map(read_rows, request.split_rows(self.samples_per_task))
        stacked = {
            "pixels": torch.stack([row for part in parts for row in part]) if has_hooks else pixels,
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

    def find_extents(self, visits: Visits) -> list[list[storage.Extent]]:
        """Members of tars, and remote files. Of a long video, a few clips are better fetched by range."""
        found: list[list[storage.Extent]] = [[] for _ in range(len(visits))]
        for dataset in np.unique(visits.dataset_ids).tolist():
            plan, rows = self._plans[dataset], np.flatnonzero(visits.dataset_ids == dataset)
            ids = visits.sample_ids[rows]
            file_rows = plan.clips.row[ids].tolist()
            uses = collections.Counter(file_rows)
            columns = (column.to_pylist() for column in plan.files(ids, "location", "size_bytes").columns)
            for row, file_row, location, size in zip(rows.tolist(), file_rows, *columns, strict=True):
                if not size or storage.local_path(location) or not is_surely_file(location):
                    continue
                if size <= READ_WHOLE_BYTES or uses[file_row] >= _LEAST_SHARE_USED * plan.count_clips(
                    file_row
                ):
                    found[row].append(_extent(location, size))
        return found

    def _files(self, visits: Visits) -> list[dict[str, Any]]:
        """For each visit, its row of the catalog, its row of `Clips` and its plan's settings."""
        files: dict[int, dict[str, Any]] = {}
        for dataset in np.unique(visits.dataset_ids).tolist():
            plan, rows = self._plans[dataset], np.flatnonzero(visits.dataset_ids == dataset)
            ids = visits.sample_ids[rows]
            columns = [column.to_pylist() for column in plan.files(ids, *_FILE_COLUMNS).columns]
            clips = np.stack([column[ids] for column in plan.clips[1:]], axis=1).tolist()
            for row, clip, *values in zip(rows.tolist(), clips, *columns, strict=True):
                files[row] = dict(
                    zip(_FILE_COLUMNS, values, strict=True), clip=clip, settings=self._plan_settings[dataset]
                )
        return [files[row] for row in range(len(visits))]

    def _tasks(
        self, files: list[dict[str, Any]], seeds: NDArray[np.int64], aspect: float
    ) -> list[dict[str, Any]]:
        """All that is drawn for each visit, in the form that `decode_samples` takes."""
        clip_seeds = count_seeds(
            derive_seeds(seeds, "clips")[:, None], np.arange(self._num_clips or 1)
        )  # (B, K)
        sources = np.array([[file["height"], file["width"]] for file in files])
        boxes = draw_boxes(clip_seeds, sources, aspect, self._settings)
        flips, starts = uniform(clip_seeds, "flip") < self._settings.flip, uniform(clip_seeds, "clip start")
        all_boxes = np.full(clip_seeds.shape, None) if boxes is None else boxes
        draws = zip(files, starts.tolist(), all_boxes.tolist(), flips.tolist(), strict=True)
        return [
            {
                "location": file["location"],
                "settings": file["settings"],
                "stamp": file["stamp"],
                "size_bytes": file["size_bytes"],
                "content_hash": file["content_hash"].hex(),
                "checksum": file["checksum"],
                "is_image": file["kind"] == "image",
                "visit": [*file["clip"], own_starts],
                "boxes": own_boxes,
                "flips": own_flips,
                "mask_location": file["mask_location"],
                "mask_hash": (file["mask_hash"] or b"").hex(),
            }
            for file, own_starts, own_boxes, own_flips in draws
        ]

    def _decode(
        self, request: Request, tasks: list[dict[str, Any]], outputs: list[Any], rows: range
    ) -> list[dict[str, Any]]:
        """Decodes these rows of the batch in one call, and returns each one's result."""
        part = slice(rows.start, rows.stop)
        location, own_outputs = tasks[rows[0]]["location"], [output[part] for output in outputs]
        fetched = [
            request.fetched.get(_extent(task["location"], task["size_bytes"]), b"")
            if request.fetched
            else b""
            for task in tasks[part]
        ]
        for task, each in zip(tasks[part], fetched, strict=True):
            task["fetched_bytes"] = len(each)
        data = b"".join(fetched) or None
        if self._pool:
            seconds = slow_seconds(sum(task["size_bytes"] for task in tasks[part]))
            try:
                result = self._pool.call(
                    decode_samples,
                    location,
                    tasks[part],
                    data=data,
                    outputs=own_outputs,
                    extra_seconds=seconds,
                )
            except MediaError as error:  # A hang or a crash. Only a file that causes it alone is to blame.
                if len(rows) == 1:
                    return [{"failure": [error.path, error.reason]}]
                return [self._decode(request, tasks, outputs, range(row, row + 1))[0] for row in rows]
            request.stats.add(cpu_seconds=result["cpu_seconds"])
        else:
            result = decode_samples(location, tasks[part], own_outputs, data)
        request.stats.add(bytes_read=result["bytes_read"])
        for stage, seconds in result["stage_seconds"].items():
            request.stats.add_stage(stage, seconds)
        samples: list[dict[str, Any]] = result["samples"]
        return samples

    def _apply_hooks(self, request: Request, clips: Tensor, seed: int) -> Tensor:
        """`clips` is (K, T, 3, H, W)."""
        generator = torch.Generator().manual_seed(int(derive_seeds(seed, "transform")))
        with request.stats.stage("transform"):
            if self._shared_transform:
                clips = self._shared_transform(clips.flatten(0, 1), generator).unflatten(0, (len(clips), -1))
            if self._transform:
                clips = torch.stack([self._transform(clip, generator) for clip in clips])
        return clips


def _extent(location: str, size_bytes: int) -> storage.Extent:
    return storage.Extent(*storage.split_range(location)[:2], size_bytes)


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
