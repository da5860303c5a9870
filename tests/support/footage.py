"""A small captioned folder, and the command line run in-process."""

import json

import reelfeed as rf
from reelfeed.cli import main
from support.media import write_image, write_video

MODEL = "tiny:wan2.1-t2v"
PLAN = {"resolution": 32, "frames": (1, 5)}
FLAGS = ["--model", MODEL, "--resolution", "32", "--frames", "1,5"]


def write_folder(folder, num_videos=3, num_images=2):
    for number in range(num_videos):
        write_video(folder / f"video{number}.mp4", 12, 48, 48, 16, tint=number)
        (folder / f"video{number}.txt").write_text(f"video number {number}")
    for number in range(num_images):
        write_image(folder / f"image{number}.png", 48, 48, tint=number + 0.5)
        (folder / f"image{number}.txt").write_text(f"image number {number}")
    return folder


def plan_of(folder, **options):
    return rf.plan(rf.scan(folder), MODEL, **PLAN | options)


def run_json(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def encode_counts(capsys, data, cache, *flags):
    """Latents and texts that the command encodes."""
    result = run_json(capsys, "encode", data, *FLAGS, "--cache", cache, *flags)
    return result["latents_encoded"], result["texts_encoded"]


def contents(cache, **options):
    """Each sample's batch by path and start, for comparing caches."""
    loader = rf.Loader(cache, **options)
    return {
        (row["path"], row["start_seconds"]): batch
        for batch in loader
        for row in loader.describe(batch)
        if row["path"]
    }
