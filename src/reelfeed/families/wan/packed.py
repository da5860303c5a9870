"""Wan's denoiser over one packed sequence of samples, on the stock modules and weights.

`enable_packing` gives the denoiser and its blocks a second way through `forward`, taken when they are called
with `pack`. So whatever wraps or hooks those calls (DDP, FSDP, checkpointing, compilation) works as before,
and all that describes a pack travels in arguments, where a recomputed block finds it unchanged.
"""

from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_wan
from numpy.typing import NDArray
from torch import Tensor, nn

from reelfeed.errors import ReelfeedError
from reelfeed.families.base import Batch
from reelfeed.families.wan.modulation import Segments, add_gated, modulate
from reelfeed.families.wan.rotary import rotary_phases, rotate
from reelfeed.families.wan.segment_attention import Kernel, Spans, attend, choose_kernel


class _Layout(NamedTuple):
    """What every block of one call shares."""

    segments: Segments  # each token's row of the time embedding
    tokens: Spans
    text: Spans
    image: Spans | None
    image_states: Tensor | None
    kernel: Kernel


def enable_packing(denoiser: Any) -> None:
    if isinstance(denoiser, WanTransformer3DModel):
        return
    is_stock = type(denoiser) is diffusers.WanTransformer3DModel
    if not is_stock or any(
        type(block) is not transformer_wan.WanTransformerBlock or "forward" in vars(block)
        for block in denoiser.blocks
    ):
        raise ReelfeedError(
            "Packing needs the denoiser as load_denoiser returns it. Call enable_packing before you wrap, "
            "shard, compile or offload it."
        )
    denoiser.__class__ = WanTransformer3DModel
    for block in denoiser.blocks:
        block.__class__ = PackableBlock
    for layer in denoiser.patch_embedding.modules():  # Under a LoRA there are three.
        if type(layer) is nn.Conv3d:
            layer.__class__ = _PatchConv3d


def describe_pack(batch: Batch, noisy: Tensor, segment_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """On the CPU: the bounds of the spans, and each token's segment, which by default is its sample."""
    if segment_ids is not None:
        return batch["cu_seqlens"].cpu(), segment_ids.cpu()
    # Grids stay on the CPU, so reading them does not wait for the device.
    has_grids = "grids" in batch
    bounds = (F.pad(batch["grids"].prod(1).cumsum(0), (1, 0)) if has_grids else batch["cu_seqlens"]).cpu()
    return bounds, torch.bucketize(torch.arange(len(noisy)), bounds[1:-1].long(), right=True)


# The stock name, because save_pretrained writes it into the config.
class WanTransformer3DModel(diffusers.WanTransformer3DModel):  # type: ignore[misc]
    def forward(self, *args: Any, pack: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs) if pack is None else (self._packed(**kwargs, **pack),)

    def _packed(
        self,
        hidden_states: Tensor,  # (N, C * patch cells)
        timestep: Tensor,  # (S,)
        encoder_hidden_states: Tensor,  # (B, L, text width)
        encoder_hidden_states_image: Tensor | None,
        return_dict: bool,
        bounds: NDArray[np.int64],  # arrays, since FSDP would move tensors to the device
        segment_ids: NDArray[np.int64],
        positions: Tensor | None,
        source_ids: Tensor | None,
        phases: Tensor | None,
    ) -> Tensor:
        config, device = self.config, hidden_states.device
        tokens, length = Spans.of(torch.from_numpy(bounds), device), int(bounds[-1])
        segments = Segments.of(segment_ids[:length], device)
        if phases is None:
            assert positions is not None
            phases = rotary_phases(positions.to(device), source_ids, config.attention_head_dim)
        phases = phases[:length, None].to(device)
        turns = (phases.cos().float(), phases.sin().float())

        x = self.patch_embedding(hidden_states[:length].unflatten(1, (-1, *config.patch_size))).flatten(1)
        # One spare row, since compiled code would need another graph for a single segment.
        time, modulation, text, image = self.condition_embedder(
            F.pad(timestep, (0, 1)), encoder_hidden_states, encoder_hidden_states_image
        )
        layout = _Layout(
            segments=segments,
            tokens=tokens,
            text=_equal_spans(text),
            image=None if image is None else _equal_spans(image),
            image_states=None if image is None else _own(image.flatten(0, 1)),
            kernel=choose_kernel(config.attention_head_dim, x.dtype, device),
        )
        x, shared = _own(x), (_own(text.flatten(0, 1)), _own(modulation.unflatten(1, (6, -1))), turns, layout)
        for block in self.blocks:
            if torch.is_grad_enabled() and self.gradient_checkpointing:
                x = self._gradient_checkpointing_func(block, x, *shared)
            else:
                x = block(x, *shared)

        shift, scale = (self.scale_shift_table + time[:, None]).unbind(1)
        x = _modulate(self.norm_out, x, shift, scale, segments)
        # The output layer has the channel fastest, and tokens have it slowest.
        output = self.proj_out(x).unflatten(1, (-1, config.out_channels)).transpose(1, 2).flatten(1)
        return F.pad(output, (0, 0, 0, len(hidden_states) - length))


class PackableBlock(transformer_wan.WanTransformerBlock):  # type: ignore[misc]
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
        pack: _Layout | None = None,
    ) -> Any:
        if pack is None:
            return super().forward(hidden_states, encoder_hidden_states, temb, rotary_emb)
        # Modulation stays one row per segment until it is used: per token, it is six times x in float32.
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + temb.float()).unbind(1)
        x, segments = hidden_states, pack.segments

        modulated = _modulate(self.norm1, x, shift, scale, segments)
        x = add_gated(x, _self_attention(self.attn1, modulated, rotary_emb, pack), gate, segments)
        del modulated
        x = x + _cross_attention(self.attn2, self.norm2(x.float()).type_as(x), encoder_hidden_states, pack)
        fed = self.ffn(_modulate(self.norm3, x, ffn_shift, ffn_scale, segments))
        return add_gated(x, fed, ffn_gate, segments)


