"""Sampling an edit: the sources are sized as in training, and go before the target in every step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from reelfeed import media
from reelfeed.devices import release_memory
from reelfeed.editing import Medium, build_sequence
from reelfeed.editing.objective import predict_with_sources
from reelfeed.editing.pairing import ASPECT_TOLERANCE
from reelfeed.editing.planning import reference_sizes
from reelfeed.errors import SettingsError
from reelfeed.families import Batch, Model
from reelfeed.patches import unpatchify

Size = tuple[int, int, int]  # frames, height, width


def require_editable(model: Model) -> None:
    if not model.can_pack or model.spec.condition_shapes:
        raise SettingsError(
            f"{model.family} cannot take sources: that needs a text-to-video family that can pack sequences."
        )


class Sources:
    """The encoded sources of an output of `size`. `predict` stands in for the model's own."""

    def __init__(
        self, model: Model, paths: Sequence[str], size: Size, first_gives_size: bool, device: torch.device
    ) -> None:
        require_editable(model)
        self._model, self._media = model, []
        encode = model.latent_encoder(device)
        for number, path in enumerate(paths):
            info = media.probe(path)
            frames, height, width = own_size(model, info, size)
            is_alike = abs(math.log(info.width / info.height * size[1] / size[2])) <= ASPECT_TOLERANCE
            if (info.kind == "video") == (size[0] > 1) and (is_alike or (first_gives_size and number == 0)):
                height, width = size[1:]
            if info.kind == "video":
                pixels = media.read_clip(
                    path, num_frames=frames, fps=model.spec.fps, height=height, width=width
                ).frames
            else:
                pixels = media.read_image(path, height, width)[None]
            source_size = torch.tensor([[info.height, info.width]], device=device)
            latents = encode(torch.from_numpy(pixels)[None].to(device), source_size)["latents"][0]
            self._media.append(Medium(info.kind, latents))
        del encode
        release_memory(device)

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        """For `noisy` latents (1, C, T, H, W). Guidance drops the text, and keeps the sources."""
        patch = self._model.spec.patch
        target = Medium("video", noisy[0], is_target=True)
        sequence = build_sequence([*self._media, target], 0.0, patch=patch)  # It is noisy already.
        tokens = sequence["noisy_tokens"].to(noisy.dtype)
        predicted = predict_with_sources(self._model, denoiser, tokens, sigma, {**batch, **sequence})
        return unpatchify(predicted[None, -len(sequence["velocity"]) :], noisy.shape[2:], patch)


def own_size(model: Model, info: media.MediaInfo, limit: Size) -> Size:
    """A source's aspect and length, within the area and the length of `limit`."""
    spec, resolution = model.spec, math.isqrt(limit[1] * limit[2])
    height, width = reference_sizes(
        np.array([[info.height, info.width]]), resolution, spec.pixel_multiple, False
    )[0]
    frames = max(1, min(limit[0], math.ceil(info.duration * (spec.fps or 0))))
    return spec.frames.round_down(frames), int(height), int(width)
