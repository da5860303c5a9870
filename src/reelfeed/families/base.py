"""The family protocol: a family is a subclass of `Model` that overrides what differs from the defaults.

This module and every family's import torch only inside methods, so that planning never waits for it.

Shapes: pixels are uint8 (B, T, 3, H, W) and latents (B, C, T, H, W), with T = 1 for images. `sigma` is the
noise level, float32 (B,), from 0 (clean) to 1 (pure noise). A batch is what `reelfeed.Loader` yields.
"""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from reelfeed.errors import ReelfeedError
from reelfeed.families.spec import ModelSpec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.checkpoints import Checkpoint
    from reelfeed.families.runtime.encoders import LatentEncoder, TextEncoder, VaeEncoder

Config = Mapping[str, Any]
Batch = Mapping[str, Any]
Fields = dict[str, "Tensor"]
Predict = Callable[["nn.Module", "Tensor", "Tensor", Batch], "Tensor"]
LoraLayers = dict[
    str, tuple["Tensor", "Tensor"]
]  # name -> down (rank, in), up (out, rank) times alpha / rank


class Model(ABC):
    """One checkpoint of one family. `reelfeed.families.load` makes it; weights load on demand."""

    family: ClassVar[str]
    default_checkpoint: ClassVar[str]  # a hub id
    pipeline_class: ClassVar[str]  # these two are names in diffusers
    denoiser_class: ClassVar[str]
    block_classes: ClassVar[tuple[str, ...]]  # the denoiser's repeated blocks
    lora_targets: ClassVar[tuple[str, ...]]  # ends of the names of layers within those blocks

    # Components are the subfolders of a diffusers checkpoint, grouped by the stage that loads them.
    text_components: ClassVar[tuple[str, ...]] = ("tokenizer", "text_encoder")
    latent_components: ClassVar[tuple[str, ...]] = ("vae",)
    denoiser_components: ClassVar[tuple[str, ...]] = ("transformer",)

    # By component: the configs of the default checkpoint and of the tiny twin. Each has the first denoiser's
    # arguments, and whatever `describe` reads. "model_index" holds the pipeline's own settings.
    real_configs: ClassVar[Mapping[str, Config]]
    tiny_configs: ClassVar[Mapping[str, Config]]

    encoding_version: ClassVar[int] = 1  # in cache keys: goes up when the same weights encode differently
    vae_dtype: ClassVar[str] = "bfloat16"  # on an accelerator
    vae_has_time_axis: ClassVar[bool] = True
    uses_every_weight: ClassVar[bool] = True  # False: some get no gradient, which DDP must be told
    can_pack: ClassVar[bool] = False
    needs_image: ClassVar[bool] = False  # to sample
    sampling_steps: ClassVar[int] = 50
    sampling_guidance: ClassVar[float] = 5.0
    # True: `predict` takes the guidance from batch["guidance"], float32 (B,), which only sampling sets.
    has_embedded_guidance: ClassVar[bool] = False

    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        self.name = name
        self.checkpoint = checkpoint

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
        spec = self.describe(self.checkpoint.known_configs)
        if self.name.startswith("tiny:"):  # It is scheduled as the real thing would be.
            return dataclasses.replace(spec, cost=self.describe(self.real_configs).cost)
        return spec

    def latent_identity(self) -> str:
        """A digest of the weights and settings that latents depend on."""
        kind = (self.encoding_version, sorted(self.spec.condition_shapes))
        return self.checkpoint.identity(self.latent_components, repr(kind))

    def text_identity(self) -> str:
        """A digest of the weights and settings that text embeddings depend on."""
        kind = (self.encoding_version, self.denoiser_class)
        return self.checkpoint.identity(self.text_components, repr(kind))

    # Encoding

    def text_encoder(self, device: torch.device | str, dtype: torch.dtype | None = None) -> TextEncoder:
        """Loads the text components alone."""
        from reelfeed.families.runtime.encoders import TextEncoder

        return TextEncoder(self, device, dtype)

    def latent_encoder(
        self,
        device: torch.device | str,
        dtype: torch.dtype | None = None,
        posterior: Literal["mode", "sample"] = "mode",
        total_pixels: int = 0,
    ) -> LatentEncoder:
        """Loads the latent components alone. `total_pixels`, the job's size, decides if compiling pays."""
        from reelfeed.families.runtime.encoders import LatentEncoder

        return LatentEncoder(self, device, dtype, posterior, total_pixels)

    def decode(self, latents: Tensor) -> Tensor:
        """The pixels of normalised latents. The VAE is loaded on their device, for this call only."""
        from reelfeed.families.runtime.encoders import decode

        return decode(self, latents)

    def text_pipeline(self, components: dict[str, Any]) -> Any:
        """What `encode_texts` is handed: the stock pipeline, with None for all but these components."""
        from reelfeed.families.runtime.components import partial_pipeline

        return partial_pipeline(self, components)

    @abstractmethod
    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        """Each prompt's fields of `spec.text_shapes`. Padding that the loader restores is left off."""

    def encode_conditions(self, encoder: LatentEncoder, pixels: Tensor, source_sizes: Tensor) -> Fields:
        """The fields of `spec.condition_shapes`. `source_sizes` is (B, 2): height and width of the files."""
        return {}

    def vae_encoder(self, vae: Any, total_pixels: int) -> VaeEncoder:
        """What runs the VAE's encoder."""
        from reelfeed.families.runtime.encoders import VaeEncoder

        return VaeEncoder(vae, self.vae_has_time_axis)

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
        """The diffusers module of one expert, by default the first.

        Parameters are in `dtype`, by default float32, except the few that diffusers keeps in float32.
        `weights_file` is a single-file checkpoint, read in place of the model's own weights. On the meta
        device no weights are read.
        """
        import torch

        from reelfeed.families.runtime.streaming import load_denoiser

        expert, dtype = expert or self.denoiser_components[0], dtype or torch.float32
        return load_denoiser(self, expert, torch.device(device), dtype, weights_file)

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
        """`sigma` has one value per row: per sample of latents, or per token of a pack."""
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
        return ReelfeedError(f"{self.family} cannot train on packed sequences. Turn packing off.")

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
        """Freezes the denoiser and adds a new LoRA in float32. `alpha` defaults to the rank.

        `targets` are ends of layer names, anywhere in the denoiser, in place of `lora_targets`.
        """
        from reelfeed.families.runtime.lora import add_lora

        add_lora(self, denoiser, rank, rank if alpha is None else alpha, seed, targets)

    def load_lora(self, denoiser: nn.Module, path: str | Path) -> None:
        """Like `add_lora`, with the layers, ranks and weights of a safetensors file."""
        from reelfeed.families.runtime.lora import load_lora

        load_lora(self, denoiser, Path(path))

    def save_lora(
        self,
        denoiser: nn.Module,
        path: str | Path,
        *,
        names: Literal["diffusers", "comfyui"] = "diffusers",
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Writes one safetensors file. For a sharded denoiser, `weights` is its gathered state dict."""
        from reelfeed.families.runtime.lora import save_lora

        save_lora(self, denoiser, Path(path), names, weights)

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
    ) -> Tensor:
        """Latents (1, C, T, H, W) for `decode`, by deterministic first-order steps through `predict`.

        `denoisers` maps names in `experts` to modules, which take inputs in `dtype`; an expert left out is
        loaded. The texts are items from the text encoder. `image`, uint8 (3, height, width), is frame 0.
        `predict` stands in for the model's own, to add conditions such as the sources of an edit.
        """
        from reelfeed.families.runtime.sampling import sample

        steps = self.sampling_steps if steps is None else steps
        guidance = self.sampling_guidance if guidance is None else guidance
        size, predict = (frames, height, width), predict or self.predict
        return sample(
            self, predict, denoisers, text, negative_text, size, device, dtype, image, steps, guidance, seed
        )

    def sampling_sigmas(self, steps: int, num_tokens: int) -> list[float]:
        """The noise level at the start of each step. The last step ends on clean latents."""
        shift = self.default_shift(num_tokens)
        return [shift * (steps - i) / (shift * (steps - i) + i) for i in range(steps)]

    def sampling_conditions(
        self, size: tuple[int, int, int], image: Tensor | None, device: torch.device
    ) -> Fields:
        """What `predict` reads from a batch of one besides text. `size` is frames, height, width."""
        if image is not None:
            raise ReelfeedError(f"{self.family} cannot start from an image. Leave the image out.")
        return {}
