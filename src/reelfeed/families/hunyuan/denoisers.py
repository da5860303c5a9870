"""The forward pass of both HunyuanVideos, on the stock modules and weights, with less masking.

The stock passes always give attention a mask, which rules out the flash kernel. Version 1.5 also waits for
the device a dozen times for each sample, to move its padding to the end. Text has no positions, so here the
padding stays where it is. Only keys are masked, and only if there is padding.
"""

from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.utils.peft_utils import apply_lora_scale
from torch import Tensor, nn

from reelfeed.families.runtime.host import given_mask


def prepare(denoiser: Any, blocks: list[Any]) -> None:
    is_first_version = isinstance(denoiser, diffusers.HunyuanVideoTransformer3DModel)
    denoiser.__class__ = (
        HunyuanVideoTransformer3DModel if is_first_version else HunyuanVideo15Transformer3DModel
    )
    for block in blocks:
        # Version 1.5's own processor computes the same, through a mask of tokens x tokens: gigabytes.
        block.attn.set_processor(HunyuanVideoAttnProcessor2_0())
    for block in denoiser.context_embedder.token_refiner.refiner_blocks:
        block.register_forward_pre_hook(_mask_keys_only)


# Both keep the stock name, because save_pretrained writes it into the config.
class HunyuanVideoTransformer3DModel(diffusers.HunyuanVideoTransformer3DModel):  # type: ignore[misc]
    from_config = diffusers.HunyuanVideoTransformer3DModel.from_config  # A new one has not been prepared.

    @apply_lora_scale("attention_kwargs")  # type: ignore[untyped-decorator]
    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor,
        pooled_projections: Tensor,
        guidance: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        is_padded = not given_mask(attention_kwargs, encoder_attention_mask).all()
        mask = encoder_attention_mask.bool() if is_padded else None
        time, _ = self.time_text_embed(timestep, pooled_projections, guidance)
        text = self.context_embedder(encoder_hidden_states, timestep, mask)
        blocks = [*self.transformer_blocks, *self.single_transformer_blocks]
        return _denoise(self, blocks, hidden_states, text, time, mask, return_dict)


class HunyuanVideo15Transformer3DModel(diffusers.HunyuanVideo15Transformer3DModel):  # type: ignore[misc]
    from_config = diffusers.HunyuanVideo15Transformer3DModel.from_config

    @apply_lora_scale("attention_kwargs")  # type: ignore[untyped-decorator]
    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor,
        timestep_r: Tensor | None = None,
        encoder_hidden_states_2: Any = None,
        encoder_attention_mask_2: Any = None,
        image_embeds: Any = None,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        text_mask = encoder_attention_mask.bool()
        image_mask = image_embeds.any().expand(image_embeds.shape[:2])  # Zeros stand for no image.
        mask = torch.cat([text_mask, encoder_attention_mask_2.bool(), image_mask], dim=1)
        is_padded = not given_mask(attention_kwargs, mask).all()

        streams = (
            self.context_embedder(encoder_hidden_states, timestep, text_mask if is_padded else None),
            self.context_embedder_2(encoder_hidden_states_2),
            self.image_embedder(image_embeds),
        )
        kinds = self.cond_type_embed(torch.arange(len(streams), device=mask.device))
        text = torch.cat([stream + kind for stream, kind in zip(streams, kinds, strict=True)], dim=1)
        text = text.where(mask[..., None], 0)
        time = self.time_embed(timestep, timestep_r=timestep_r)
        blocks = list(self.transformer_blocks)
        return _denoise(self, blocks, hidden_states, text, time, mask if is_padded else None, return_dict)


def _denoise(
    denoiser: Any,
    blocks: list[nn.Module],
    latents: Tensor,  # (B, C, T, H, W)
    text: Tensor,  # (B, L, width)
    time: Tensor,  # (B, width)
    mask: Tensor | None,  # bool (B, L)
    return_dict: bool,
) -> Any:
    turns, video = denoiser.rope(latents), denoiser.x_embedder(latents)
    if mask is not None:
        mask = F.pad(mask, (video.shape[1], 0), value=True)[:, None, None]
    for block in blocks:
        if torch.is_grad_enabled() and denoiser.gradient_checkpointing:
            video, text = denoiser._gradient_checkpointing_func(block, video, text, time, mask, turns)
        else:
            video, text = block(video, text, time, mask, turns)

    patch = (denoiser.config.patch_size_t, denoiser.config.patch_size, denoiser.config.patch_size)
    grid = [size // side for size, side in zip(latents.shape[2:], patch, strict=True)]
    cells = denoiser.proj_out(denoiser.norm_out(video, time)).reshape(len(latents), *grid, -1, *patch)
    output = cells.permute(0, 4, 1, 5, 2, 6, 3, 7).flatten(6).flatten(4, 5).flatten(2, 3)
    return Transformer2DModelOutput(sample=output) if return_dict else (output,)


def _mask_keys_only(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The text refiner masks queries too, and a query that sees no key can make a fused kernel give NaN."""
    text, time, mask = arguments
    return text, time, None if mask is None else mask.any(dim=2, keepdim=True)
