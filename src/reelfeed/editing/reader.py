"""Reading editing samples from a cache. A batch is always one sequence of tokens."""

import itertools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reelfeed.cache import Cache
from reelfeed.editing.cache import EditingIndex, read_script
from reelfeed.editing.messages import Dropout, Medium, draw_dropouts
from reelfeed.editing.planner import MERGE_SIZE, ChatTemplate, build_planner_stream, read_system_prompts
from reelfeed.editing.sequence import Packer
from reelfeed.editing.settings import EditingSettings, StreamSettings
from reelfeed.errors import SettingsError
from reelfeed.loading.buffers import as_bytes
from reelfeed.loading.entries import Part, find_parts
from reelfeed.loading.latents import LatentReader
from reelfeed.loading.reader import Batch, Request, Split, choose_variants
from reelfeed.loading.settings import LatentSettings
from reelfeed.patches import patchify_into
from reelfeed.scheduling import Visits
from reelfeed.settings import warn_of_no_effect

# The slots that make up the two streams. Those of any other field are read as for plain samples.
_STREAM_SLOTS = ("latents", "features", "scripts", "tokenizer")
_ALONG_LAST_AXIS = ("planner_positions", "position_ids")


class Sample(NamedTuple):
    """One visit, after its dropout."""

    task: str
    seed: int
    media: list[Medium]
    stream: dict[str, Tensor]


