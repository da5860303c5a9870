"""Images and videos from prompts: during training, and for `reelfeed sample`."""

import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange, Colorspace
from numpy.typing import NDArray
from PIL import Image
from torch import nn

import reelfeed as rf
from reelfeed import storage
from reelfeed.denoisers.precision import autocast
from reelfeed.devices import release_memory
from reelfeed.editing.sampling import Size, Sources, own_size, probe_sources
from reelfeed.encoding.long_captions import warn_of_long_prompts
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.generation.prompts import is_guided, read_prompts, takes_image
from reelfeed.generation.settings import SampleSettings
from reelfeed.settings import warn_of_unused

_BT709 = 1  # FFmpeg's number for its matrix, primaries and transfer alike


class Request(NamedTuple):
    """One sample to generate."""

    prompt: str
    settings: SampleSettings
    size: Size
    image: torch.Tensor | None  # the first frame

    @property
    def suffix(self) -> str:
        return ".png" if self.size[0] == 1 else ".mp4"


class PromptSampler:
    """Made before a denoiser is loaded: it is done with the text encoder by then."""

    def __init__(
        self, model: Model, requests: Sequence[Request], device: torch.device, trained: Mapping[str, Any]
    ) -> None:
        """`trained` has the run's options, by which sources are sized."""
        self.model, self.requests, self._device = model, requests, device
        paths = requests[0].settings.sample_source
        self.packs = bool(paths) and not model.takes_sources  # Its denoisers must be ready for that.
        self._predicts: dict[Size, Callable[..., torch.Tensor]] = {}
        seen: dict[Size, list[torch.Tensor]] = {}  # by the text encoder
        for _, settings, size, _ in requests if paths else ():
            if size not in self._predicts:
                first_gives_size = not (settings.sample_height or settings.sample_width)
                sources = Sources(model, paths, size, first_gives_size, device, trained)
                self._predicts[size], seen[size] = sources.predict, sources.seen_by_text
        encode = model.text_encoder(device)
        texts = dict.fromkeys(
            (text, each.size) for each in requests for text in (each.settings.negative_prompt, each.prompt)
        )
        warn_of_long_prompts(model, dict.fromkeys(text for text, _ in texts))
        self._texts = {(text, size): encode([text], seen.get(size, ()))[0] for text, size in texts}
        del encode
        release_memory(device)

    def generate(
        self, denoisers: Mapping[str, Callable[..., Any]], dtype: torch.dtype
    ) -> Iterator[torch.Tensor]:
        """The latents of each request. Ranks that share a denoiser all make this call."""
        for prompt, settings, (frames, height, width), image in self.requests:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                latents = self.model.sample(
                    {name: _Autocast(denoiser, self._device, dtype) for name, denoiser in denoisers.items()},
                    self._texts[prompt, (frames, height, width)],
                    self._texts[settings.negative_prompt, (frames, height, width)],
                    frames=frames,
                    height=height,
                    width=width,
                    device=self._device,
                    dtype=dtype,
                    image=image,
                    steps=settings.sample_steps,
                    guidance=settings.sample_guidance,
                    seed=settings.sample_seed,
                    predict=self._predicts.get((frames, height, width)),
                )
            yield latents

    def write(self, latents: torch.Tensor, path: Path) -> None:
        frames = self.model.decode(latents)[0].permute(0, 2, 3, 1).contiguous().cpu().numpy()  # (T, H, W, 3)
        release_memory(self._device)
        file = io.BytesIO()
        if len(frames) == 1:
            Image.fromarray(frames[0]).save(file, "PNG")
        else:
            write_video(file, frames, self.model.spec.fps)
        storage.write_bytes(str(path), [file.getbuffer()])


class _Autocast(nn.Module):
    """Autocast around the denoiser alone, so that the sampler's own sums stay in fp32."""

    def __init__(self, denoiser: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.denoiser, self._device, self._dtype = denoiser, device, dtype

    def forward(self, *args: object, **kwargs: object) -> object:
        with autocast(self._device, self._dtype):
            return self.denoiser(*args, **kwargs)


def read_requests(model: Model, settings: SampleSettings, default_size: Size) -> list[Request]:
    """It checks all that needs no weights."""
    if settings.sample_image and not takes_image(model):
        raise SettingsError(
            f"{model.family} cannot start from an image. Leave `sample_image` out, or take it back with an "
            "empty text if the run remembers it."
        )
    prompts = read_prompts(model, settings)
    facts = ({"own_options": own, "is_guided": is_guided(model, each)} for _, each, own in prompts)
    warn_of_unused([settings], *facts)
    if sources := probe_sources(model, settings.sample_source):
        default_size = own_size(model, sources[0], default_size)

    @functools.cache
    def read_image(path: str, height: int, width: int) -> torch.Tensor:
        return torch.from_numpy(rf.read_image(path, height, width))

    requests = []
    for text, each, _ in prompts:
        if model.needs_image and not each.sample_image:
            raise SettingsError(f"{model.family} continues an image. Name one with `sample_image`.")
        size = _choose_size(model, each, default_size)
        image = read_image(each.sample_image, *size[1:]) if each.sample_image else None
        requests.append(Request(text, each, size, image))
    return requests


def write_video(file: io.BytesIO, frames: NDArray[np.uint8], fps: int | None) -> None:
    """H.264 with its colours tagged, so that players show what the model made."""
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream(
            "libx264", fps, {"crf": "16"}, height=frames.shape[1], width=frames.shape[2]
        )
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.color_range = ColorRange.MPEG
        for frame in map(av.VideoFrame.from_ndarray, frames):
            tagged = frame.reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(tagged))
        container.mux(stream.encode())


def _choose_size(model: Model, settings: SampleSettings, default: Size) -> Size:
    frames, height, width = default
    size = settings.sample_frames or frames, settings.sample_height or height, settings.sample_width or width
    try:
        model.spec.check_size(*size)
    except SettingsError as error:
        raise SettingsError(f"Check `sample_frames`, `sample_height` and `sample_width`: {error}") from None
    return size
