"""Trains a tiny Wan to recolour pictures, and shows on held-out pairs that it reads its source.

    python examples/edit_pairs.py [FOLDER]

It takes a few minutes on a CPU, and downloads nothing.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from diffusers import WanTransformer3DModel
from PIL import Image

import reelfeed as rf

MODEL = "tiny:wan2.1-t2v"
PROMPT = "swap red and blue"
NUM_PAIRS, SIDE, STEPS = 400, 48, 600
SIGMAS = (0.3, 0.6, 0.9)


def write_pairs(folder: Path) -> None:
    """Blends of random colours in `source`, and the same with two channels swapped in `target`."""
    random = np.random.default_rng(0)
    for name in ("source", "target"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(NUM_PAIRS):
        corners = Image.fromarray(random.integers(0, 256, (2, 2, 3), np.uint8))
        source = corners.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        source.save(folder / f"source/{number}.png")
        Image.merge("RGB", source.split()[::-1]).save(folder / f"target/{number}.png")
        (folder / f"target/{number}.txt").write_text(PROMPT)


def reelfeed(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "reelfeed", *map(str, arguments)], check=True)


@torch.no_grad()
def held_out_losses(run: Path) -> tuple[float, float]:
    """The loss with each pair's own source, and with the next pair's, on the same noise."""
    model = rf.families.load(MODEL)
    denoiser = WanTransformer3DModel.from_pretrained(run / "transformer")
    model.enable_packing(denoiser)
    [batch] = rf.Loader(rf.Cache(run / "cache"), batch_size=NUM_PAIRS, split="holdout")
    is_target, num_pairs = batch["is_target"], len(batch["sample_id"])
    sources, targets = batch["tokens"][~is_target].float(), batch["tokens"][is_target].float()
    noise = torch.randn(targets.shape, generator=torch.Generator().manual_seed(0))

    def loss(sources: torch.Tensor, sigma: float) -> float:
        tokens = torch.empty(batch["tokens"].shape)
        tokens[~is_target], tokens[is_target] = sources, (1 - sigma) * targets + sigma * noise
        sigmas = torch.full((num_pairs,), sigma)
        predicted = model.predict_packed(denoiser, tokens, sigmas, batch, source_ids=batch["source_ids"])
        return torch.nn.functional.mse_loss(predicted[is_target], noise - targets).item()

    shuffled = sources.roll(len(sources) // num_pairs, 0)
    right, wrong = (np.mean([loss(each, sigma) for sigma in SIGMAS]) for each in (sources, shuffled))
    return right, wrong


def main(folder: Path) -> None:
    write_pairs(folder / "pairs")
    run = folder / "run"
    data = (folder / "pairs/target", "--control", folder / "pairs/source", "--resolution", SIDE)
    training = ("--method", "full", "--steps", STEPS, "--batch-size", 16, "--holdout", 0.1)
    rate = ("--learning-rate", 3e-3, "--lr-schedule", "cosine", "--lr-warmup-steps", 20)
    reelfeed("train", *data, "--model", MODEL, "--output", run, *training, *rate)

    edit = ("--sample-source", folder / "pairs/source/0.png", "--prompt", PROMPT, "--sample-guidance", 1)
    reelfeed("sample", "--model", MODEL, "--weights", run, *edit, "--output", folder / "edit.png")

    right, wrong = held_out_losses(run)
    print(f"Held-out loss: {right:.3f} with the right source, {wrong:.3f} with a wrong one.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="edit-pairs-")))
