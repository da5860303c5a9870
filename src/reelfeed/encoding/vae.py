"""Running the VAE on batches, with retries for a lack of memory and for non-finite results."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from reelfeed.cache import Stored
from reelfeed.devices import release_memory
from reelfeed.encoding.session import Session
from reelfeed.errors import ReelfeedError

if TYPE_CHECKING:
    from reelfeed.families.runtime.encoders import LatentEncoder

Entry = dict[str, Stored]

# Past these, a batch keeps the device no busier.
_ACCELERATOR_BATCH_PIXELS = 1 << 23
_CPU_BATCH_PIXELS = 1 << 19


class VaeRunner:
    def __init__(self, session: Session, total_pixels: int) -> None:
        self._session = session
        self._device = session.device
        dtype = getattr(torch, session.settings.vae_dtype) if session.settings.vae_dtype else None
        self._encoder = session.model.latent_encoder(
            self._device, dtype, session.settings.posterior, total_pixels
        )
        self._careful_encoder: LatentEncoder | None = None
        self.dtype = self._encoder.dtype
        self._batch_pixels = _CPU_BATCH_PIXELS if self._device.type == "cpu" else _ACCELERATOR_BATCH_PIXELS

    def batch_size(self, clip: Tensor) -> int:
        return max(1, self._batch_pixels // (clip.numel() // 3))

    def encode(self, clips: Sequence[Tensor], source_sizes: Tensor) -> list[Entry | None]:
        """Entries of clips of one shape (T, 3, H, W); None where even float32 gives non-finite values."""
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

    def _encode_fitting(
        self, encoder: "LatentEncoder", clips: Sequence[Tensor], source_sizes: Tensor
    ) -> list[Entry | None]:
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
                        f"The VAE ran out of memory on {self._device} with one clip of {frames} frames at "
                        f"{width}x{height}. Lower --resolution or --frames, or free the device."
                    ) from error
            release_memory(self._device)  # Here the traceback no longer holds the activations.
        return entries

    def _encode_batch(
        self, encoder: "LatentEncoder", clips: Sequence[Tensor], source_sizes: Tensor
    ) -> list[Entry | None]:
        pixels = torch.empty((len(clips), *clips[0].shape), dtype=torch.uint8, device=self._device)
        for row, clip in zip(pixels, clips, strict=True):
            row.copy_(clip, non_blocking=True)
        fields = {name: value.cpu() for name, value in encoder(pixels, source_sizes.to(self._device)).items()}
        return [
            self._session.to_stored({name: value[row] for name, value in fields.items()})
            for row in range(len(clips))
        ]
