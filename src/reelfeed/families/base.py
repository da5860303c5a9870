"""The family protocol: a family is a subclass of `Model` that overrides what differs from the defaults.

This module and every family's import torch only inside methods, so that planning never waits for it.
"""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.runtime.captions import shorten
from reelfeed.families.spec import Config, Fields, LoraLayers, ModelSpec
from reelfeed.settings import suggest

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.formats.denoisers import DenoiserFormat
    from reelfeed.families.runtime.checkpoints import Checkpoint
    from reelfeed.families.runtime.encoders import LatentEncoder, TextEncoder, VaeEncoder

Batch = Mapping[str, Any]
Predict = Callable[["nn.Module", "Tensor", "Tensor", Batch], "Tensor"]


class Model(ABC):
    """One checkpoint of one family. `reelfeed.families.load` makes it, and weights load on demand.

    To add a family, subclass this or a built-in family, and pass the class to `register`.

    Pixels are uint8 (B, T, 3, H, W) and latents (B, C, T, H, W), with T = 1 for images. `sigma` is the noise
    level, float32 (B,), from 0 (clean) to 1 (pure noise). A batch is what `reelfeed.Loader` yields. A
    component is a subfolder of a diffusers checkpoint.

    Attributes:
        family: The name by which users choose the family.
        default_checkpoint: The hub id that this name stands for.
        pipeline_class: The name of the family's pipeline in diffusers.
        denoiser_class: The name of its denoiser in diffusers.
        block_classes: The names of the classes of the denoiser's repeated blocks.
        lora_targets: How the names of the layers that get a LoRA end, within those blocks.
        silent_lora_targets: In a model with sound, those of them that serve the picture alone.
        text_components: The components that encode captions.
        text_limit: The tokenizer among them that reads the most of a caption, and how many tokens. With it,
            `encode` warns of longer captions.
        latent_components: The components that encode pixels.
        audio_components: In a model with sound, the component that encodes it, and any others that decode it.
        denoiser_components: The denoisers, noisiest first.
        real_configs: The configs of the default checkpoint, by component. They hold the first denoiser's
            arguments and whatever `describe` reads, with the pipeline's own settings under "model_index".
        tiny_configs: The same for the tiny model.
        encoding_version: A part of cache keys. Raise it when the same weights come to encode differently.
        vae_dtype: The dtype in which the VAE encodes on an accelerator.
        vae_has_time_axis: False for a VAE of images.
        uses_every_weight: False if some weights get no gradient, which DDP must be told.
        can_pack: Whether the family has `predict_packed`.
        takes_sources: Whether the family edits images in its own way. `predict` then reads any
            `batch["source_latents"]`, a list with the clean latents (B, C, 1, H, W) of each source.
        text_tokens_per_source: Above 0 if the text encoder sees the sources too: about how many tokens each
            adds. `encode_texts` then takes their pixels as `sources`, and data without any is refused.
        needs_image: Whether sampling needs a first frame.
        sampling_steps: The default number of sampling steps.
        sampling_guidance: The default guidance scale, where 1 is no guidance.
        has_embedded_guidance: True if `predict` takes the guidance from `batch["guidance"]`, float32 (B,),
            which only sampling sets.
    """

    family: ClassVar[str]
    default_checkpoint: ClassVar[str]
    pipeline_class: ClassVar[str]
    denoiser_class: ClassVar[str]
    block_classes: ClassVar[tuple[str, ...]]
    lora_targets: ClassVar[tuple[str, ...]]
    silent_lora_targets: ClassVar[tuple[str, ...]] = ()
    text_components: ClassVar[tuple[str, ...]] = ("tokenizer", "text_encoder")
    text_limit: ClassVar[tuple[str, int] | None] = None
    latent_components: ClassVar[tuple[str, ...]] = ("vae",)
    audio_components: ClassVar[tuple[str, ...]] = ()
    denoiser_components: ClassVar[tuple[str, ...]] = ("transformer",)
    real_configs: ClassVar[Mapping[str, Config]]
    tiny_configs: ClassVar[Mapping[str, Config]]
    encoding_version: ClassVar[int] = 1
    vae_dtype: ClassVar[str] = "bfloat16"
    vae_has_time_axis: ClassVar[bool] = True
    uses_every_weight: ClassVar[bool] = True
    can_pack: ClassVar[bool] = False
    takes_sources: ClassVar[bool] = False
    text_tokens_per_source: ClassVar[int] = 0
    needs_image: ClassVar[bool] = False
    sampling_steps: int = 50
    sampling_guidance: float = 5.0
    has_embedded_guidance: ClassVar[bool] = False
    _file_format: ClassVar[DenoiserFormat | None] = None  # of a built-in family's single files
    _distilled_steps: ClassVar[int | None] = None  # of the family's few-step checkpoints, if it has any

    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        self.name = name
        self.checkpoint = checkpoint
        if self._distilled_steps and self.is_distilled:
            self.sampling_steps, self.sampling_guidance = self._distilled_steps, 1.0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    # What the model is

    @classmethod
    def recognises(cls, configs: Mapping[str, Config]) -> bool:
        """Whether a checkpoint with these configs belongs to the family."""
        return bool(configs["model_index"].get("_class_name") == cls.pipeline_class)

    @classmethod
    @abstractmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        """The spec of a checkpoint, from its configs by component."""

    @classmethod
    @abstractmethod
    def build_tiny(cls) -> Any:
        """A diffusers pipeline of `tiny_configs` with random weights. The caller seeds torch."""

    @functools.cached_property
    def spec(self) -> ModelSpec:
        """The model's geometry, cost and batch fields. It needs no weights."""
        spec = self.describe(self.checkpoint.known_configs)
        if self.name.startswith("tiny:"):  # It is scheduled as the real thing would be.
            return dataclasses.replace(spec, cost=self.describe(self.real_configs).cost)
        return spec

    @functools.cached_property
    def is_distilled(self) -> bool:
        """Whether the checkpoint is made to sample in a few steps, as Turbo models are."""
        return bool(
            self._distilled_steps and self.checkpoint.known_configs["model_index"].get("is_distilled")
        )

    def latent_identity(self) -> str:
        """A digest of the weights and settings that latents depend on."""
        return self._identity(self.latent_components, "latent")

    def text_identity(self) -> str:
        """A digest of the weights and settings that text embeddings depend on."""
        return self._identity(self.text_components, "text")

    @property
    def _release(self) -> str | None:
        """In a family whose releases encode differently into the same shapes: which one this is."""
        return None

    def _identity(self, components: Sequence[str], stage: str) -> str:
        identity = self.checkpoint.identity(components, self._encoding_settings(stage))
        return self.checkpoint.aliases.get(identity, identity)

    def _encoding_settings(self, stage: str) -> str:
        kind = self.denoiser_class if stage == "text" else sorted(self.spec.condition_shapes)
        return repr((self.encoding_version, kind))

    # Encoding

    def text_encoder(self, device: torch.device | str, dtype: torch.dtype | None = None) -> TextEncoder:
        """Loads the text components alone. Call the result with a list of captions."""
        import torch

        from reelfeed.families.runtime.components import load_components
        from reelfeed.families.runtime.encoders import TextEncoder, best_dtype

        device = torch.device(device)
        dtype = dtype or best_dtype(device, "bfloat16")
        pipeline = self.text_pipeline(load_components(self.checkpoint, self.text_components, device, dtype))
        return TextEncoder(device, dtype, functools.partial(self.encode_texts, pipeline))

    def latent_encoder(
        self,
        device: torch.device | str,
        dtype: torch.dtype | None = None,
        posterior: Literal["mode", "sample"] = "mode",
        total_pixels: int = 0,
    ) -> LatentEncoder:
        """Loads the latent components alone. Call the result with pixels.

        Args:
            device: Where the VAE runs.
            dtype: The VAE's dtype: by default float32 on a CPU, and `vae_dtype` elsewhere.
            posterior: With "sample", the result also gives `latent_std`, to draw latents with.
            total_pixels: The size of the whole job, which decides whether compiling pays.
        """
        import torch

        from reelfeed.families.runtime.components import load_components
        from reelfeed.families.runtime.encoders import LatentEncoder, best_dtype

        if posterior not in ("mode", "sample"):
            raise SettingsError(f"`posterior` cannot be {posterior!r}. Choose from: mode, sample.")
        device = torch.device(device)
        dtype = dtype or best_dtype(device, self.vae_dtype)
        components = load_components(self.checkpoint, self.latent_components, device, dtype)
        vae = self.vae_encoder(components["vae"], total_pixels)
        formula, keeps_std = self._normalisation(components["vae"]), posterior == "sample"
        return LatentEncoder(
            device, dtype, components, self.spec, vae, formula, self.encode_conditions, keeps_std
        )

    def decode(self, latents: Tensor) -> Tensor:
        """The pixels of normalised latents. The VAE is loaded on their device, for this call only."""
        from reelfeed.families.runtime.encoders import decode

        return decode(self.checkpoint, latents, self.vae_dtype, self._normalisation, self._decode_raw)

    def _normalisation(self, vae: Any) -> tuple[Tensor, Tensor]:
        """For each channel, or for all: the denoiser sees (raw latents - shift) * scale."""
        from reelfeed.families.runtime.encoders import normalisation

        return normalisation(vae.config, vae.device)

    def _decode_raw(self, vae: Any, raw: Tensor) -> Tensor:
        """Raw latents -> (B, 3, T, H, W) from -1 to 1."""
        video: Tensor = vae.decode(raw if self.vae_has_time_axis else raw[:, :, 0]).sample
        return video if self.vae_has_time_axis else video.unsqueeze(2)

    def text_pipeline(self, components: dict[str, Any]) -> Any:
        """What `encode_texts` is handed: the stock pipeline, with None for all but these components."""
        from reelfeed.families.runtime.components import partial_pipeline

        return partial_pipeline(self.pipeline_class, self.checkpoint, components)

    @abstractmethod
    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        """Each prompt's fields of `spec.text_shapes`. Padding that the loader restores is left off."""

    def _clean_text(self, prompt: str) -> str:
        """A prompt as the tokenizer gets it."""
        return prompt

    def _shorten(self, pipeline: Any, prompts: list[str]) -> list[str]:
        """Drops the ends that cannot change the result, since tokenising takes 200 bytes a character."""
        if self.text_limit is None:
            return prompts
        name, limit = self.text_limit
        return [shorten(prompt, getattr(pipeline, name), limit, self._clean_text) for prompt in prompts]

    def encode_conditions(self, encoder: LatentEncoder, pixels: Tensor, source_sizes: Tensor) -> Fields:
        """The fields of `spec.condition_shapes`. `source_sizes` is (B, 2): height and width of the files."""
        return {}

    def vae_encoder(self, vae: Any, total_pixels: int) -> VaeEncoder:
        """What runs the VAE's encoder."""
        from reelfeed.families.runtime.encoders import VaeEncoder

        return VaeEncoder(vae, self.vae_has_time_axis)

    # Sound, in a family whose spec has `audio`

    def audio_encoder(self, device: torch.device | str) -> Callable[[Tensor, int], Tensor]:
        """Loads the sound's encoder. It takes waveforms (B, 2, S) and L, and gives latents (B, L, C)."""
        raise self._has_no_sound()

    def decode_audio(self, audio_latents: Tensor) -> tuple[Tensor, int]:
        """The waveforms (B, 2, S) of normalised latents, and their sample rate."""
        raise self._has_no_sound()

    def predict_with_audio(
        self, denoiser: nn.Module, noisy: Tensor, noisy_audio: Tensor, sigma: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """`predict` for the picture and the sound together, at one noise level."""
        raise self._has_no_sound()

    def _has_no_sound(self) -> ReelfeedError:
        return ReelfeedError(f"{self.family} makes no sound. Use a family that does, such as ltx-2.")

    # The denoiser

    @property
    def experts(self) -> dict[str, tuple[float, float]]:
        """Each denoiser's component name and range of sigma, noisiest first. A range holds its lower end."""
        return {self.denoiser_components[0]: (0.0, 1.0)}

    def load_denoiser(
        self,
        expert: str | None = None,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        weights_file: str | None = None,
    ) -> nn.Module:
        """The diffusers module of one expert.

        Args:
            expert: A name in `experts`, by default the first.
            device: Where to put it. On the meta device no weights are read.
            dtype: The dtype of every parameter, by default float32. Buffers keep their precision.
            weights_file: A single-file checkpoint, read in place of the model's own weights.
        """
        import torch

        from reelfeed.families.runtime.streaming import DenoiserStream, empty_denoiser

        expert, dtype = expert or self.denoiser_components[0], dtype or torch.float32
        if expert not in self.denoiser_components:
            raise SettingsError(
                f"{self.name} has no expert {expert!r}. {suggest(expert, self.denoiser_components)}"
            )
        if torch.device(device).type == "meta":
            return empty_denoiser(self, expert, dtype, keep_fp32=False)
        source = Path(weights_file) if weights_file else None
        stream = DenoiserStream.open(self, expert, dtype, source, keep_fp32=False)
        for _ in stream.load(torch.device(device)):
            pass
        return stream.denoiser

    def _prepare_denoiser(self, denoiser: nn.Module) -> None:  # noqa: B027
        """Changes how a new denoiser computes, such as its attention processors. It has no weights yet."""

    def blocks(self, denoiser: nn.Module) -> list[nn.Module]:
        """The repeated blocks, to shard, checkpoint, compile or offload."""
        return [
            module
            for module in denoiser.modules()
            if any(parent.__name__ in self.block_classes for parent in type(module).__mro__)
        ]

    # The objective

    def default_shift(self, num_tokens: int) -> float:
        """The s of sigma -> s * sigma / (1 + (s - 1) * sigma), for a sample of this size."""
        return 1.0

    def add_noise(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        """The noisy latents. `sigma` has one value per row: per sample of latents, or per token of a pack."""
        sigma = sigma.view(-1, *[1] * (clean.ndim - 1))
        return (1 - sigma) * clean + sigma * noise

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        """What `predict` should return. Like `add_noise`, it is linear in `clean` and `noise`."""
        return noise - clean

    @abstractmethod
    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        """The denoiser's output, shaped like `noisy`.

        The denoiser may be wrapped, as by DDP, so it is only called. Latents and text reach it in
        `noisy`'s dtype, and times in float32.
        """

    def loss_mask(self, batch: Batch) -> Tensor | None:
        """False where the denoiser is given the answer; broadcasts to the prediction. None: nowhere."""
        return None

    def enable_packing(self, denoiser: nn.Module) -> None:
        """Readies a denoiser for `predict_packed`, before it is wrapped, sharded or compiled."""
        raise self._cannot_pack()

    def predict_packed(
        self,
        denoiser: nn.Module,
        noisy: Tensor,
        sigma: Tensor,
        batch: Batch,
        *,
        segment_ids: Tensor | None = None,
        source_ids: Tensor | None = None,
        rotary_phases: Tensor | None = None,
    ) -> Tensor:
        """`predict` for packed tokens (N, patch width), which attend within each span of `cu_seqlens`.

        Tokens after the last span are padding, and give zeros. With `segment_ids`, int64 (N,), token i has
        the noise level `sigma[segment_ids[i]]`. `source_ids`, float (N,), add a term to the rotary phases of
        `positions`; `rotary_phases`, (N, head width / 2) in radians, replace them.
        """
        raise self._cannot_pack()

    def _cannot_pack(self) -> ReelfeedError:
        return ReelfeedError(f"{self.family} cannot train on packed sequences. Leave `pack` out.")

    # LoRA

    def add_lora(
        self,
        denoiser: nn.Module,
        rank: int,
        alpha: float | None = None,
        *,
        seed: int = 0,
        targets: Sequence[str] | None = None,
    ) -> None:
        """Freezes the denoiser and adds a new LoRA in float32.

        Args:
            denoiser: A module from `load_denoiser`.
            rank: The rank of the LoRA.
            alpha: The LoRA's output is scaled by alpha / rank. By default it equals the rank.
            seed: The seed of the first weights.
            targets: Ends of layer names, anywhere in the denoiser, in place of `lora_targets`.
        """
        from reelfeed.families.runtime.lora import add_lora

        scope = [denoiser] if targets else self.blocks(denoiser)
        add_lora(denoiser, scope, targets or self.lora_targets, rank, rank if alpha is None else alpha, seed)

    def load_lora(self, denoiser: nn.Module, path: str | Path) -> None:
        """Like `add_lora`, with the layers, ranks and weights of a safetensors file."""
        from reelfeed.families.runtime.components import partial_pipeline
        from reelfeed.families.runtime.lora import load_lora

        name = self.denoiser_components[0]
        pipeline = functools.partial(partial_pipeline, self.pipeline_class, self.checkpoint, {name: denoiser})
        load_lora(denoiser, Path(path), self.name, name, self.diffusers_layers, pipeline)

    def save_lora(
        self,
        denoiser: nn.Module,
        path: str | Path,
        *,
        names: Literal["diffusers", "comfyui"] = "diffusers",
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Writes the denoiser's LoRA as one safetensors file.

        Args:
            denoiser: A module that has a LoRA.
            path: The file to write.
            names: The tool whose key names the file gets.
            weights: For a sharded denoiser, its gathered state dict.
        """
        from reelfeed.families.runtime.lora import save_lora

        save_lora(denoiser, Path(path), names, weights, self.denoiser_components[0], self.comfyui_layers)

    def comfyui_layers(self, layers: LoraLayers) -> LoraLayers:
        """Renames layers from the denoiser's module names to the whole key prefixes that ComfyUI reads."""
        return {f"diffusion_model.{name}": layer for name, layer in layers.items()}

    def diffusers_layers(self, layers: LoraLayers) -> LoraLayers | None:
        """The way back, from a file's key prefixes. None leaves the conversion to the stock pipeline."""
        return None

    # Sampling

    def sample(
        self,
        denoisers: Mapping[str, nn.Module],
        text: Fields,
        negative_text: Fields,
        *,
        frames: int,
        height: int,
        width: int,
        device: torch.device | str,
        dtype: torch.dtype | None = None,
        image: Tensor | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int = 0,
        predict: Predict | None = None,
        on_audio: Callable[[Tensor], object] | None = None,
    ) -> Tensor:
        """Generates one image or video: by UniPC for Wan, DDIM for noise prediction, and else Euler's method.

        Args:
            denoisers: Modules by their names in `experts`. An expert that is left out is loaded.
            text: The prompt, as an item from the text encoder.
            negative_text: The negative prompt, likewise.
            frames: The length of the video, or 1 for an image.
            height: The height in pixels.
            width: The width in pixels.
            device: Where the denoisers are.
            dtype: The dtype in which they take their inputs, by default float32.
            image: The first frame, uint8 (3, height, width).
            steps: The number of steps, by default `sampling_steps`.
            guidance: The guidance scale, by default `sampling_guidance`, or each expert's own.
            seed: The seed of the starting noise.
            predict: Stands in for the model's own `predict`, to add conditions such as an edit's sources.
                The picture is then made without sound.
            on_audio: Is handed the latents of the sound, for `decode_audio`, if any is made.

        Returns:
            Latents (1, C, T, H, W) for `decode`.
        """
        import torch

        from reelfeed.families import sampling

        size, device, dtype = (frames, height, width), torch.device(device), dtype or torch.float32
        steps = self.sampling_steps if steps is None else steps
        scales = {
            name: self._default_guidance(name) if guidance is None else guidance for name in self.experts
        }
        sampling.check_request(self, size, steps, image)
        batches = sampling.make_batches(self, (text, negative_text), size, image, scales, device)
        noise = sampling.draw_noise(self.spec, size, seed, device, with_sound=not predict)
        levels = self.sampling_sigmas(steps, self.spec.num_tokens(*size))
        latents, *audio = sampling.denoise(self, denoisers, noise, batches, levels, scales, dtype, predict)
        if audio and on_audio:
            on_audio(audio[0])
        mask = self.loss_mask({"latents": latents, **batches[0]})
        return latents if mask is None else torch.where(mask, latents, batches[0]["latents"])

    def _default_guidance(self, expert: str) -> float:
        return self.sampling_guidance

    def _solver(self, levels: list[float]) -> Callable[[int, Tensor, Tensor], Tensor]:
        """From a step's number, latents and prediction to the next step's latents, or else the clean ones."""
        from reelfeed.families.sampling import first_order_solver

        return first_order_solver(self, levels)

    def _as_first_frame(self, image: Tensor) -> Tensor:
        """A user's picture, uint8 (3, H, W) on the CPU, as the model wants it for `sample`."""
        return image

    def sampling_sigmas(self, steps: int, num_tokens: int) -> list[float]:
        """The noise level at the start of each step. The last step ends on clean latents."""
        shift = self._shift_for_steps(steps, num_tokens)
        return [shift * (steps - i) / (shift * (steps - i) + i) for i in range(steps)]

    def _shift_for_steps(self, steps: int, num_tokens: int) -> float:
        return self.default_shift(num_tokens)

    def sampling_conditions(
        self, size: tuple[int, int, int], image: Tensor | None, device: torch.device
    ) -> Fields:
        """What `predict` reads from a batch of one besides text. `size` is frames, height, width."""
        if image is not None:
            raise ReelfeedError(f"{self.family} cannot start from an image. Leave the image out.")
        return {}
