"""What the families share: checkpoints, encoders, LoRAs, sampling and tiny models."""
