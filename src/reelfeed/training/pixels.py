"""Training without a cache: each batch of pixels and captions is encoded as it arrives."""

import torch

from reelfeed.diffusion.noise import draw_noise
from reelfeed.encoding import EncodeSettings
from reelfeed.families import Batch, Model
from reelfeed.scheduling import derive_seeds


class BatchEncoder:
    """Gives a plan's batch the keys of a cache's. The VAE and the text encoder stay on the device."""

    def __init__(self, model: Model, settings: EncodeSettings, device: torch.device) -> None:
        vae_dtype = getattr(torch, settings.vae_dtype) if settings.vae_dtype else None
        self._encode_pixels = model.latent_encoder(device, vae_dtype, settings.posterior)
        self._encode_captions = model.text_encoder(device)
        self._spec, self._device = model.spec, device

    def __call__(self, batch: Batch) -> Batch:
        fields = self._encode_pixels(batch["pixels"], batch["source_size"])
        if (spread := fields.pop("latent_std", None)) is not None:
            seeds = derive_seeds(batch["seed"].numpy(), "posterior")
            noise = torch.stack(draw_noise(seeds, [spread.shape[1:]] * len(spread), spread.device))
            fields["latents"] = fields["latents"] + spread * noise
        fields |= self._spec.pad_texts(self._encode_captions(batch["caption"]))
        return {**batch, **{name: value.to(self._device) for name, value in fields.items()}}
