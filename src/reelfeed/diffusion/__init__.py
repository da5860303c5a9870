"""What a denoiser is trained to do: noise levels, noise and the loss."""
