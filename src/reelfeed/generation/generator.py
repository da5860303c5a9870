"""Images and videos from prompts: during training, and for `reelfeed sample`."""

import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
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
from reelfeed.media.writing import write_video
from reelfeed.settings import warn_of_unused


class Request(NamedTuple):
    """One sample to generate."""

    prompt: str
    settings: SampleSettings
    size: Size
    image: torch.Tensor | None  # the first frame

    @property
    def suffix(self) -> str:
        return ".png" if self.size[0] == 1 else ".mp4"


class Sampled(NamedTuple):
    """The latents of one sample."""

    picture: torch.Tensor
    sound: torch.Tensor | None = None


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
        seen: dict[Size | None, list[torch.Tensor]] = {}  # by the text encoder
        for _, settings, size, _ in requests if paths else ():
            if size not in self._predicts:
                first_gives_size = not (settings.sample_height or settings.sample_width)
                sources = Sources(model, paths, size, first_gives_size, device, trained)
                self._predicts[size], seen[size] = sources.predict, sources.seen_by_text
        encode = model.text_encoder(device)
        texts = dict.fromkeys(
            self._key(text, each.size)
            for each in requests
            for text in (each.settings.negative_prompt, each.prompt)
        )
        warn_of_long_prompts(model, dict.fromkeys(text for text, _ in texts))
        self._texts = {(text, size): encode([text], seen.get(size, ()))[0] for text, size in texts}
        del encode
        release_memory(device)

    def _key(self, text: str, size: Size) -> tuple[str, Size | None]:
        """Only a text encoder that sees the sources gives another result at each size."""
        return text, size if self.model.text_tokens_per_source else None

    def generate(self, denoisers: Mapping[str, Callable[..., Any]], dtype: torch.dtype) -> Iterator[Sampled]:
        """The latents of each request. Ranks that share a denoiser all make this call."""
        for prompt, settings, size, image in self.requests:
            frames, height, width = size
            sound: list[torch.Tensor] = []
            # A user's own `sample` need not know this argument.
            listening = {"on_audio": sound.append} if self.model.spec.audio else {}
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                latents = self.model.sample(
                    {name: _Autocast(denoiser, self._device, dtype) for name, denoiser in denoisers.items()},
                    self._texts[self._key(prompt, size)],
                    self._texts[self._key(settings.negative_prompt, size)],
                    frames=frames,
                    height=height,
                    width=width,
                    device=self._device,
                    dtype=dtype,
                    image=image,
                    steps=settings.sample_steps,
                    guidance=settings.sample_guidance,
                    seed=settings.sample_seed,
                    predict=self._predicts.get(size),
                    **listening,
                )
            yield Sampled(latents, *sound)

    def write(self, latents: Sampled, path: Path) -> None:
        pixels = self.model.decode(latents.picture)[0]
        frames, audio, sample_rate = pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy(), None, 0
        del pixels
        if latents.sound is not None and len(frames) > 1:
            waveform, sample_rate = self.model.decode_audio(latents.sound)
            audio = waveform[0].cpu().numpy()
        release_memory(self._device)
        file = io.BytesIO()
        if len(frames) == 1:
            Image.fromarray(frames[0]).save(file, "PNG")
        else:
            write_video(file, frames, self.model.spec.fps, audio, sample_rate)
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
        return model._as_first_frame(torch.from_numpy(rf.read_image(path, height, width)))

    requests = []
    for text, each, _ in prompts:
        if model.needs_image and not each.sample_image:
            raise SettingsError(f"{model.family} continues an image. Name one with `sample_image`.")
        size = _choose_size(model, each, default_size)
        image = read_image(each.sample_image, *size[1:]) if each.sample_image else None
        requests.append(Request(text, each, size, image))
    return requests


def _choose_size(model: Model, settings: SampleSettings, default: Size) -> Size:
    frames, height, width = default
    size = settings.sample_frames or frames, settings.sample_height or height, settings.sample_width or width
    try:
        model.spec.check_size(*size)
    except SettingsError as error:
        raise SettingsError(f"Check `sample_frames`, `sample_height` and `sample_width`: {error}") from None
    return size
