"""Caches as NeMo Automodel's preprocessing writes them."""

import json

import torch


def write_nemo(folder, samples, kind):
    """A sample's bucket follows from its latents."""
    items = []
    for number, sample in enumerate(samples):
        height, width = (8 * side for side in sample.get("latent", sample.get("video_latents")).shape[-2:])
        (folder / f"{width}x{height}").mkdir(parents=True, exist_ok=True)
        torch.save(sample, folder / f"{width}x{height}/{number}.meta")
        items.append(
            {
                "cache_file": f"/another/machine/{width}x{height}/{number}.meta",
                f"{kind}_path": f"{number}",
                "bucket_resolution": [width, height],
                "original_resolution": [640, 300],
                "prompt": f"prompt {number}",
                "bucket_id": 7,
                "aspect_ratio": 2.1,
            }
        )
    (folder / "metadata_shard_0000.json").write_text(json.dumps(items))
    (folder / "metadata.json").write_text(json.dumps({"shards": ["metadata_shard_0000.json"]}))
    return folder


def video_sample(seed, channels=16, text_width=8, grid=(3, 4, 8), **more):
    generator = torch.Generator().manual_seed(seed)
    text = torch.zeros(1, 226, text_width)
    text[:, : 3 + seed] = torch.randn(3 + seed, text_width, generator=generator)
    return {
        "video_latents": torch.randn(1, channels, *grid, generator=generator).half(),
        "text_embeddings": text,
        **more,
    }
