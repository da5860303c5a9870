"""Reading samples of several media from a cache, always packed."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reelfeed.cache import Cache
from reelfeed.compat.bernini.keys import bernini_keys
from reelfeed.editing import ChatTemplate, build_planner_stream, build_sequence, draw_sigma
from reelfeed.editing.index import ContextIndex
from reelfeed.editing.layout import read_script
from reelfeed.editing.messages import Dropout, Medium, draw_dropouts
from reelfeed.editing.segments import Packer
from reelfeed.editing.settings import EditingSettings, StreamSettings
from reelfeed.editing.template import MERGE_SIZE
from reelfeed.errors import SettingsError
from reelfeed.loading.buffers import as_bytes
from reelfeed.loading.entries import Part, choose_texts, choose_variants
from reelfeed.loading.latents import LatentReader
from reelfeed.loading.reader import Batch, Request, Split
from reelfeed.patches import patchify_into
from reelfeed.scheduling import derive_seeds

_OWN_NAMES = tuple(
    field.name for cls in (EditingSettings, StreamSettings) for field in dataclasses.fields(cls)
)
_ALONG_LAST_AXIS = ("planner_positions", "position_ids")


class _Sample(NamedTuple):
    """One visit, after its dropout."""

    task: str
    seed: int
    media: list[Medium]
    stream: dict[str, Tensor]
    loss_mask: Tensor | None


class EditingReader(LatentReader):
    option_names = (*LatentReader.option_names, *_OWN_NAMES)

    def __init__(self, datasets: Sequence[Cache], split: Split, pack: bool, **options: Any) -> None:
        self._context, self._stream = (
            _pop_settings(EditingSettings, options),
            _pop_settings(StreamSettings, options),
        )
        super().__init__(datasets, split, True, **options)
        self._indexes = [ContextIndex(cache) for cache in datasets]
        self._has_planner = self._stream.planner_stream and "features" in self._dtypes
        self._rates = (
            self.settings.caption_dropout,
            self._context.image_dropout,
            self._context.video_dropout,
        )
        cap = self._context.max_latent_frames
        self.workloads = [
            index.workload(split, self._rates, cap, self._has_planner) for index in self._indexes
        ]
        self.order_options = {
            "image_dropout": self._context.image_dropout,
            "video_dropout": self._context.video_dropout,
            "max_latent_frames": cap,
            "planner_stream": self._has_planner,
            "planner_caption_dropout": self.settings.caption_dropout * self._has_planner,
        }
        self._packing: dict[str, Any] = {
            "patch": self._spec.patch,
            "posterior": "sample" if "latent_std" in self._dtypes else "mode",
            "max_latent_frames": cap,
            "max_source_id": self._context.max_source_id,
            "interpolate_source_ids": self._context.interpolate_source_ids,
        }
        if self._stream.keys == "bernini" and "loss_mask" in self._dtypes:
            raise SettingsError("Bernini's keys have no place for loss masks. Encode the data without masks.")
        self._templates = [_read_template(cache) for cache in datasets if self._has_planner]

    def read(self, request: Request) -> Batch:
        visits = request.visits
        dropouts = draw_dropouts(visits.seeds, self._rates).tolist()
        samples = request.map(lambda row: self._read_sample(request, row, dropouts[row]), range(len(visits)))
        if padding := -sum(map(self._count_tokens, samples)) % self.settings.pad_multiple:
            samples.append(self._padding(samples[-1], padding))
            request.num_padding_rows = 1
        batch = (
            self._as_bernini(samples) if self._stream.keys == "bernini" else self._as_packed(request, samples)
        )
        batch["task"] = [sample.task for sample in samples]

        texts = [self._text_parts(request, row) for row in range(len(visits))]
        texts += texts[-1:] * request.num_padding_rows
        reads = [read for name in texts[0] for read in self._lay_out_stacked(request, batch, name, texts)]
        request.map(lambda read: read(), reads)
        return batch

    def _read_sample(self, request: Request, row: int, dropout_number: int) -> _Sample:
        visit = request.visits[row : row + 1]
        dataset_id, sample_id, seed = (
            int(each[0]) for each in (visit.dataset_ids, visit.sample_ids, visit.seeds)
        )
        index, dropout = self._indexes[dataset_id], Dropout.numbered(dropout_number)
        cache, task = index.cache, index.task(sample_id)

        def load(slot: str, place: int) -> dict[str, Tensor]:
            tensors = _read_entry(cache, int(cache.slots[slot].entries[place]), request)
            request.stats.add(bytes_read=sum(tensor.nbytes for tensor in tensors.values()))
            return tensors

        def read_medium(place: int) -> Medium | None:
            is_video, is_target = index.is_video[place], bool(index.is_target[place])
            if dropout.drops("video" if is_video else "image", is_target):
                return None
            stored = load("latents", place)
            fields: dict[str, Any] = {"is_target": is_target, "latent_std": stored.get("latent_std")}
            if self._has_planner:
                t, h, w, _ = (features := load("features", place)["features"]).shape
                fields |= {
                    "features": features.flatten(0, 2),
                    "feature_grid": (t, h * MERGE_SIZE, w * MERGE_SIZE),
                }
            return Medium("video" if is_video else "image", stored["latents"], **fields)

        media = [read_medium(place) for place in index.media_of(sample_id)]
        stream = {}
        if self._has_planner:
            scripts = cache.slots["scripts"]
            place = scripts.start(visit.sample_ids) + choose_variants(
                visit.seeds, scripts.count(visit.sample_ids)
            )
            stream = build_planner_stream(
                read_script(load("scripts", place[0])["script"].numpy().tobytes(), media),
                self._templates[dataset_id],
                task=task,
                seed=seed,
                dropout=dropout,
                mask_ratio=self._stream.mask_ratio,
                tokens_per_second=cache.extras["context"]["tokens_per_second"],
            )
        loss_mask = load("masks", sample_id)["loss_mask"] if "masks" in cache.slots else None
        return _Sample(task, seed, [medium for medium in media if medium], stream, loss_mask)

    def _text_parts(self, request: Request, row: int) -> dict[str, Part]:
        visit = request.visits[row : row + 1]
        cache = self._indexes[visit.dataset_ids[0]].cache
        entry = int(choose_texts(cache, visit.sample_ids, visit.seeds, self.settings.caption_dropout)[0])
        request.stats.add(bytes_read=sum(field.num_bytes for field in cache.fields(entry)))
        return {field.name: Part(cache, entry, field) for field in cache.fields(entry)}

    def _count_tokens(self, sample: _Sample) -> int:
        cap = self._context.max_latent_frames
        cells = sum(medium.latents[0, :cap].numel() for medium in sample.media if medium.latents is not None)
        return cells // math.prod(self._spec.patch)

    def _padding(self, last: _Sample, num_tokens: int) -> _Sample:
        """A target of zeros, in one row of patches. Its planner stream is empty."""
        pt, ph, pw = self._spec.patch
        zeros = torch.zeros(self._spec.latent_channels, pt, ph, num_tokens * pw)
        stream = last.stream and build_planner_stream([], lambda messages, task: [], task=last.task)
        return _Sample(
            last.task, last.seed, [Medium("image", zeros, is_target=True, latent_std=zeros)], stream, None
        )

    def _as_packed(self, request: Request, samples: list[_Sample]) -> Batch:
        media, seeds = [sample.media for sample in samples], [sample.seed for sample in samples]
        batch: Batch = Packer(**self._packing).pack(
            media, seeds, self._dtypes["latents"], request.buffers.empty
        )
        batch["num_tokens"] = batch["cu_seqlens"].diff().long()
        if self._has_planner:
            lengths = torch.tensor([0, *(len(sample.stream["planner_ids"]) for sample in samples)])
            batch |= _join([sample.stream for sample in samples])
            batch["planner_cu_seqlens"] = lengths.cumsum(0, dtype=torch.int32)
            batch["num_tokens"] += lengths[1:]
        if "loss_mask" in self._dtypes:
            batch["loss_mask"] = self._loss_mask(request, batch, samples)
        return batch

    def _loss_mask(self, request: Request, batch: Batch, samples: list[_Sample]) -> Tensor:
        """(N, patch cells): each sample's mask on its first target, and ones elsewhere."""
        patch, grids = self._spec.patch, batch["segment_grids"]
        mask = request.buffers.empty(
            "loss_mask", (len(batch["tokens"]), math.prod(patch)), self._dtypes["loss_mask"]
        )
        segments = mask.fill_(1).split(grids.prod(1).tolist())
        starts = itertools.accumulate((len(sample.media) for sample in samples), initial=0)
        for start, sample in zip(starts, samples, strict=False):
            if sample.loss_mask is not None:
                place = start + [medium.is_target for medium in sample.media].index(True)
                frames = sample.loss_mask.to(mask.dtype).expand(-1, int(grids[place, 0]) * patch[0], -1, -1)
                patchify_into(frames.contiguous(), patch, segments[place])
        return mask

    def _as_bernini(self, samples: list[_Sample]) -> Batch:
        converted, boundary = [], self._stream.expert_boundary
        for sample in samples:
            is_video = any(medium.is_target and medium.kind == "video" for medium in sample.media)
            draw = functools.partial(draw_sigma, task=sample.task, is_video=is_video)
            sigma = draw(sample.seed, low=boundary or 0)
            sigma_low = boundary and draw(int(derive_seeds(sample.seed, "low")), high=boundary)
            sequence = build_sequence(
                sample.media, sigma, seed=sample.seed, sigma_low=sigma_low, **self._packing
            )
            converted.append(
                bernini_keys(sequence | sample.stream, patch=self._spec.patch, head_dim=self._stream.head_dim)
            )
        # Joined, the masks would grow with the square of the whole pack.
        masks = [keys.pop("attention_mask_4d") for keys in converted if self._has_planner]
        return _join(converted) | ({"attention_mask_4d": masks} if masks else {})


def _pop_settings(cls: Any, options: dict[str, Any]) -> Any:
    return cls(
        **{field.name: options.pop(field.name) for field in dataclasses.fields(cls) if field.name in options}
    )


def _read_entry(cache: Cache, entry: int, request: Request) -> dict[str, Tensor]:
    tensors = {}
    for field in cache.fields(entry):
        tensors[field.name] = request.buffers.empty("scratch", field.shape, getattr(torch, field.dtype))
        cache.read_into(entry, field, as_bytes(tensors[field.name][None])[0])
    return tensors


def _read_template(cache: Cache) -> ChatTemplate:
    from tokenizers import Tokenizer

    entry = int(cache.slots["tokenizer"].entries[0])
    [field] = cache.fields(entry)
    stored = np.empty(field.num_bytes, np.uint8)
    cache.read_into(entry, field, stored)
    return ChatTemplate(Tokenizer.from_buffer(stored.tobytes()))


def _join(samples: Sequence[dict[str, Tensor]]) -> Batch:
    """End to end. The padding row may have no features, and so none of the right width."""
    return {
        name: torch.cat(
            [each[name] for each in samples if each[name].numel()], -1 if name in _ALONG_LAST_AXIS else 0
        )
        for name in samples[0]
    }
