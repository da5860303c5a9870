"""Trains a small video classifier on generated clips: does the square move right, down, left or up?

    python examples/classify_clips.py

No single frame gives the answer, so the model learns only if the loader delivers frames in order.
"""

import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from torch import nn

import reelfeed as rf

MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))  # rows and columns per frame


def write_dataset(folder: Path, num_clips: int = 160) -> Path:
    """Writes the clips and their list of `path label`."""
    random = np.random.default_rng(0)
    lines = []
    for number in range(num_clips):
        label = number % len(MOVES)
        picture = np.full((48, 48, 3), random.integers(0, 80), np.uint8)
        picture[:16, :16] = random.integers(150, 256, 3)
        start = random.integers(0, 48, 2)
        with av.open(folder / f"{number}.mp4", "w") as container:
            stream = container.add_stream("libx264", 24, width=48, height=48)
            for time in range(24):
                frame = np.roll(picture, start + time * np.array(MOVES[label]), axis=(0, 1))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            container.mux(stream.encode())
        lines.append(f"{number}.mp4 {label}\n")
    (folder / "clips.csv").write_text("".join(lines))
    return folder / "clips.csv"


def train(clip_list: Path, epochs: int = 12) -> float:
    """Returns the accuracy on held-out files."""
    plan = rf.plan(
        rf.scan(clip_list), height=24, width=24, frames=6, frame_step=2, clips="random", holdout=0.25
    )
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv3d(3, 16, 3),
        nn.ReLU(),
        nn.Conv3d(16, 16, 3, stride=(1, 2, 2)),
        nn.ReLU(),
        nn.AdaptiveMaxPool3d(1),
        nn.Flatten(),
        nn.Linear(16, len(MOVES)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)

    def predict(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return model(batch["pixels"].transpose(1, 2) / 127.5 - 1)  # from (B, T, 3, H, W)

    for batch in rf.Loader(plan, batch_size=8, epochs=epochs, crop_scale=(0.6, 1.0)):
        losses = nn.functional.cross_entropy(predict(batch), batch["label"], reduction="none")
        (losses * batch["weight"]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        held_out = rf.Loader(plan, batch_size=8, split="holdout")
        hits = [(predict(batch).argmax(1) == batch["label"])[batch["weight"] > 0] for batch in held_out]
    return torch.cat(hits).float().mean().item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        accuracy = train(write_dataset(Path(temporary)))
    print(f"Accuracy on held-out clips: {accuracy:.0%}, where chance is {1 / len(MOVES):.0%}.")
