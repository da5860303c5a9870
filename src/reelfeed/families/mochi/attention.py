"""Mochi's attention, told by the host how long each text is.

The stock processor asks the device in every block, for every sample, and waits for the answer.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from reelfeed.families.runtime.host import given_mask
from reelfeed.families.runtime.sdpa import first_choice
from reelfeed.families.wan.rotary import rotate


class _TextMask(NamedTuple):
    """Stands in for the mask on its way to the blocks. With neither field, no text has padding."""

    for_pooler: Tensor  # (B, L)
    for_keys: Tensor | None = None  # bool (B, L), for one masked call
    lengths: tuple[int, ...] | None = None  # for one call a sample, without the padding


def prepare(denoiser: Any) -> None:
    denoiser.register_forward_pre_hook(_describe_mask, with_kwargs=True)
    denoiser.time_embed.pooler.register_forward_pre_hook(_plain_mask)
    for block in denoiser.transformer_blocks:
        block.attn1.processor = _Processor()


def _describe_mask(denoiser: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = inspect.signature(type(denoiser).forward).bind(denoiser, *args, **kwargs).arguments
    mask, latents = call["encoder_attention_mask"], call["hidden_states"]
    on_host = given_mask(call.get("attention_kwargs"), mask)
    lengths = on_host.sum(axis=1)
    is_padded_at_end = np.array_equal(on_host, np.arange(on_host.shape[1]) < lengths[:, None])
    kernel = first_choice(latents.dtype, latents.device, denoiser.config.attention_head_dim)
    if on_host.all():
        described = _TextMask(mask)
    elif is_padded_at_end and kernel != SDPBackend.CUDNN_ATTENTION:  # Flash takes no mask.
        described = _TextMask(mask, lengths=tuple(lengths.tolist()))
    else:  # cuDNN would build a plan for every length.
        described = _TextMask(mask, for_keys=mask.bool())
    del call["self"]
    return (), call | {"encoder_attention_mask": described}


def _plain_mask(pooler: nn.Module, args: tuple[Tensor, _TextMask]) -> tuple[Tensor, Tensor]:
    return args[0], args[1].for_pooler


class _Processor:
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: _TextMask,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        def heads(layer: nn.Module, tokens: Tensor) -> Any:
            return layer(tokens).unflatten(2, (attn.heads, -1))

        video, text = hidden_states, encoder_hidden_states
        pairs = (
            (
                rotate(attn.norm_q(heads(attn.to_q, video)), *image_rotary_emb),
                attn.norm_added_q(heads(attn.add_q_proj, text)),
            ),
            (
                rotate(attn.norm_k(heads(attn.to_k, video)), *image_rotary_emb),
                attn.norm_added_k(heads(attn.add_k_proj, text)),
            ),
            (heads(attn.to_v, video), heads(attn.add_v_proj, text)),
        )
        query, key, value = (torch.cat(pair, dim=1).transpose(1, 2) for pair in pairs)
        del pairs
        attended = _attend(query, key, value, attention_mask, video.shape[1])
        video, text = attended.flatten(2).split([video.shape[1], text.shape[1]], dim=1)
        return attn.to_out[0](video), text if attn.context_pre_only else attn.to_add_out(text)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: _TextMask, video_tokens: int) -> Tensor:
    """(B, heads, tokens, head width) -> (B, tokens, heads, head width)."""
    if mask.lengths is None:
        keys = mask.for_keys
        keys = None if keys is None else F.pad(keys, (video_tokens, 0), value=True)[:, None, None]
        return F.scaled_dot_product_attention(query, key, value, keys).transpose(1, 2)
    outputs = []
    for q, k, v, length in zip(query.split(1), key.split(1), value.split(1), mask.lengths, strict=True):
        end = video_tokens + length
        outputs.append(F.scaled_dot_product_attention(q, k[:, :, :end], v[:, :, :end]).transpose(1, 2))
    return torch.cat(outputs)
