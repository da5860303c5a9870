"""The part of a spec that every image family shares."""

from typing import Any

from reelfeed.families.spec import ModelSpec


def image_spec(family: str, channels: int, halvings: int, patch_side: int, **fields: Any) -> ModelSpec:
    """`halvings` counts how often the VAE halves each side. `fields` are the rest of the spec."""
    return ModelSpec(
        family=family,
        latent_channels=channels,
        space_ratio=2**halvings,
        time_ratio=1,
        patch=(1, patch_side, patch_side),
        pixel_multiple=patch_side * 2**halvings,
        fps=None,
        default_resolution=1024,
        **fields,
    )
