"""Calls LTX-2's denoiser. Only the times of their tokens, in seconds, tie the picture to the sound."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from reelfeed.families.base import Batch
from reelfeed.families.runtime.host import host_mask
from reelfeed.families.spec import ModelSpec
from reelfeed.patches import patchify, unpatchify


def call(
    denoiser: nn.Module,
    spec: ModelSpec,
    noisy: Tensor,
    noisy_audio: Tensor | None,
    sigma: Tensor,
    texts: tuple[Tensor, Tensor],
    is_predicted: Tensor | None,
    batch: Batch,
) -> tuple[Tensor, Tensor]:
    """`is_predicted` is the family's loss mask. Without `noisy_audio`, the picture hears nothing."""
    assert spec.audio is not None
    batch_size, _, frames, height, width = noisy.shape
    timestep = video_timestep = 1000 * sigma
    if is_predicted is not None and frames > 1:
        noisy = noisy.where(is_predicted, batch["latents"].to(noisy.dtype))
        video_timestep = (timestep[:, None] * is_predicted.flatten(1)).repeat_interleave(
            height * width, dim=1
        )
    is_silent, masks = noisy_audio is None, {}
    if noisy_audio is None:  # The denoiser cannot do without a token.
        noisy_audio = noisy.new_zeros(batch_size, 1, spec.audio.latent_channels)
    elif "audio_mask" in batch and not host_mask(batch, "audio_mask").all():
        masks["audio_mask"] = batch["audio_mask"]
    fps = batch["fps"].float() if "fps" in batch else sigma.new_full((batch_size,), spec.fps or 0)
    picture, sound = denoiser(
        hidden_states=patchify(noisy, spec.patch),
        audio_hidden_states=noisy_audio.to(noisy.dtype),
        encoder_hidden_states=texts[0],
        audio_encoder_hidden_states=texts[1],
        timestep=video_timestep,
        audio_timestep=timestep,
        sigma=timestep,
        video_coords=_video_coords(spec, noisy, fps),
        audio_num_frames=noisy_audio.shape[1],
        isolate_modalities=is_silent,
        use_cross_timestep=True,
        attention_kwargs=masks or None,
        return_dict=False,
    )
    return unpatchify(picture, noisy.shape[2:], spec.patch), sound


def _video_coords(spec: ModelSpec, latents: Tensor, fps: Tensor) -> Tensor:
    """(B, 3, tokens, 2): where each token starts and ends, in seconds and in pixels down and across."""
    axes = [torch.arange(size, device=latents.device, dtype=torch.float32) for size in latents.shape[2:]]
    starts = torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1)
    cells = torch.stack([starts, starts + 1], dim=-1)
    frames = (spec.time_ratio * (cells[:1] - 1) + 1).clamp(min=0)  # The first latent holds one frame.
    pixels = spec.space_ratio * cells[1:].expand(len(fps), -1, -1, -1)
    return torch.cat([frames / fps.view(-1, 1, 1, 1), pixels], dim=1)


def prepare(denoiser: Any) -> None:
    denoiser._cp_plan = None  # diffusers' plan leaves out the sound, and the attention between the streams.
    masking = _AudioMasking()
    denoiser.register_forward_pre_hook(masking.take, with_kwargs=True)
    for block in denoiser.transformer_blocks:
        block.register_forward_pre_hook(masking.give, with_kwargs=True)


class _AudioMasking:
    """Keeps padded sound out of attention. The blocks take such masks, but the denoiser passes none on."""

    _bias: Tensor | None = None

    def take(self, denoiser: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        mask = (kwargs.get("attention_kwargs") or {}).get("audio_mask")
        self._bias = None if mask is None else 1e4 * (mask[:, None].to(kwargs["hidden_states"].dtype) - 1)

    def give(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if self._bias is None:
            return None
        names = list(inspect.signature(type(block).forward).parameters)[1:]
        masks = {"audio_self_attention_mask": self._bias, "a2v_cross_attention_mask": self._bias}
        return (), dict(zip(names, args, strict=False)) | kwargs | masks
