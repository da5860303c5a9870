"""From a waveform to LTX-2's audio latents, and back. diffusers has only the way back."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from reelfeed.families.runtime.checkpoints import Checkpoint
from reelfeed.families.runtime.components import load_components

_WINDOW_SAMPLES = 1024
_QUIETEST = 1e-5


def log_mel(waveform: Tensor, sample_rate: int, hop_samples: int, num_bins: int) -> Tensor:
    """(B, channels, S) -> (B, channels, S // hop + 1, bins): logarithms of magnitudes, in centred windows."""
    window = torch.hann_window(_WINDOW_SAMPLES, device=waveform.device)
    spectrum = torch.stft(
        waveform.flatten(0, 1).float(), _WINDOW_SAMPLES, hop_samples, window=window, return_complex=True
    )
    mel = spectrum.abs().mT @ _mel_filters(sample_rate, num_bins, waveform.device)
    return mel.clamp(min=_QUIETEST).log().reshape(*waveform.shape[:2], -1, num_bins)


@functools.cache
def _mel_filters(sample_rate: int, num_bins: int, device: torch.device) -> Tensor:
    """(frequencies, bins), on Slaney's scale and with equal areas."""
    from transformers.audio_utils import mel_filter_bank

    num_frequencies = _WINDOW_SAMPLES // 2 + 1
    filters = mel_filter_bank(num_frequencies, num_bins, 0, sample_rate / 2, sample_rate, "slaney", "slaney")
    return torch.from_numpy(filters).float().to(device)


class AudioEncoder:
    def __init__(self, checkpoint: Checkpoint, device: torch.device | str) -> None:
        self._vae = load_components(checkpoint, ["audio_vae"], device, torch.float32)["audio_vae"]
        del self._vae.decoder

    @torch.no_grad()
    def __call__(self, waveform: Tensor, num_latents: int) -> Tensor:
        vae, config = self._vae, self._vae.config
        # The VAE is causal, so latents past the clip's end can be dropped. Reflection needs half a window.
        needed = (num_latents - 1) * vae.temporal_compression_ratio * config.mel_hop_length
        waveform = F.pad(waveform, (0, max(0, max(needed, _WINDOW_SAMPLES // 2 + 1) - waveform.shape[-1])))
        mel = log_mel(waveform, config.sample_rate, config.mel_hop_length, config.mel_bins)
        raw = vae.encode(mel).latent_dist.mode()[:, :, :num_latents]  # (B, channels, L, bins)
        latents: Tensor = (raw.transpose(1, 2).flatten(2) - vae.latents_mean) / vae.latents_std
        return latents


@torch.no_grad()
def decode(checkpoint: Checkpoint, latents: Tensor) -> tuple[Tensor, int]:
    vae, vocoder = load_components(
        checkpoint, ["audio_vae", "vocoder"], latents.device, torch.float32
    ).values()
    raw = latents.float() * vae.latents_std + vae.latents_mean
    mel = vae.decode(raw.unflatten(2, (vae.config.latent_channels, -1)).transpose(1, 2)).sample
    return vocoder(mel), vocoder.config.output_sampling_rate