class _PatchConv3d(nn.Conv3d):
    """On single patches a convolution is a matrix product, and that needs no plan from cuDNN for each N."""

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] != self.kernel_size:
            return super().forward(input)
        return F.linear(input.flatten(1), self.weight.flatten(1), self.bias)[..., None, None, None]


def _modulate(norm: nn.Module, x: Tensor, shift: Tensor, scale: Tensor, segments: Segments) -> Tensor:
    return modulate(norm(x.float()), 1 + scale.float(), shift.float(), segments, x.dtype)


def _self_attention(attn: Any, x: Tensor, turns: tuple[Tensor, Tensor], pack: _Layout) -> Any:
    query, key, value = _heads(attn, attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(x)), attn.to_v(x))
    attended = attend(
        rotate(query, *turns), rotate(key, *turns), value, pack.tokens, pack.tokens, pack.kernel
    )
    return attn.to_out[0](attended.flatten(1))


def _cross_attention(attn: Any, x: Tensor, text: Tensor, pack: _Layout) -> Any:
    query, key, value = _heads(attn, attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(text)), attn.to_v(text))
    attended = attend(query, key, value, pack.tokens, pack.text, pack.kernel)
    if pack.image is not None:
        image = pack.image_states
        key, value = _heads(attn, attn.norm_added_k(attn.add_k_proj(image)), attn.add_v_proj(image))
        attended = attended + attend(query, key, value, pack.tokens, pack.image, pack.kernel)
    return attn.to_out[0](attended.flatten(1))


def _heads(attn: Any, *projections: Tensor) -> list[Tensor]:
    """(tokens, heads, head width) in the values' dtype: under autocast, the norms give float32."""
    return [x.type_as(projections[-1]).unflatten(1, (attn.heads, -1)) for x in projections]


def _equal_spans(states: Tensor) -> Spans:
    return Spans.of(torch.arange(len(states) + 1) * states.shape[1], states.device)


def _own(view: Tensor) -> Tensor:
    """Compiled code guards the shape behind a view, so a batch of one would need its own graph."""
    return view.clone()
