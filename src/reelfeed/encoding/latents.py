"""The field of latents: what the VAE makes of every distinct clip."""

from __future__ import annotations

import abc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from reelfeed import media
from reelfeed.cache import Stored
from reelfeed.cache.keys import Keys
from reelfeed.devices import release_memory
from reelfeed.encoding.decoding import Decoded, PixelField
from reelfeed.encoding.stage import Places, Results, Session
from reelfeed.errors import ReelfeedError
from reelfeed.planning import Plan

if TYPE_CHECKING:
    from torch import Tensor

    from reelfeed.families.runtime.encoders import LatentEncoder

Entry = dict[str, Stored]

_MOST_OPEN_BATCHES = 8
# Past these, a batch keeps the device no busier.
_ACCELERATOR_BATCH_PIXELS = 1 << 23
_CPU_BATCH_PIXELS = 1 << 19


class Latents(PixelField):
    """`latents`, and whatever else the family encodes from pixels, as its spec says."""

    slot = "latents"
    per = "media"
    on_grid: ClassVar[tuple[str, ...]] = ("latents",)
    not_finite = "Its latents are not finite, even in float32. Check the VAE's weights and `cache_dtype`."

    @classmethod
    def count_values(cls, plan: Plan) -> int:
        assert plan.spec is not None
        shapes, counts = plan.count_stored_clips()
        return sum(
            count * sum(map(math.prod, plan.spec.latent_fields(*shape).values()))
            for shape, count in zip(shapes.tolist(), counts.tolist(), strict=True)
        )

    def keys(self) -> Keys:
        table, clips = self.table, self.table.clips
        # Times in lowest terms, so that equal clips get equal keys under any clock. A picture has no pace.
        steps = clips.step_ticks * (clips.valid_frames > 1)
        times = np.stack([clips.start_ticks, steps, np.full(len(steps), table.clock.ticks_per_unit)], axis=1)
        times //= np.gcd.reduce(times, axis=1, keepdims=True)
        counts_frames = table.clock.counts_frames & times[:, :2].any(1)
        shared = self.identify() | {
            "decode_version": media.DECODE_VERSION,
            "background": table.settings.background,
        }
        return self.file_keys(
            shared, table.buckets[table.bucket_ids], clips.valid_frames, times, counts_frames
        )

    def identify(self) -> dict[str, Any]:
        """What the keys cover besides the pixels."""
        return {
            "entry": "latents",
            "encoder": self.session.model.latent_identity(),
            "posterior": self.session.settings.posterior,
        }

    def load_runner(self) -> Runner:
        return _VaeRunner(self.session, int(self.groups.pixels.sum()))

    def read(self, places: Places) -> Results:
        yield from self._encode()
        release_memory(self.session.device)  # Nothing holds the VAE or the pinned frames any more.

    def _encode(self) -> Results:
        import torch

        vae = self.load_runner()
        self.precision, self.seconds = vae.dtype, {"decode": 0.0, "vae": 0.0, "write": 0.0}
        with self.decoded(pin_memory=self.session.device.type == "cuda") as decoded:
            asked_at = time.perf_counter()
            for batch in in_batches(decoded, vae.batch_size):
                began = time.perf_counter()
                self.seconds["decode"] += began - asked_at
                if isinstance(batch, Decoded):
                    yield batch.clip_id, batch.reason
                else:
                    sizes = torch.from_numpy(self.table.boxes(list(batch))[:, [3, 2]])  # height, width
                    entries = vae.encode(list(batch.values()), sizes)
                    self.seconds["vae"] += time.perf_counter() - began
                    yield from zip(batch, (entry or self.not_finite for entry in entries), strict=True)
                asked_at = time.perf_counter()