class EditingReader(LatentReader):
    """For a family that edits images, the samples of a batch have equal layouts, unless `pack` is set."""

    def __init__(
        self,
        datasets: Sequence[Cache],
        split: Split,
        settings: LatentSettings,
        editing: EditingSettings,
        stream: StreamSettings,
        pack: bool = True,
    ) -> None:
        super().__init__(datasets, split, True, settings)
        self._mask_ratio, cap = stream.mask_ratio, editing.max_latent_frames
        self._indexes = [EditingIndex(cache) for cache in datasets]
        self._edits_images = any(index.is_stacked for index in self._indexes)
        self._texts_see_sources = self._indexes[0].texts_see_sources
        self.pack = pack or not self._edits_images
        self._check()
        if self._edits_images:
            unused = sorted(editing.given.keys() - {"image_dropout"})
            warn_of_no_effect(unused, f"for {self._spec.family}, which edits images in its own way")
        self.has_planner = stream.planner_stream and "features" in self._dtypes
        self._rates = (settings.caption_dropout, editing.image_dropout, editing.video_dropout)
        self.workloads = [
            index.workload(split, self._rates, cap, self.has_planner, not self.pack)
            for index in self._indexes
        ]
        self.order_options = {
            "image_dropout": editing.image_dropout,
            "video_dropout": editing.video_dropout,
            "max_latent_frames": cap,
            "planner_stream": self.has_planner,
            "planner_caption_dropout": settings.caption_dropout * self.has_planner,
        }
        self._packer = Packer(
            patch=self._spec.patch,
            posterior="sample" if "latent_std" in self._dtypes else "mode",
            max_latent_frames=cap,
            max_source_id=editing.max_source_id,
            interpolate_source_ids=editing.interpolate_source_ids,
        )
        if stream.system_prompts and all("system_prompts" in index.extras for index in self._indexes):
            raise SettingsError("The cache stores its `system_prompts`. To change them, encode it again.")
        self._templates = [_read_template(index, stream) for index in self._indexes if self.has_planner]

    def read(self, request: Request) -> Batch:
        visits = request.visits
        dropouts = draw_dropouts(visits.seeds, self._rates).tolist()
        samples = request.map(lambda row: self._read_sample(request, row, dropouts[row]), range(len(visits)))
        if padding := -sum(map(self._count_tokens, samples)) % self.settings.pad_multiple:
            samples.append(self._padding_sample(samples[-1], padding))
            request.num_padding_rows = 1
        batch = self._join_samples(request, samples)
        batch["task"] = [sample.task for sample in samples]

        rows, reads = self._find_parts(visits), []
        request.stats.add(bytes_read=sum(part.field.num_bytes for row in rows for part in row.values()))
        for name in dict.fromkeys([*rows[0], *self._dtypes.keys() & {"loss_mask"}]):
            if name in self._packed_fields:
                batch[name] = self._on_primary_targets(request, name, rows, samples, batch["segment_grids"])
            else:
                reads += self._lay_out_stacked(
                    request, batch, name, rows + rows[-1:] * request.num_padding_rows
                )
        request.map(lambda read: read(), reads)
        return batch

    def _find_parts(self, visits: Visits, skip: Container[str] = _STREAM_SLOTS) -> list[dict[str, Part]]:
        rows = find_parts(self.datasets, visits, self.settings.caption_dropout, skip)
        for place, row in enumerate(rows if self._texts_see_sources else ()):
            index, seed = self._indexes[visits.dataset_ids[place]], int(visits.seeds[place])
            dropout = Dropout.draw(seed, *self._rates)
            entry = index.find_source_text(int(visits.sample_ids[place]), seed, dropout)
            row |= {field.name: Part(index.cache, entry, field) for field in index.cache.fields(entry)}
        return rows

    def _find_entries(self, visits: Visits, skip: Container[str] = _STREAM_SLOTS) -> list[set[int]]:
        """Sources that dropout leaves out are among them, since they lie in the same run."""
        found = [{part.entry for part in row.values()} for row in self._find_parts(visits, skip)]
        for entries, dataset_id, sample_id in zip(found, visits.dataset_ids, visits.sample_ids, strict=True):
            for slot in ("latents", "features", "scripts") if self.has_planner else ("latents",):
                entries.update(self.datasets[dataset_id].slots[slot].of(sample_id).tolist())
        return found

    def _read_sample(self, request: Request, row: int, dropout_number: int) -> Sample:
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

        def read_item(place: int) -> Medium | None:
            is_video, is_target = index.is_video[place], bool(index.is_target[place])
            if dropout.drops("video" if is_video else "image", is_target):
                return None
            stored = load("latents", place)
            if index.is_stacked and not is_target and "latent_std" in stored:
                stored["latent_std"].zero_()  # These families know their sources as the posterior's mode.
            fields: dict[str, Any] = {"is_target": is_target, "latent_std": stored.get("latent_std")}
            if self.has_planner:
                t, h, w, _ = (features := load("features", place)["features"]).shape
                fields |= {
                    "features": features.flatten(0, 2),
                    "feature_grid": (t, h * MERGE_SIZE, w * MERGE_SIZE),
                }
            return Medium("video" if is_video else "image", stored["latents"], **fields)

        media = [read_item(place) for place in index.media_of(sample_id)]
        stream = {}
        if self.has_planner:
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
                mask_ratio=self._mask_ratio,
                tokens_per_second=index.extras["tokens_per_second"],
            )
        return Sample(task, seed, [item for item in media if item], stream)

    def _count_tokens(self, sample: Sample) -> int:
        cap = self._packer.max_latent_frames
        cells = sum(item.latents[0, :cap].numel() for item in sample.media if item.latents is not None)
        return cells // math.prod(self._spec.patch)

    def _padding_sample(self, last: Sample, num_tokens: int) -> Sample:
        """A target of zeros, in one row of patches. Its planner stream is empty."""
        pt, ph, pw = self._spec.patch
        zeros = torch.zeros(self._spec.latent_channels, pt, ph, num_tokens * pw)
        stream = last.stream and build_planner_stream([], lambda messages, task: [], task=last.task)
        return Sample(
            last.task, last.seed, [Medium("image", zeros, is_target=True, latent_std=zeros)], stream
        )

    def _join_samples(self, request: Request, samples: list[Sample]) -> Batch:
        media, seeds = [sample.media for sample in samples], [sample.seed for sample in samples]
        batch: Batch = self._packer.pack(media, seeds, self._dtypes["latents"], request.buffers.empty)
        batch["num_tokens"] = batch["cu_seqlens"].diff().long()
        if self.has_planner:
            lengths = torch.tensor([0, *(len(sample.stream["planner_ids"]) for sample in samples)])
            batch |= concatenate([sample.stream for sample in samples])
            batch["planner_cu_seqlens"] = lengths.cumsum(0, dtype=torch.int32)
            batch["num_tokens"] += lengths[1:]
        return batch

    def _on_primary_targets(
        self, request: Request, name: str, rows: list[dict[str, Part]], samples: list[Sample], grids: Tensor
    ) -> Tensor:
        """A tensor on the latents' grid, as tokens. Other segments have zeros, or ones in a loss mask."""
        patch, lengths = self._spec.patch, grids.prod(1).tolist()
        width = (1 if name == "loss_mask" else rows[0][name].field.shape[0]) * math.prod(patch)
        packed = request.buffers.empty(name, (sum(lengths), width), self._dtypes[name])
        segments = packed.fill_(name == "loss_mask").split(lengths)
        starts = itertools.accumulate((len(sample.media) for sample in samples), initial=0)
        for row, start in zip(range(len(rows)), starts, strict=False):
            if name not in rows[row]:  # Its dataset has no masks, though another in the mix has.
                continue
            place = start + [item.is_target for item in samples[row].media].index(True)
            num_frames = int(grids[place, 0]) * patch[0]
            tensor = self._load(request, rows, row, name)[:, :num_frames].expand(-1, num_frames, -1, -1)
            patchify_into(tensor.to(packed.dtype).contiguous(), patch, segments[place])
        return packed


def _read_entry(cache: Cache, entry: int, request: Request) -> dict[str, Tensor]:
    tensors = {}
    for field in cache.fields(entry):
        tensors[field.name] = request.buffers.empty("scratch", field.shape, getattr(torch, field.dtype))
        cache.read_into(entry, field, as_bytes(tensors[field.name][None])[0], request.fetched)
    return tensors


def _read_template(index: EditingIndex, stream: StreamSettings) -> ChatTemplate:
    from tokenizers import Tokenizer

    cache, prompts = index.cache, index.extras.get("system_prompts")
    if prompts is None:
        prompts = read_system_prompts(stream.system_prompts, index.extras["tasks"], warn=True)
    entry = int(cache.slots["tokenizer"].entries[0])
    [field] = cache.fields(entry)
    stored = np.empty(field.num_bytes, np.uint8)
    cache.read_into(entry, field, stored)
    return ChatTemplate(Tokenizer.from_buffer(stored.tobytes()), prompts)


def concatenate(samples: Sequence[dict[str, Tensor]]) -> Batch:
    """End to end. The padding row may have no features, and so none of the right width."""
    return {
        name: torch.cat(
            [each[name] for each in samples if each[name].numel()], -1 if name in _ALONG_LAST_AXIS else 0
        )
        for name in samples[0]
    }
