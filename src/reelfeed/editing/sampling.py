"""Sampling an edit: the sources are sized as in training, and go before the target in every step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

import reelfeed as rf
from reelfeed.devices import release_memory
from reelfeed.editing.objective import predict_with_sources
from reelfeed.editing.pairing import ASPECT_TOLERANCE
from reelfeed.editing.planning import reference_sizes
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.families.base import Batch
from reelfeed.media import MediaInfo
from reelfeed.training.settings import SampleSettings

Size = tuple[int, int, int]  # frames, height, width


def require_editable(model: Model) -> None:
    if not model.can_pack or model.spec.condition_shapes:
        raise SettingsError(
            f"{model.family} cannot take sources: that needs a text-to-video family that can pack sequences."
        )


def size_of_edit(model: Model, settings: SampleSettings, default: Size) -> Size:
    """The first source's aspect and length, within the area and the length of `default`."""
    return (
        _own_size(model, rf.probe(settings.sample_source[0]), default) if settings.sample_source else default
    )


class Sources:
    """The encoded sources of an output of `size`. `predict` stands in for the model's own."""

    def __init__(self, model: Model, settings: SampleSettings, size: Size, device: torch.device) -> None:
        require_editable(model)
        self._model, self._media = model, []
        encode = model.latent_encoder(device)
        gives_size = not (settings.sample_height or settings.sample_width)
        for number, path in enumerate(settings.sample_source):
            info = rf.probe(path)
            frames, height, width = _own_size(model, info, size)
            is_alike = abs(math.log(info.width / info.height * size[1] / size[2])) <= ASPECT_TOLERANCE
            if (info.kind == "video") == (size[0] > 1) and (is_alike or (gives_size and number == 0)):
                height, width = size[1:]
            if info.kind == "video":
                pixels = rf.read_clip(
                    path, num_frames=frames, fps=model.spec.fps, height=height, width=width
                ).frames
            else:
                pixels = rf.read_image(path, height, width)[None]
            source_size = torch.tensor([[info.height, info.width]], device=device)
            latents = encode(torch.from_numpy(pixels)[None].to(device), source_size)["latents"][0]
            self._media.append(rf.editing.Medium(info.kind, latents))
        del encode
        release_memory(device)

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        """For `noisy` latents (1, C, T, H, W). Guidance drops the text, and keeps the sources."""
        patch = self._model.spec.patch
        target = rf.editing.Medium("video", noisy[0], is_target=True)
        sequence = rf.editing.build_sequence([*self._media, target], 0.0, patch=patch)  # It is noisy already.
        tokens = sequence["noisy_tokens"].to(noisy.dtype)
        predicted = predict_with_sources(self._model, denoiser, tokens, sigma, {**batch, **sequence})
        return _unpatchify(
            predicted[-len(sequence["velocity"]) :], sequence["segment_grids"][-1].tolist(), patch
        )


def _own_size(model: Model, info: MediaInfo, limit: Size) -> Size:
    spec, resolution = model.spec, math.isqrt(limit[1] * limit[2])
    height, width = reference_sizes(
        np.array([[info.height, info.width]]), resolution, spec.pixel_multiple, False
    )[0]
    frames = max(1, min(limit[0], math.ceil(info.duration * (spec.fps or 0))))
    return spec.frames.round_down(frames), int(height), int(width)


def _unpatchify(tokens: Tensor, grid: Sequence[int], patch: Sequence[int]) -> Tensor:
    cells = tokens.view(*grid, -1, *patch).permute(3, 0, 4, 1, 5, 2, 6)
    return cells.reshape(1, -1, *(count * side for count, side in zip(grid, patch, strict=True)))