def in_batches(
    decoded: Iterable[Decoded], batch_size: Callable[[Tensor], int]
) -> Iterator[dict[int, Tensor] | Decoded]:
    """Clips of one shape, by their ids. A clip that failed comes as it is."""
    filling: dict[tuple[int, ...], dict[int, Tensor]] = {}
    for clip in decoded:
        if (pixels := clip.pixels) is None:
            yield clip
            continue
        batch = filling.setdefault(pixels.shape, {})
        batch[clip.clip_id] = pixels
        if len(batch) >= batch_size(pixels):
            yield filling.pop(pixels.shape)
        elif len(filling) > _MOST_OPEN_BATCHES:  # Shapes come in runs, so the oldest has had its turn.
            yield filling.pop(next(iter(filling)))
    yield from filling.values()


class Encoder(Protocol):
    def __call__(self, pixels: Tensor, source_sizes: Tensor, /) -> dict[str, Tensor]: ...

    def shrink(self) -> bool:
        """Uses less memory from now on. False if it cannot."""


class Runner(abc.ABC):
    """Runs an encoder on batches, which it makes smaller when memory runs out."""

    name: str
    """For messages."""
    dtype: object

    def __init__(self, session: Session) -> None:
        self._session, self._device = session, session.device
        self._batch_pixels = _CPU_BATCH_PIXELS if self._device.type == "cpu" else _ACCELERATOR_BATCH_PIXELS

    def batch_size(self, clip: Tensor) -> int:
        return max(1, self._batch_pixels // (clip.numel() // 3))

    @abc.abstractmethod
    def encode(self, clips: Sequence[Tensor], source_sizes: Tensor) -> list[Entry | None]:
        """Entries of clips of one shape (T, 3, H, W); None where values are not finite."""

    def _encode_fitting(
        self,
        encoder: Encoder,
        clips: Sequence[Tensor],
        source_sizes: Tensor,
    ) -> list[Entry | None]:
        import torch

        entries: list[Entry | None] = []
        while len(entries) < len(clips):
            batch = slice(len(entries), len(entries) + self.batch_size(clips[0]))
            try:
                entries += self._encode_batch(encoder, clips[batch], source_sizes[batch])
                continue
            except torch.OutOfMemoryError as error:
                if len(clips[batch]) > 1:
                    self._batch_pixels = len(clips[batch]) * clips[0].numel() // 6
                elif not encoder.shrink():
                    frames, _, height, width = clips[0].shape
                    raise ReelfeedError(
                        f"{self.name} ran out of memory on {self._device} with one clip of {frames} frames "
                        f"at {width}x{height}. Lower `resolution` or `frames`, or free the device."
                    ) from error
            release_memory(self._device)  # Here the traceback no longer holds the activations.
        return entries

    def _encode_batch(
        self, encoder: Encoder, clips: Sequence[Tensor], source_sizes: Tensor
    ) -> list[Entry | None]:
        import torch

        pixels = torch.empty((len(clips), *clips[0].shape), dtype=torch.uint8, device=self._device)
        for row, clip in zip(pixels, clips, strict=True):
            row.copy_(clip, non_blocking=True)
        tensors = {
            name: value.cpu() for name, value in encoder(pixels, source_sizes.to(self._device)).items()
        }
        return [
            self._session.to_stored({name: value[row] for name, value in tensors.items()})
            for row in range(len(clips))
        ]


class _VaeRunner(Runner):
    """It tries again in float32 what comes out non-finite."""

    name = "The VAE"

    def __init__(self, session: Session, total_pixels: int) -> None:
        import torch

        super().__init__(session)
        dtype = getattr(torch, session.settings.vae_dtype) if session.settings.vae_dtype else None
        self._encoder = session.model.latent_encoder(
            self._device, dtype, session.settings.posterior, total_pixels
        )
        self._careful_encoder: LatentEncoder | None = None
        self.dtype = self._encoder.dtype

    def encode(self, clips: Sequence[Tensor], source_sizes: Tensor) -> list[Entry | None]:
        import torch

        entries = self._encode_fitting(self._encoder, clips, source_sizes)
        for place, entry in enumerate(entries):
            if entry is None and self.dtype != torch.float32:
                self._careful_encoder = self._careful_encoder or self._session.model.latent_encoder(
                    self._device, torch.float32, self._session.settings.posterior
                )
                [entries[place]] = self._encode_fitting(
                    self._careful_encoder, [clips[place]], source_sizes[[place]]
                )
        return entries
