"""Cached latents, decoded back to pictures."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from reelfeed import families, storage
from reelfeed.cache.dataset import Cache
from reelfeed.errors import SettingsError
from reelfeed.families.sharing import has_vae_of, load_origin

_STRIP_FRAMES = 6


def write_previews(
    cache: Cache, model_name: str | None, output: str, count: int, device: torch.device
) -> Iterator[dict[str, Any]]:
    """Writes a PNG, for a video a film strip, of evenly spaced samples. Yields each one's description."""
    if cache.spec is None:
        raise SettingsError(
            f"{cache!r} holds the outputs of your encoder {cache.provenance['encoder']!r}, which reelfeed "
            "cannot turn back into pictures. Read them with a `Loader`."
        )
    model_name = model_name or cache.provenance.get("model")
    if model_name is None:
        raise SettingsError(f"{cache!r} does not record its model. Name it with `model`.")
    is_own = model_name == cache.provenance.get("model")
    model = load_origin(cache.provenance) if is_own else families.load(model_name)
    if not has_vae_of(model, cache.provenance):
        raise SettingsError(f"{cache!r} was encoded with another VAE than {model_name}'s. Correct `model`.")

    sample_ids = np.unique(np.linspace(0, len(cache) - 1, min(count, len(cache))).astype(np.int64))
    for sample_id, description in zip(sample_ids.tolist(), cache.describe(sample_ids), strict=True):
        for number, entry in enumerate(cache.slots["latents"].of(sample_id).tolist()):
            field = next(field for field in cache.fields(entry) if field.name == "latents")
            data = torch.empty(field.num_bytes, dtype=torch.uint8)
            cache.read_into(entry, field, data.numpy())
            latents = data.view(getattr(torch, field.dtype)).view(1, *field.shape)
            frames = model.decode(latents.to(device, torch.float32))[0].cpu().numpy()  # (T, 3, H, W)
            shown = frames[np.unique(np.linspace(0, len(frames) - 1, _STRIP_FRAMES).astype(int))]

            png = io.BytesIO()
            Image.fromarray(np.concatenate(shown, axis=2).transpose(1, 2, 0)).save(png, "PNG")
            picture = storage.join(output, f"{sample_id:06d}{f'-{number}' if number else ''}.png")
            storage.write_bytes(picture, [png.getvalue()])
            yield {"sample_id": sample_id, "picture": picture, **description}
