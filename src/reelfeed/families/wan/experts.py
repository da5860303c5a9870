"""Wan 2.2 A14B: Wan 2.1 with one denoiser for high noise and another for low."""

from reelfeed.families.wan.i2v import CONDITIONED, Wan21ImageToVideo
from reelfeed.families.wan.t2v import (
    DENOISER_14B,
    TINY_DENOISER,
    TINY_VAE,
    VAE,
    Wan21TextToVideo,
    wan_configs,
)


class Wan22TextToVideo(Wan21TextToVideo):
    family = "wan2.2-t2v"
    default_checkpoint = "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
    denoiser_components = ("transformer", "transformer_2")
    real_configs = wan_configs(DENOISER_14B, VAE, shift=3.0, boundary_ratio=0.875)
    tiny_configs = wan_configs(TINY_DENOISER, TINY_VAE, shift=3.0, boundary_ratio=0.875)
    sampling_steps = 40
    sampling_guidance = 4.0

    @property
    def experts(self) -> dict[str, tuple[float, float]]:
        boundary = self.checkpoint.known_configs["model_index"]["boundary_ratio"]
        return {"transformer": (boundary, 1.0), "transformer_2": (0.0, boundary)}


class Wan22ImageToVideo(Wan22TextToVideo, Wan21ImageToVideo):
    family = "wan2.2-i2v"
    default_checkpoint = "Wan-AI/Wan2.2-I2V-A14B-Diffusers"
    latent_components = ("vae",)  # no CLIP
    lora_targets = Wan21TextToVideo.lora_targets
    real_configs = wan_configs(DENOISER_14B | CONDITIONED, VAE, shift=3.0, boundary_ratio=0.9)
    tiny_configs = wan_configs(TINY_DENOISER | CONDITIONED, TINY_VAE, shift=3.0, boundary_ratio=0.9)
    sampling_guidance = 3.5
