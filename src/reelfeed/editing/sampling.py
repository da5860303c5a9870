"""Sampling an edit: the sources are sized as in training, and join the target in every step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reelfeed import media
from reelfeed.devices import release_memory
from reelfeed.editing import Medium, build_sequence
from reelfeed.editing.checks import require_editable
from reelfeed.editing.objective import predict_with_sources
from reelfeed.editing.pairing import ASPECT_TOLERANCE
from reelfeed.editing.planning import reference_sizes
from reelfeed.errors import SettingsError
from reelfeed.families import Batch, Model
from reelfeed.patches import unpatchify
from reelfeed.planning.settings import MAX_SIDE_PIXELS

Size = tuple[int, int, int]  # frames, height, width


def probe_sources(model: Model, paths: Sequence[str]) -> list[media.MediaInfo]:
    """Refuses sources that the model cannot take, and none if it needs some."""
    if model.text_tokens_per_source and not paths:
        raise SettingsError(f"{model.family} edits an image. Name one with `sample_source`.")
    infos = [media.probe(path) for path in paths]
    for path, info in zip(paths, infos, strict=True):
        require_editable(model)
        if model.takes_sources and info.kind == "video":
            raise SettingsError(
                f"`sample_source` names the video {path}, and {model.family} takes only images. Save one "
                "frame as an image."
            )
    return infos


class Sources:
    """The encoded sources of an output of `size`. `predict` stands in for the model's own.

    `trained` has the options of the run whose weights are sampled, if there is one.
    """

    def __init__(
        self,
        model: Model,
        paths: Sequence[str],
        size: Size,
        first_gives_size: bool,
        device: torch.device,
        trained: Mapping[str, Any] | None = None,
    ) -> None:
        infos, trained = probe_sources(model, paths), trained or {}
        self._model, self._media = model, []
        self.seen_by_text: list[Tensor] = []  # uint8 (3, H, W)
        aspect = size[2] / size[1]
        if first_gives_size and model.takes_sources:  # As in a plan, files are compared before any rounding.
            aspect = infos[0].width / infos[0].height
        encode = model.latent_encoder(device)
        for number, (path, info) in enumerate(zip(paths, infos, strict=True)):
            frames, height, width = own_size(model, info, size, trained if model.takes_sources else None)
            is_alike = abs(math.log(info.width / info.height / aspect)) <= ASPECT_TOLERANCE
            if (info.kind == "video") == (size[0] > 1) and (is_alike or (first_gives_size and number == 0)):
                height, width = size[1:]
            if info.kind == "video":
                pixels = media.read_clip(
                    path, num_frames=frames, fps=model.spec.fps, height=height, width=width
                ).frames
            else:
                pixels = media.read_image(path, height, width)[None]
            if model.text_tokens_per_source:
                self.seen_by_text.append(torch.from_numpy(pixels[0]))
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


def own_size(
    model: Model, info: media.MediaInfo, limit: Size, trained: Mapping[str, Any] | None = None
) -> Size:
    """A source's aspect and length, within those of `limit`, or at the size that a run gave references."""
    spec, trained = model.spec, trained or {}
    resolution = trained.get("reference_resolution") or math.isqrt(limit[1] * limit[2])
    upscale = bool(trained.get("upscale")) and resolution < MAX_SIDE_PIXELS
    multiple = trained.get("pixel_multiple") or spec.pixel_multiple
    height, width = reference_sizes(np.array([[info.height, info.width]]), resolution, multiple, upscale)[0]
    frames = max(1, min(limit[0], math.ceil(info.duration * (spec.fps or 0))))
    return spec.frames.round_down(frames), int(height), int(width)
