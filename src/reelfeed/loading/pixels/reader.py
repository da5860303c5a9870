"""The reader behind a loader over plans."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reelfeed import storage
from reelfeed.errors import MediaError, SettingsError
from reelfeed.loading.pixels.crops import draw_boxes, spread_boxes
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
_LEAST_SHARE_USED = 2 / 3  # of a large file's clips, for fetching it whole
_FPS_OF_STILLS = 25  # for the length of their silence, where nothing else gives them a rate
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
    "size_bytes",
)


class _Stack(NamedTuple):
    """The n rows of a batch that have one shape. A sample has K clips, each in V views."""

    rows: list[int]
    pixels: Tensor  # (n, K * V, T, 3, H, W)
    masks: NDArray[np.uint8]  # (n, K * V, 0 or 1, 3, h, w)
    indices: NDArray[np.int64]  # (n, K, T)
    valid: NDArray[np.bool_]  # (n, K, T)
    audio: Tensor | None  # (n, K, 2, S)
    has_audio: NDArray[np.bool_] | None  # (n, K)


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
        num_views: int | None = None,
    ) -> None:
        is_uncropped = settings.crop_scale is None and any(map(_is_whole, datasets))
        if (num_views or 1) > 1 and is_uncropped:
            raise SettingsError(
                "With `short_side`, all of `num_views` would show the whole frame. Give `crop_scale`, or "
                "plan with `height` and `width`."
            )
        stacks = {plan.settings.num_clips for plan in datasets}
        if len(stacks) > 1:
            raise SettingsError(
                f"The plans of a mix differ in `num_clips`: {stacks}. Give them all the same."
            )
        rates = {plan.settings.audio_rate for plan in datasets if plan.settings.audio_rate}
        if len(rates) > 1:
            raise SettingsError(
                f"The plans of a mix differ in `audio_rate`: {sorted(rates)}. Give them all the same."
            )
        self._audio_rate = max(rates, default=0)
        self.pack, self._num_views, views = pack, num_views, num_views or 1
        self.workloads = [
            dataclasses.replace(each, tokens=each.tokens * views, cost=each.cost * views)
            for each in (plan.workload(split) for plan in datasets)
        ]
        self.num_threads = min(usable_cores(), _MOST_DEFAULT_THREADS)
        self._plans = datasets
        self._settings, self._caption_dropout = settings, caption_dropout
        self._shared_transform, self._transform = shared_transform, transform
        self._num_clips = stacks.pop()
        self._plan_settings = [settings_text(plan.settings, plan.sound_rule) for plan in datasets]
        most_pixels = max(int(plan.buckets.prod(1).max(initial=1)) for plan in datasets)
        fitting = _PIXELS_PER_TASK // (most_pixels * (self._num_clips or 1) * views)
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
        files = self._files(request.visits)
        tasks = self._tasks(files, request.visits.seeds)
        rows_by_shape = collections.defaultdict(list)
        for row, file in enumerate(files):
            rows_by_shape[file["shape"]].append(row)
        stacks = [self._allocate(request, files, rows, *shape) for shape, rows in rows_by_shape.items()]
        length = len(request.split_rows(self.samples_per_task)[0])
        parts = [
            _Stack._make(None if column is None else column[start : start + length] for column in stack)
            for stack in stacks
            for start in range(0, len(stack.rows), length)
        ]
        transformed: dict[int, Tensor] = {}
        request.map(lambda part: self._read_part(request, tasks, part, transformed), parts)

        keyed = [self._keys(stack, transformed) for stack in stacks]
        batch = keyed[0]
        if self.pack:
            places = np.argsort([row for stack in stacks for row in stack.rows])
            by_key = {key: [sample for each in keyed for sample in each[key]] for key in batch}
            batch = {key: [samples[place] for place in places] for key, samples in by_key.items()}
        batch["caption"] = choose_captions(
            [file["captions"] for file in files], request.visits.seeds, self._caption_dropout
        )
        batch["source_size"] = torch.tensor([file["picture"][:1:-1] for file in files])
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
        """For each visit, its row of the catalog, its row of `Clips` and what its plan says of it."""
        files: dict[int, dict[str, Any]] = {}
        for dataset in np.unique(visits.dataset_ids).tolist():
            plan, rows = self._plans[dataset], np.flatnonzero(visits.dataset_ids == dataset)
            ids = visits.sample_ids[rows]
            columns = [column.to_pylist() for column in plan.files(ids, *_FILE_COLUMNS).columns]
            clips = np.stack([column[ids] for column in plan.clips[1:]], axis=1).tolist()
            shapes = map(tuple, plan.buckets[plan.bucket_ids[ids]].tolist())
            shared = {"settings": self._plan_settings[dataset], "is_whole": _is_whole(plan)}
            for row, clip, shape, *values in zip(rows.tolist(), clips, shapes, *columns, strict=True):
                files[row] = dict(zip(_FILE_COLUMNS, values, strict=True), clip=clip, shape=shape, **shared)
            is_cropped = plan.has_borders(ids).tolist() if plan.is_cropped else [False] * len(ids)
            for row, picture, flag in zip(rows.tolist(), plan.boxes(ids).tolist(), is_cropped, strict=True):
                files[row].update(picture=picture, is_cropped=flag)
            if self._audio_rate:
                sounds = plan.sounds(ids, self._audio_rate)
                for row, *sound in zip(
                    rows.tolist(), sounds.is_audible.tolist(), sounds.num_samples.tolist(), strict=True
                ):
                    files[row]["sound"] = dict(zip(("is_audible", "num_samples"), sound, strict=True))
        return [files[row] for row in range(len(visits))]

    def _tasks(self, files: list[dict[str, Any]], seeds: NDArray[np.int64]) -> list[dict[str, Any]]:
        """All that is drawn for each visit, in the form that `decode_samples` takes."""
        clip_seeds = count_seeds(derive_seeds(seeds, "clips")[:, None], np.arange(self._num_clips or 1))
        view_seeds = clip_seeds  # (B, K * V)
        if self._num_views:
            view_seeds = count_seeds(clip_seeds[..., None], np.arange(self._num_views)).reshape(
                len(files), -1
            )
        flips, starts = uniform(view_seeds, "flip") < self._settings.flip, uniform(clip_seeds, "clip start")
        draws = zip(files, starts.tolist(), self._boxes(files, view_seeds), flips.tolist(), strict=True)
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
                **file.get("sound", {}),
            }
            for file, own_starts, own_boxes, own_flips in draws
        ]

    def _boxes(self, files: list[dict[str, Any]], view_seeds: NDArray[np.int64]) -> list[Any]:
        """For each file, a box for each view of each clip. None is the centre crop."""
        if self._settings.crop_scale is not None:
            pictures = np.array([file["picture"] for file in files])
            aspects = [file["shape"][2] / file["shape"][1] for file in files]
            boxes = draw_boxes(view_seeds, pictures[:, :1:-1], aspects, self._settings)
            boxes[..., :2] += pictures[:, None, :2]
            return list(boxes.tolist())

        def of_one_clip(file: dict[str, Any]) -> list[Any]:
            left, top, width, height = file["picture"]
            if file["is_whole"]:
                return [file["picture"]]
            if not (self._num_views or file["is_cropped"]):
                return [None]
            boxes = spread_boxes((width, height), file["shape"][:0:-1], self._num_views or 1)
            return [(left + x, top + y, *sides) for x, y, *sides in boxes]

        return [of_one_clip(file) * (self._num_clips or 1) for file in files]

    def _allocate(
        self,
        request: Request,
        files: list[dict[str, Any]],
        rows: list[int],
        frames: int,
        height: int,
        width: int,
    ) -> _Stack:
        clips = (len(rows), self._num_clips or 1)
        views = (len(rows), clips[1] * (self._num_views or 1))
        spec = self._plans[request.visits.dataset_ids[rows[0]]].spec
        cell = spec.space_ratio if spec else 1
        audio = None
        if self._audio_rate:
            longest = max(files[row]["sound"]["num_samples"] for row in rows)
            num_samples = longest or frames * self._audio_rate // _FPS_OF_STILLS
            audio = request.buffers.empty("audio", (*clips, 2, num_samples), torch.float32)
        return _Stack(
            rows,
            request.buffers.empty("pixels", (*views, frames, 3, height, width), torch.uint8),
            np.zeros((*views, int(self._has["mask_location"]), 3, height // cell, width // cell), np.uint8),
            np.zeros((*clips, frames), np.int64),
            np.ones((*clips, frames), bool),
            audio,
            None if audio is None else np.zeros(clips, bool),
        )

    def _read_part(
        self, request: Request, tasks: list[dict[str, Any]], part: _Stack, transformed: dict[int, Tensor]
    ) -> None:
        outputs = [part.pixels.numpy(), part.masks]
        if part.audio is not None:
            outputs.append(part.audio.numpy().view(np.uint8))
        samples = self._decode(request, [tasks[row] for row in part.rows], outputs)
        for place, (row, sample) in enumerate(zip(part.rows, samples, strict=True)):
            if "failure" in sample:
                request.failures[row] = MediaError(*sample["failure"])
                part.pixels[place], part.masks[place] = 0, 255
            elif "indices" in sample:
                part.indices[place], part.valid[place] = sample["indices"], sample["valid"]
            if part.audio is not None and part.has_audio is not None:
                part.has_audio[place] = sample.get("has_audio", False)
                if "has_audio" not in sample:
                    part.audio[place] = 0
            if self._shared_transform or self._transform:
                seed = int(request.visits.seeds[row])
                transformed[row] = self._apply_hooks(request, part.pixels[place], seed)

    def _keys(self, stack: _Stack, transformed: dict[int, Tensor]) -> Batch:
        """The batch keys whose shapes follow the sample's. Clips and views have an axis only if asked for."""
        pixels = torch.stack([transformed[row] for row in stack.rows]) if transformed else stack.pixels
        clips = (len(stack.rows), *filter(None, [self._num_clips]))
        views = (*clips, *filter(None, [self._num_views]))
        keys = {
            "pixels": pixels.reshape(views + pixels.shape[2:]),
            "frame_indices": torch.from_numpy(stack.indices).view(*clips, -1),
            "frame_mask": torch.from_numpy(stack.valid).view(*clips, -1),
        }
        if stack.audio is not None:
            keys["audio"] = stack.audio.view(*clips, 2, -1)
            keys["has_audio"] = torch.from_numpy(stack.has_audio).view(clips)
        if self._has["mask_location"]:
            masks = torch.from_numpy(stack.masks[:, :, :, :1]) / 255
            keys["loss_mask"] = masks.reshape(views + masks.shape[2:])
        return keys

    def _decode(
        self, request: Request, tasks: list[dict[str, Any]], outputs: list[Any]
    ) -> list[dict[str, Any]]:
        """Decodes these samples in one call, and returns each one's result."""
        fetched = [
            request.fetched.get(_extent(task["location"], task["size_bytes"]), b"")
            if request.fetched
            else b""
            for task in tasks
        ]
        for task, each in zip(tasks, fetched, strict=True):
            task["fetched_bytes"] = len(each)
        location, data = tasks[0]["location"], b"".join(fetched) or None
        if self._pool:
            seconds = slow_seconds(sum(task["size_bytes"] for task in tasks))
            try:
                result = self._pool.call(
                    decode_samples, location, tasks, data=data, outputs=outputs, extra_seconds=seconds
                )
            except MediaError as error:  # A hang or a crash. Only a file that causes it alone is to blame.
                if len(tasks) == 1:
                    return [{"failure": [error.path, error.reason]}]
                return [
                    self._decode(request, [task], [output[row : row + 1] for output in outputs])[0]
                    for row, task in enumerate(tasks)
                ]
            request.stats.add(cpu_seconds=result["cpu_seconds"])
        else:
            result = decode_samples(location, tasks, outputs, data)
        request.stats.add(bytes_read=result["bytes_read"])
        for stage, seconds in result["stage_seconds"].items():
            request.stats.add_stage(stage, seconds)
        samples: list[dict[str, Any]] = result["samples"]
        return samples

    def _apply_hooks(self, request: Request, clips: Tensor, seed: int) -> Tensor:
        """`clips` is (K * V, T, 3, H, W)."""
        generator = torch.Generator().manual_seed(int(derive_seeds(seed, "transform")))
        with request.stats.stage("transform"):
            if self._shared_transform:
                clips = self._shared_transform(clips.flatten(0, 1), generator).unflatten(0, (len(clips), -1))
            if self._transform:
                clips = torch.stack([self._transform(clip, generator) for clip in clips])
        return clips


def _is_whole(plan: Plan) -> bool:
    return plan.settings.short_side is not None


def _extent(location: str, size_bytes: int) -> storage.Extent:
    return storage.Extent(*storage.split_range(location)[:2], size_bytes)
