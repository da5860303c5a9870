"""How well the schedule fills batches and balances ranks on the typical mix of shapes. Nothing is timed.

python benchmarks/balance.py
"""

import json
from pathlib import Path

import numpy as np
from harness import print_table

import reelfeed as rf

BUDGET = 32768
SEEDS = range(10)
# samples, ranks, options, most idle share, least fill, least share of steps that hold images
CASES = [
    (100_000, 64, {}, 0.01, 0.80, 0),
    (100_000, 64, {"pack": True}, 0.015, 0.99, 0),
    (500, 8, {}, 0.08, 0.60, 0),
    (100_000, 8, {"batches_per_step": 64}, 0.01, 0, 0.45),
    (100_000, 64, {"balance_ranks": 1}, 1, 0, 0),
]


def typical_shapes(count, seed=0):
    """(count, 3) of frames, height and width, drawn from mixed.json."""
    rows = np.array(json.loads(Path(__file__).with_name("mixed.json").read_text())["shapes"])
    chosen = np.random.default_rng(seed).choice(len(rows), count, p=rows[:, 3] / rows[:, 3].sum())
    return rows[:, :3].astype(np.int64)[chosen]


def measure(count, ranks, options, seed):
    """From the sample ids of the public preview, and Wan 1.3B's cost as mixed.json states it."""
    shapes = typical_shapes(count, seed)
    frames, height, width = shapes.T
    tokens = ((frames - 1) // 4 + 1) * (height // 16) * (width // 16)
    d, f = 1536, 8960
    cost = 2.0 * tokens * (6 * d**2 + 2 * d * f) + 4 * tokens * 512 * d + 4 * 512 * d**2 + 4 * tokens**2 * d

    data = rf.synthetic.latents(shapes, model="wan2.1-t2v")
    steps = list(rf.Loader(data, batch_tokens=BUDGET, world_size=ranks, seed=seed, **options).preview())
    groups = [step[start : start + ranks] for step in steps for start in range(0, len(step), ranks)]
    visits = np.bincount(np.concatenate([batch for step in steps for batch in step]), minlength=count)
    return (
        np.abs(visits - 1).sum(),
        1 - cost.sum() / sum(ranks * max(cost[batch].sum() for batch in group) for group in groups),
        tokens.sum() / (len(groups) * ranks * BUDGET),
        np.mean([(frames[np.concatenate(step)] == 1).any() for step in steps]),
    )


def main():
    rows = []
    for count, ranks, options, most_idle, least_fill, least_images in CASES:
        wrong, idle, fill, images = np.transpose([measure(count, ranks, options, seed) for seed in SEEDS])
        targets = {
            f"idle < {most_idle:.1%}": (most_idle < 1, idle.max() < most_idle),
            f"fill > {least_fill:.0%}": (least_fill, fill.min() > least_fill),
            f"images > {least_images:.0%}": (least_images, images.min() > least_images),
        }
        results = {name: is_met for name, (is_set, is_met) in targets.items() if is_set}
        verdict = "met" if all(results.values()) and not wrong.any() else "MISSED"
        rows.append(
            [
                f"{count:,}",
                ranks,
                ", ".join(f"`{name}={value}`" for name, value in options.items()),
                int(wrong.sum()),
                f"{idle.mean():.2%} ({idle.max():.2%})",
                f"{fill.mean():.1%} ({fill.min():.1%})",
                f"{images.mean():.1%} ({images.min():.1%})",
                f"{', '.join(results)}: {verdict}" if results else "",
            ]
        )
    print(f"Mean (worst) of {len(SEEDS)} draws of the data.\n")
    print_table(
        ["Samples", "Ranks", "Options", "Lost or repeated", "Idle", "Fill", "Steps with images", "Target"],
        rows,
    )


if __name__ == "__main__":
    main()
