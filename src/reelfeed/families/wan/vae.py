"""A faster encoder for the VAEs of Wan 2.1, Wan 2.2 and Qwen-Image, on their stock modules and weights.

diffusers feeds these encoders four frames at a time, and copies each activation several times to
normalise and pad it. Here:

- a chunk holds as many frames as fit a memory budget, and each causal convolution carries its last two
  input frames over to the next chunk;
- activations are channels-last, and spatial padding is left to the convolution;
- bias, norm and SiLU write straight into the next convolution's padded input. They see only (rows,
  channels), so one compiled kernel serves every bucket;
- images, whose past is all zeros, skip two thirds of each kernel.
"""

import importlib.util
import math
import shutil
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelfeed.families.runtime.encoders import VaeEncoder, signed_pixels

# Of a chunk's largest activation; about five such tensors are alive at once. It also keeps every tensor
# under 2**31 elements, above which cuDNN and Triton take slower paths.
_ACCELERATOR_CHUNK_BYTES = 2_500_000_000
_CPU_CHUNK_BYTES = 32_000_000
# About a hundred clips of 81 frames at 480p: an estimate of where compiling starts to pay.
_COMPILE_ABOVE_PIXELS = 3_000_000_000


class FastWanEncoder(VaeEncoder):
    def __init__(self, vae: Any, total_pixels: int = 0) -> None:
        super().__init__(vae)
        for module in vae.encoder.modules():
            if isinstance(module, nn.Conv3d | nn.Conv2d):
                layout = torch.channels_last_3d if isinstance(module, nn.Conv3d) else torch.channels_last
                module.weight.data = module.weight.data.contiguous(memory_format=layout)
        self.chunk_bytes = _CPU_CHUNK_BYTES if vae.device.type == "cpu" else _ACCELERATOR_CHUNK_BYTES
        self._patch_size: int = vae.config.get("patch_size") or 1
        self._time_ratio: int = 2 ** sum(vae.temperal_downsample)
        self._last_chunk_bytes: int | None = None  # None: the last chunk was the smallest possible
        self._activate: Callable[..., None] = _activate
        self._add: Callable[..., None] = _add
        if total_pixels >= _COMPILE_ABOVE_PIXELS and _can_compile(vae.device):
            self.compile()

    def compile(self, backend: Any = "inductor") -> None:
        self._activate = _compile_for_any_rows(_activate, backend)
        self._add = _compile_for_any_rows(_add, backend)

    def shrink(self) -> bool:
        if self._last_chunk_bytes is None:
            return False
        self.chunk_bytes = self._last_chunk_bytes = self._last_chunk_bytes // 2
        return True

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        batch_size, frames, _, height, width = pixels.shape
        channels = self.vae.encoder.conv_in.out_channels
        frame_bytes = height * width // self._patch_size**2 * channels * self.vae.dtype.itemsize
        # Images are encoded many at a time. Clips go one by one, in chunks of whole latent frames.
        unit, num_units = (1, batch_size) if frames == 1 else (self._time_ratio, frames // self._time_ratio)
        num_chunks = math.ceil(num_units / max(1, self.chunk_bytes // (unit * frame_bytes)))
        chunk_size = unit * math.ceil(num_units / num_chunks)
        self._last_chunk_bytes = chunk_size * frame_bytes if chunk_size > unit else None

        if frames == 1:
            return torch.cat([self._encode(images, None) for images in pixels.split(chunk_size)])
        clips = []
        for clip in pixels.split(1):
            past: dict[nn.Module, Tensor] = {}
            chunks = clip.tensor_split(list(range(1 + chunk_size, frames, chunk_size)), dim=1)
            clips.append(torch.cat([self._encode(chunk, past) for chunk in chunks], dim=2))
        return torch.cat(clips)

    # Below, x is contiguous (B, T, H, W, C). `past` holds each causal layer's last input frames, and B is 1;
    # or it is None for images, and T is 1.

    def _encode(self, pixels: Tensor, past: dict[nn.Module, Tensor] | None) -> Tensor:
        encoder, p = self.vae.encoder, self._patch_size
        # Patches become channels in diffusers' order: colour, column, row.
        patches = pixels.unflatten(4, (-1, p)).unflatten(3, (-1, p)).permute(0, 1, 3, 5, 2, 6, 4)
        x = signed_pixels(patches.flatten(4).contiguous(), self.vae.dtype)
        x = self._causal_conv(encoder.conv_in, x, past).add_(encoder.conv_in.bias)
        middle = encoder.mid_block
        for layer in (*encoder.down_blocks, middle.resnets[0], middle.attentions[0], middle.resnets[1]):
            x = self._layer(layer, x, past)
        x = self._causal_conv(encoder.conv_out, x, past, encoder.norm_out).add_(encoder.conv_out.bias)
        return _pointwise(self.vae.quant_conv, x).movedim(-1, 1)

    def _layer(self, layer: Any, x: Tensor, past: dict[nn.Module, Tensor] | None) -> Tensor:
        # Wan's and Qwen-Image's classes differ only in name, so a layer is known by its parts.
        if hasattr(layer, "conv_shortcut"):
            y = self._causal_conv(layer.conv1, x, past, layer.norm1)
            y = self._causal_conv(layer.conv2, y, past, layer.norm2, layer.conv1.bias)
            skip = x if isinstance(layer.conv_shortcut, nn.Identity) else _pointwise(layer.conv_shortcut, x)
            self._add(_rows(y), _rows(skip), layer.conv2.bias.detach())
            return y
        if hasattr(layer, "resample"):
            return _downsample(layer, x, past)
        if hasattr(layer, "avg_shortcut"):  # Wan 2.2: a whole level, with a shortcut around it
            skip = layer.avg_shortcut(x.movedim(-1, 1)).movedim(1, -1)
            for part in filter(None, (*layer.resnets, layer.downsampler)):
                x = self._layer(part, x, past)
            return x.add_(skip)
        attended: Tensor = layer(x.movedim(-1, 1))  # attention, within each frame
        return attended.movedim(1, -1).contiguous()

    def _causal_conv(
        self,
        conv: Any,
        x: Tensor,
        past: dict[nn.Module, Tensor] | None,
        norm: Any = None,
        input_bias: Tensor | None = None,
    ) -> Tensor:
        """conv(silu(norm(x + input_bias))), or conv(x) with no norm. Its own bias is left to the caller."""
        # Images get a spare frame too: compiled code would need another graph for an offset of zero.
        lead = 1 if past is None else 2
        padded = x.new_empty(lead + x.shape[0] * x.shape[1], *x.shape[2:])
        if norm is None:
            padded[lead:] = x.flatten(0, 1)
        else:
            bias = None if input_bias is None else input_bias.detach()
            self._activate(_rows(padded[lead:]), _rows(x), norm.gamma.flatten().detach(), bias)
        if past is None:
            y = F.conv2d(padded[lead:].movedim(-1, 1), conv.weight[:, :, -1], padding=1).unsqueeze(2)
        else:
            padded[:lead] = past.get(conv, 0)
            past[conv] = padded[-lead:].clone()
            y = F.conv3d(padded[None].movedim(-1, 1), conv.weight, padding=(0, 1, 1))
        return y.movedim(1, -1).contiguous()


def _downsample(layer: Any, x: Tensor, past: dict[nn.Module, Tensor] | None) -> Tensor:
    frames = F.pad(x.flatten(0, 1), (0, 0, 0, 1, 0, 1)).movedim(-1, 1)
    halved: Tensor = layer.resample[1](frames)
    x = halved.movedim(1, -1).contiguous().view(*x.shape[:2], *halved.shape[2:], -1)
    if layer.mode != "downsample3d" or past is None:
        return x
    # A clip's first frame passes through; every later pair is merged with the frame before it.
    is_first_chunk = layer not in past
    padded = x if is_first_chunk else torch.cat([past[layer], x], dim=1)
    past[layer] = x[:, -1:].clone()
    conv = layer.time_conv
    merged = F.conv3d(padded.movedim(-1, 1), conv.weight, conv.bias, conv.stride).movedim(1, -1)
    return (torch.cat([x[:, :1], merged], dim=1) if is_first_chunk else merged).contiguous()


def _pointwise(conv: Any, x: Tensor) -> Tensor:
    return F.linear(x, conv.weight.flatten(1), conv.bias)


def _rows(x: Tensor) -> Tensor:
    # Detached, it is no view, so compiled code guards nothing about the tensor behind it.
    return x.view(-1, x.shape[-1]).detach()


def _activate(out: Tensor, x: Tensor, gamma: Tensor, bias: Tensor | None) -> None:
    # The stock norm divides by max(length, 1e-12).
    normed = F.rms_norm(x if bias is None else x + bias, gamma.shape, gamma, eps=1e-24 / len(gamma))
    out.copy_(F.silu(normed, inplace=True))


def _add(out: Tensor, skip: Tensor, bias: Tensor) -> None:
    out.add_(bias).add_(skip)


def _compile_for_any_rows(function: Callable[..., None], backend: Any) -> Callable[..., None]:
    """Compiles once per channel count."""
    compiled = torch.compile(function, backend=backend, dynamic=False)

    def call(out: Tensor, x: Tensor, *weights: Tensor | None) -> None:
        for rows in (out, x):
            torch._dynamo.maybe_mark_dynamic(rows, 0)
        compiled(out, x, *weights)

    return call


def _can_compile(device: torch.device) -> bool:
    # Triton builds its launchers with a C compiler, which many container images lack.
    has_tools = importlib.util.find_spec("triton") and (shutil.which("gcc") or shutil.which("clang"))
    return device.type == "cuda" and bool(has_tools)
