"""Reading encoded samples, from a cache or synthetic, straight into the batch."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Container, Sequence

import numpy as np
import torch

from reelfeed.cache import Cache
from reelfeed.cache.manifest import ALWAYS_ON_GRID
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families import ModelSpec, TextPadding
from reelfeed.loading.buffers import as_bytes
from reelfeed.loading.entries import NOT_STORED, Encoded, Part, find_parts, survey_fields, whole_mask
from reelfeed.loading.reader import Batch, Reader, Request, Split
from reelfeed.loading.settings import LatentSettings
from reelfeed.patches import Grid, describe_sequence, patchify_into
from reelfeed.scheduling import Visits, derive_seeds
from reelfeed.storage import Extent

_REMOTE_THREADS = 32
_SAME_IN_A_MIX = ("latent_channels", "space_ratio", "frames", "patch", "text_shapes", "text_padding", "audio")

# Reads one tensor of one sample into its place in the batch.
_Task = Callable[[], None]


class LatentReader(Reader):
    """It knows no field by name but the latents: a batch has whatever tensors the samples' entries hold."""

    def __init__(
        self, datasets: Sequence[Encoded], split: Split, pack: bool, settings: LatentSettings
    ) -> None:
        self.settings, self.pack = settings, pack
        self.workloads = [dataset.workload(split) for dataset in datasets]
        self.num_threads = _REMOTE_THREADS if any(dataset.is_remote for dataset in datasets) else 0
        self.datasets, spec = datasets, datasets[0].spec
        self.text_multiples: dict[str, int] = {}  # by field: what its padded length must divide by
        self._check()
        self._dtypes = survey_fields(datasets)
        # Without a spec, the tensors are a user's encoder's, and no name has a meaning here.
        self._padding_rules = dict(spec.text_padding) if spec else {}
        if spec and spec.audio:  # Clips of one bucket differ in seconds if they differ in frame rate.
            self._padding_rules["audio_latents"] = TextPadding(None, "audio_mask")
        self._has_spread = spec is not None and "latent_std" in self._dtypes
        self._has_frame_mask = any(dataset.valid_frames is not None for dataset in datasets)
        on_grid = ALWAYS_ON_GRID.union(
            (name for name, shape in (spec.condition_shapes if spec else {}).items() if shape is None),
            *(cache.extras.get("on_grid", ()) for cache in datasets if isinstance(cache, Cache)),
        )
        self._packed_fields = on_grid if pack else frozenset()

    @property
    def _spec(self) -> ModelSpec:
        """For packing, which only a model's latents allow."""
        spec = self.datasets[0].spec
        assert spec is not None
        return spec

    def read(self, request: Request) -> Batch:
        visits, batch, tasks = request.visits, Batch(), list[_Task]()
        rows = find_parts(self.datasets, visits, self.settings.caption_dropout)
        request.stats.add(bytes_read=sum(part.field.num_bytes for row in rows for part in row.values()))
        if "loss_mask" in self._dtypes:
            rows = [
                row if "loss_mask" in row else row | {"loss_mask": whole_mask(row["latents"])} for row in rows
            ]

        grids: list[Grid] = []
        if self.pack:
            grids = [self._grid(row["latents"]) for row in rows]
            if padding := -sum(map(math.prod, grids)) % self.settings.pad_multiple:
                # The filler that pads has zeros for tokens, and the last sample's text.
                grids.append((1, 1, padding))
                request.num_padding_rows = 1
                visits = visits[np.r_[: len(visits), -1]]
            positions = request.buffers.empty("positions", (sum(map(math.prod, grids)), 3), torch.int64)
            batch |= describe_sequence(grids, positions)

        for name in self._dtypes:
            if name in self._packed_fields:
                tasks += self._lay_out_packed(request, batch, name, rows, grids)
            elif not (name == "latent_std" and self._has_spread):
                tasks += self._lay_out_stacked(
                    request, batch, name, rows + rows[-1:] * request.num_padding_rows
                )
        request.map(operator.call, tasks)
        if self._has_frame_mask:
            batch["frame_mask"] = self._frame_mask(visits)
        return batch

    def find_extents(self, visits: Visits) -> list[list[Extent]]:
        return [
            [extent for entry in entries for extent in cache.find_extents(entry)]
            if isinstance(cache, Cache)
            else []
            for cache, entries in zip(
                map(self.datasets.__getitem__, visits.dataset_ids), self._find_entries(visits), strict=True
            )
        ]

    def _find_entries(self, visits: Visits, skip: Container[str] = ()) -> list[set[int]]:
        rows = find_parts(self.datasets, visits, self.settings.caption_dropout, skip)
        return [{part.entry for part in row.values()} for row in rows]

    def _lay_out_stacked(
        self, request: Request, batch: Batch, name: str, rows: list[dict[str, Part]]
    ) -> list[_Task]:
        parts, dtype = [row[name] for row in rows], self._dtypes[name]
        padding, shape = self._padding_rules.get(name), parts[0].field.shape
        fixed_axes = slice(1 if padding else 0, None)
        for index, part in enumerate(parts):
            if part.field.shape[fixed_axes] != shape[fixed_axes]:
                raise self._unstackable(request.visits[np.array([0, index])], parts[0], part)
        if padding:
            lengths = [part.field.shape[0] for part in parts]
            length = padding.padded_length(lengths)
            shape = (length + -length % self.text_multiples.get(name, 1), *shape[1:])
            if padding.mask:
                batch[padding.mask] = padding._replace(length=shape[0]).token_mask(lengths)

        is_long = bool(padding and padding.length)
        stacked = batch[name] = request.buffers.empty(name, (len(rows), *shape), dtype, padded=is_long)
        memory, stored_dtype = as_bytes(stacked), str(dtype).removeprefix("torch.")
        is_drawn = name == "latents" and self._has_spread

        def convert(index: int) -> None:
            values = self._load(request, rows, index, name).view(-1)
            stacked[index].view(-1)[: len(values)] = values

        # Each read empties the CPU's cache, which slows the Python after it. So all else is done first.
        tasks, paddings = list[_Task](), []
        for index, (dataset, entry, field) in enumerate(parts):
            num_bytes = math.prod(field.shape) * dtype.itemsize
            if field.dtype == stored_dtype and not is_drawn and entry != NOT_STORED:
                place = memory[index, :num_bytes]
                tasks.append(functools.partial(dataset.read_into, entry, field, place, request.fetched))
            else:
                tasks.append(functools.partial(convert, index))
            if padding:
                paddings.append(memory[index, num_bytes:])
        for each in paddings:
            request.buffers.clear(each)
        return tasks

    def _lay_out_packed(
        self, request: Request, batch: Batch, name: str, rows: list[dict[str, Part]], grids: list[Grid]
    ) -> list[_Task]:
        bounds, patch = [0, *itertools.accumulate(map(math.prod, grids))], self._spec.patch
        width = rows[0][name].field.shape[0] * math.prod(patch)
        key = "tokens" if name == "latents" else name
        packed = batch[key] = request.buffers.empty(key, (bounds[-1], width), self._dtypes[name])
        packed[bounds[len(rows)] :] = 0

        def read(index: int) -> None:
            # A tensor with one frame, such as a loss mask, holds for all.
            tensor = self._load(request, rows, index, name).expand(-1, grids[index][0] * patch[0], -1, -1)
            patchify_into(
                tensor.to(packed.dtype).contiguous(), patch, packed[bounds[index] : bounds[index + 1]]
            )

        return [functools.partial(read, index) for index in range(len(rows))]

    def _load(self, request: Request, rows: list[dict[str, Part]], index: int, name: str) -> torch.Tensor:
        """A tensor on its own. Latents that have a spread are drawn from it."""
        dataset, entry, field = rows[index][name]
        tensor = request.buffers.empty("scratch", field.shape, getattr(torch, field.dtype))
        if entry == NOT_STORED:
            return tensor.fill_(1)
        if field.num_bytes:
            dataset.read_into(entry, field, as_bytes(tensor[None])[0], request.fetched)
        if name != "latents" or not self._has_spread:
            return tensor
        generator = torch.Generator().manual_seed(int(derive_seeds(request.visits.seeds[index], "posterior")))
        noise = request.buffers.empty("noise", field.shape, torch.float32).normal_(generator=generator)
        return noise.mul_(self._load(request, rows, index, "latent_std")).add_(tensor)

    def _grid(self, latents: Part) -> Grid:
        (_, t, h, w), (pt, ph, pw) = latents.field.shape, self._spec.patch
        return t // pt, h // ph, w // pw

    def _frame_mask(self, visits: Visits) -> torch.Tensor:
        frames, valid = [], []
        for dataset_id, sample_id in zip(visits.dataset_ids, visits.sample_ids, strict=True):
            dataset = self.datasets[dataset_id]
            frames.append(int(dataset.buckets[dataset.bucket_ids[sample_id], 0]))
            valid.append(frames[-1] if dataset.valid_frames is None else int(dataset.valid_frames[sample_id]))
        return torch.arange(max(frames)) < torch.tensor(valid)[:, None]

    def _check(self) -> None:
        if self.settings.pad_multiple > 1 and not self.pack:
            raise SettingsError("`pad_multiple` pads a packed sequence. Turn `pack` on, or leave it out.")
        caches = [dataset for dataset in self.datasets if isinstance(dataset, Cache)]
        if own := [cache for cache in caches if cache.spec is None]:
            self._check_own(own[0])
            return
        for key, encoder in (("latent_identity", "VAEs"), ("text_identity", "text encoders")):
            by_identity = {cache.provenance[key]: cache for cache in caches if cache.provenance.get(key)}
            if len(by_identity) > 1:
                first, second, *_ = by_identity.values()
                raise SettingsError(
                    f"{first!r} and {second!r} come from different {encoder}. "
                    "Encode both with the same model."
                )
        for dataset in self.datasets:
            assert dataset.spec is not None
            if any(getattr(dataset.spec, name) != getattr(self._spec, name) for name in _SAME_IN_A_MIX):
                raise SettingsError(
                    f"{self.datasets[0]!r} is encoded for {self._spec.family}, and {dataset!r} for a "
                    f"{dataset.spec.family} model of other dimensions. Encode both with the same model."
                )
            if self.settings.caption_dropout and dataset.empty_text is None:
                raise SettingsError(
                    f"`caption_dropout` needs the empty caption, which {dataset!r} does not hold. "
                    "Encode the data with `reelfeed encode`, or leave `caption_dropout` out."
                )

    def _check_own(self, cache: Cache) -> None:
        identity = cache.provenance["encoder"]
        for other in self.datasets:
            if not isinstance(other, Cache) or other.provenance.get("encoder") != identity:
                raise SettingsError(
                    f"{cache!r} holds the outputs of your encoder {identity!r}, and {other!r} does not. "
                    "Encode both with the same `encoder` and `identity`."
                )
        for option, is_given in (("pack", self.pack), ("caption_dropout", self.settings.caption_dropout)):
            if is_given:
                raise SettingsError(
                    f"`{option}` is for a model's latents and texts, and {cache!r} holds the outputs of your "
                    f"encoder {identity!r}. Leave it out."
                )

    def _unstackable(self, visits: Visits, first: Part, second: Part) -> ReelfeedError:
        paths = [
            part.dataset.describe([visits.sample_ids[row]])[0]["path"]
            for row, part in enumerate((first, second))
        ]
        return ReelfeedError(
            f"The field {first.field.name!r} has shape {first.field.shape} for {paths[0]} and "
            f"{second.field.shape} for {paths[1]}, so they cannot share a batch. "
            "Encode both with the same model and options."
        )
