"""What the contract test needs to drive a family's stock pipeline."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F

PROMPTS = ['a red fox runs past a sign that says "go"', "snow"]


def flow_sigma(timestep):
    return timestep / 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    # Arguments of the pipeline's call, besides prompt, size, steps and generator. They turn off
    # classifier-free guidance, so that each step calls the denoiser once.
    call: dict = dataclasses.field(default_factory=lambda: {"guidance_scale": 1.0})
    # Changes the loaded pipeline, where arguments cannot.
    prepare: Callable = lambda pipeline: None
    # The pipeline class, if not the checkpoint's own. With `image`, it gets the clip's first frame.
    pipeline_class: str | None = None
    image: bool = False
    # From what the denoiser is given: the noise level, and the noisy latents as (B, C, T, H, W).
    time_argument: str = "timestep"
    sigma: Callable = flow_sigma
    latents: Callable = lambda inputs, shape: inputs[:, : shape[1]].reshape(shape)
    # From (B, C, T, H, W) to the layout of the denoiser's output.
    output: Callable = lambda prediction: prediction
    # For a denoiser with a second stream, from its arguments: its other outputs, and our batch's fields.
    further_outputs: Callable = lambda arguments: []
    batch_of_call: Callable = lambda arguments: {}
    # Fields added to our batch, such as the guidance that `call` asks for.
    batch: dict = dataclasses.field(default_factory=dict)
    # Takes the denoiser's arguments by name, ours or the pipeline's, and removes what cannot matter,
    # such as masked padding. The denoiser's outputs for both are compared too, which checks that claim.
    comparable: Callable = lambda arguments: arguments
    # Of the latents that the pipeline recovers.
    tolerance: float = 1e-3


def smooth_pixels(batch_size, frames, height, width, seed=0):
    """uint8 (B, T, 3, H, W)."""
    corners = torch.rand(batch_size, 3, 2, 3, 3, generator=torch.Generator().manual_seed(seed))
    video = F.interpolate(corners, (frames, height, width), mode="trilinear")
    return (video * 255).to(torch.uint8).transpose(1, 2).contiguous()


def randomise_lora(denoiser, seed=0):
    """A new LoRA changes nothing until its up matrices leave zero."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in denoiser.named_parameters():
        if ".lora_B." in name:
            weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
