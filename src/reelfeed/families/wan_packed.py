"""Wan's denoiser over one packed sequence of samples, on the stock modules and weights.

`enable_packing` gives the denoiser and its blocks a second way through `forward`, taken when they are called
with `pack`. So whatever wraps or hooks those calls (DDP, FSDP, checkpointing, compilation) works as before,
and all that describes a pack travels in arguments, where a recomputed block finds it unchanged.
"""

from typing import Any, NamedTuple

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_wan
from torch import Tensor, nn

from reelfeed.errors import ReelfeedError
from reelfeed.families.base import Batch
from reelfeed.families.rotary import rotary_phases
from reelfeed.families.segment_attention import Kernel, Spans, attend, choose_kernel


class _Layout(NamedTuple):
    """What every block of one call shares."""

    segment_ids: Tensor  # (N,): each token's row of the time embedding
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


def describe_pack(
    batch: Batch, noisy: Tensor, segment_ids: Tensor | None, source_ids: Tensor | None, phases: Tensor | None
) -> dict[str, Any]:
    """The `pack` argument of the denoiser."""
    bounds = batch["cu_seqlens"]
    if segment_ids is None:
        segment_ids = sample_of_tokens(bounds, noisy)
        if "grids" in batch:  # they stay on the CPU, so reading them does not wait for the device
            bounds = F.pad(batch["grids"].prod(dim=1).cumsum(dim=0), (1, 0))
    positions = batch["positions"] if phases is None else None
    return {
        "bounds": bounds,
        "segment_ids": segment_ids,
        "positions": positions,
        "source_ids": source_ids,
        "phases": phases,
    }


def sample_of_tokens(cu_seqlens: Tensor, tokens: Tensor) -> Tensor:
    """int64 (N,): the sample that each token belongs to. Padding counts as the last."""
    indices = torch.arange(len(tokens), device=tokens.device)
    return torch.bucketize(indices, cu_seqlens[1:-1].to(indices), right=True)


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
        bounds: Tensor,
        segment_ids: Tensor,
        positions: Tensor | None,
        source_ids: Tensor | None,
        phases: Tensor | None,
    ) -> Tensor:
        config, device = self.config, hidden_states.device
        tokens = Spans.of(bounds, device)
        length = int(tokens.on_cpu[-1])
        segment_ids = segment_ids[:length].to(device).clone()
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
            segment_ids=segment_ids,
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
        x = _modulate(self.norm_out, x, shift, scale, segment_ids)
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
        x, ids = hidden_states, pack.segment_ids

        attended = _self_attention(self.attn1, _modulate(self.norm1, x, shift, scale, ids), rotary_emb, pack)
        x = (x.float() + attended * gate.index_select(0, ids)).type_as(x)
        x = x + _cross_attention(self.attn2, self.norm2(x.float()).type_as(x), encoder_hidden_states, pack)
        fed = self.ffn(_modulate(self.norm3, x, ffn_shift, ffn_scale, ids))
        return (x.float() + fed.float() * ffn_gate.index_select(0, ids)).type_as(x)


def _modulate(norm: nn.Module, x: Tensor, shift: Tensor, scale: Tensor, ids: Tensor) -> Tensor:
    normed: Tensor = norm(x.float())
    return (normed * (1 + scale.float()).index_select(0, ids) + shift.float().index_select(0, ids)).type_as(x)


def _self_attention(attn: Any, x: Tensor, turns: tuple[Tensor, Tensor], pack: _Layout) -> Any:
    query, key, value = _heads(attn, attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(x)), attn.to_v(x))
    attended = attend(
        _rotate(query, *turns), _rotate(key, *turns), value, pack.tokens, pack.tokens, pack.kernel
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


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (
        torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1).flatten(-2).type_as(x)
    )


def _equal_spans(states: Tensor) -> Spans:
    return Spans.of(torch.arange(len(states) + 1) * states.shape[1], states.device)


def _own(view: Tensor) -> Tensor:
    """Compiled code guards the shape behind a view, so a batch of one would need its own graph."""
    return view.clone()
