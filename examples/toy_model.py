"""The data and the model that ddp_loop.py, accelerate_loop.py and lightning_loop.py share."""

import argparse
from pathlib import Path

import torch

import reelfeed as rf

LOADER_OPTIONS = {"batch_tokens": 64, "batches_per_step": 4, "balance_ranks": 2}
LEARNING_RATE = 0.1


def parse_flags():
    parser = argparse.ArgumentParser()
    parser.add_argument("--output", type=Path, required=True, help="Holds the checkpoint to resume from.")
    parser.add_argument("--steps", type=int, default=20, help="Stop after this optimizer step.")
    return parser.parse_args()


def load_data():
    """Images and videos of several shapes. With your own data, return rf.Cache("cache/")."""
    return rf.synthetic.latents([(1, 64, 64), (1, 64, 96), (5, 64, 64), (9, 64, 64)] * 10)


class ToyDenoiser(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.convolution = torch.nn.Conv3d(channels, channels, kernel_size=3, padding=1)

    def forward(self, latents, seeds):
        """The flow-matching loss of each sample, (B,), from latents (B, C, T, H, W)."""
        # Noise from the visit's seed is the same after a resume, on any number of ranks.
        generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
        noise = torch.stack([torch.randn(latents.shape[1:], generator=each) for each in generators])
        sigma = torch.stack([torch.rand(1, 1, 1, 1, generator=each) for each in generators])
        latents, noise, sigma = latents.float(), noise.to(latents.device), sigma.to(latents.device)
        velocity = self.convolution(torch.lerp(latents, noise, sigma))
        return (velocity - (noise - latents)).square().flatten(1).mean(1)


def make_model(data):
    torch.manual_seed(0)
    return ToyDenoiser(data.spec.latent_channels)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9)
