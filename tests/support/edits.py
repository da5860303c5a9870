"""Small datasets for editing."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import reelfeed as rf
from reelfeed.training import train
from support.datasets import jsonl
from support.media import write_image, write_video

MODEL = "tiny:wan2.1-t2v"
PLAN = {"resolution": 96, "frames": [1, 5, 9]}
ENCODE = {"cache_dtype": "float32", "decode_workers": 1, "vit_resolution": 84, "vit_fps": 8}


def write_edits(root):
    """Four samples that share a reference: rv2v, i2i, t2v, and one whose answer has words and two images."""
    for number, name in enumerate(("before.mp4", "after.mp4", "alone.mp4")):
        write_video(root / name, 9, 64, 32, fps=16, tint=number)
    for number, name in enumerate(("before.png", "after.png", "second.png")):
        write_image(root / name, 32, 32, tint=number)
    write_image(root / "hat.png", 16, 48)

    def medium(path, role):
        return {"type": "video" if path.endswith("mp4") else "image", "path": path, "role": role}

    def text(words, role="user"):
        return {"type": "text", "text": words, "role": role}

    hat = medium("hat.png", "reference")
    samples = [
        {
            "messages": [
                medium("before.mp4", "source"),
                hat,
                text("add the hat"),
                medium("after.mp4", "target"),
            ]
        },
        {"messages": [medium("before.png", "source"), text("recolour"), medium("after.png", "target")]},
        {"messages": [text("stripes"), medium("alone.mp4", "target")]},
        {
            "task": "story",
            "messages": [
                text("take"),
                hat,
                text("twice"),
                text("Here:", "assistant"),
                medium("second.png", "target"),
                medium("after.png", "target"),
            ],
        },
    ]
    (root / "edits.jsonl").write_text(jsonl(*samples))
    return root / "edits.jsonl"


def encode_and_train(data, folder, planner, **options):
    """For `on_ranks`. Returns the fingerprint of the cache that it filled."""
    options |= {
        "batch_tokens": 60,
        "batches_per_step": 2,
        "balance_ranks": 2,
        "image_dropout": 0.5,
        "steps": 3,
    }
    train(data, MODEL, folder, planner=planner, scan_workers=1, eval_samples=0, **PLAN, **ENCODE, **options)
    return rf.Cache(folder / "cache").fingerprint


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def moments(seed, frames=1, height=4, width=4, channels=16):
    return torch.randn(1, 2 * channels, frames, height, width, generator=torch.Generator().manual_seed(seed))


def bernini_row(types, images=(), videos=(), feature_width=16, **columns):
    """`images` and `videos` are moments. Each gets two features for every frame of latents."""
    row = {"inputs": json.dumps([{"type": kind, "text": "edit it"} for kind in types]), "source_name": None}
    for kind, media in (("image", images), ("video", videos)):
        row[f"{kind}_vae_latents"] = [saved(each) for each in media]
        row[f"{kind}_grid_thw"] = [[each.shape[2], 2, 4] for each in media]
        row[f"{kind}_embeds"] = [
            saved(each.flatten()[: 2 * each.shape[2] * feature_width].view(-1, feature_width))
            for each in media
        ]
    return row | columns


def write_bernini(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path
