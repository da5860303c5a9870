"""Caches the features of DINOv2 once, and trains a linear probe on them.

    python examples/probe_features.py                # On generated pictures of four shapes.
    python examples/probe_features.py photos cache   # On a folder with a subfolder for each class.

It downloads facebook/dinov2-small, which has 88 MB. With a cache folder, a second run encodes nothing.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from transformers import AutoModel

import reelfeed as rf

MODEL = "facebook/dinov2-small"
CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 60}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_dataset(folder: Path, per_class: int = 50) -> Path:
    """Shapes in any colour, size, place and turn."""
    random = np.random.default_rng(0)
    for name, corners in CORNERS.items():
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            ground, paint = (tuple(random.integers(low, low + 100, 3).tolist()) for low in (0, 155))
            picture = Image.new("RGB", (112, 112), ground)
            circle = [*random.uniform(44, 68, 2).tolist(), random.uniform(28, 42)]
            ImageDraw.Draw(picture).regular_polygon(circle, corners, random.uniform(0, 360), paint)
            picture.save(folder / name / f"{number}.png")
    return folder


def cache_features(data: Path, folder: Path, side: int = 112) -> rf.Cache:
    model = AutoModel.from_pretrained(MODEL).to(DEVICE).eval()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=DEVICE)[..., None, None]

    def encoder(pixels: Tensor) -> dict[str, Tensor]:
        frames = (pixels.flatten(0, 1) / 255 - mean) / std  # from uint8 (B, T, 3, H, W)
        features = model(frames).pooler_output.unflatten(0, pixels.shape[:2])
        return {"features": features.mean(1)}  # (B, 384)

    catalog = rf.scan(data, layout="imagenet")
    plan = rf.plan(catalog, height=side, width=side, upscale=True, holdout=0.25)
    return rf.encode(plan, folder, encoder=encoder, identity="dinov2-small@1", device=DEVICE)


def train_probe(cache: rf.Cache, num_classes: int, epochs: int = 20) -> float:
    """Returns the accuracy on held-out files."""
    torch.manual_seed(0)
    probe = nn.Linear(384, num_classes)
    optimizer = torch.optim.AdamW(probe.parameters(), 2e-3)
    for batch in rf.Loader(cache, batch_size=32, epochs=epochs):
        losses = nn.functional.cross_entropy(probe(batch["features"]), batch["label"], reduction="none")
        (losses * batch["weight"]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        held_out = rf.Loader(cache, batch_size=32, split="holdout")
        hits = [(probe(each["features"]).argmax(1) == each["label"])[each["weight"] > 0] for each in held_out]
    return torch.cat(hits).float().mean().item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        data = Path(sys.argv[1]) if sys.argv[1:] else write_dataset(Path(temporary, "shapes"))
        cache = cache_features(data, Path(sys.argv[2]) if sys.argv[2:] else Path(temporary, "cache"))
        num_classes = len(rf.scan(data, layout="imagenet").label_names)
        accuracy = train_probe(cache, num_classes)
    print(f"Accuracy on {cache.held_out.sum()} held-out pictures of {num_classes} classes: {accuracy:.0%}.")
