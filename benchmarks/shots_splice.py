"""Splices real single shots into films whose transitions are known, for `shots_accuracy.py`.

    benchmarks/install_peers.sh PEERS
    PYTHONPATH=PEERS python benchmarks/shots_splice.py TAKES OUTPUT

Videos in TAKES should be single shots, so those in which PySceneDetect finds a cut are not used. OUTPUT gets
the films and a labels.json. Some shots get flashes or a fast pan, which are no transitions.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import scenedetect

import reelfeed as rf
from reelfeed.media import VIDEO_EXTENSIONS

HEIGHT, WIDTH, FPS = 180, 320, 25
SHOT_FRAMES, SHOTS_PER_FILM = 100, 13
KINDS = ("cut", "dissolve", "cut", "fade", "cut", "wipe", "dissolve")
LENGTHS = (6, 10, 12, 16, 20, 25, 36)  # of gradual transitions, in frames

Frames = np.ndarray  # float32 (T, H, W, 3)


def read_take(path: Path, rng: np.random.Generator) -> tuple[Frames, str | None]:
    """A shot, and what was done to it in order to fool a detector."""
    trap = rng.choice([None, None, None, "flash", "pan"])
    zoom = 2 if trap == "pan" else 1
    frames = rf.read_clip(path, SHOT_FRAMES, FPS, 0.3, HEIGHT * zoom, WIDTH * zoom).frames.transpose(
        0, 2, 3, 1
    )
    if trap == "pan":  # over a whole picture's width, in about half a second
        lefts = np.clip((np.arange(SHOT_FRAMES) - 44) / rng.integers(8, 16), 0, 1)
        lefts = np.rint(WIDTH * lefts**2 * (3 - 2 * lefts)).astype(int)
        top = HEIGHT // 2
        frames = np.stack(
            [each[top : top + HEIGHT, x : x + WIDTH] for each, x in zip(frames, lefts, strict=True)]
        )
    frames = frames.astype(np.float32)
    if trap == "flash":
        for start in (44, 52)[: rng.integers(1, 3)]:
            for offset, strength in enumerate((1, 0.6, 0.25)[: rng.integers(1, 4)]):
                lit = frames[start + offset]
                lit[:] = np.minimum(lit * (1 + strength) + strength * rng.uniform(40, 160), 255)
    return frames, trap


def blend(kind: str, old: Frames, new: Frames, rng: np.random.Generator) -> Frames:
    progress = ((np.arange(len(old)) + 1) / (len(old) + 1)).astype(np.float32)[:, None, None, None]
    if kind == "fade":
        level = rng.choice([0, 0, 255])
        return level + (np.where(progress < 0.5, old, new) - level) * np.abs(2 * progress - 1)
    if kind == "wipe":
        y, x = np.mgrid[0 : 1 : HEIGHT * 1j, 0 : 1 : WIDTH * 1j].astype(np.float32)[..., None]
        shapes = [x, 1 - x, y, 1 - y, (x + y) / 2, np.hypot(x - 0.5, y - 0.5) * 2**0.5]
        softness = rng.choice([0.001, 0.1])
        progress = np.clip((progress * (1 + softness) - shapes[rng.integers(len(shapes))]) / softness, 0, 1)
    return old + (new - old) * progress


def splice(
    takes: list[Path], kinds: Iterator[str], rng: np.random.Generator, output: Path
) -> dict[str, object]:
    labels: dict[str, list] = {"transitions": [], "kinds": [], "traps": [], "unsure": []}
    with av.open(str(output), "w") as container:
        stream = container.add_stream(
            "libx264", FPS, width=WIDTH, height=HEIGHT, options={"preset": "veryfast"}
        )
        count, tail = 0, np.zeros((0, HEIGHT, WIDTH, 3), np.float32)
        for number, path in enumerate(takes):
            frames, trap = read_take(path, rng)
            if trap:
                labels["traps"].append([(count + 42) / FPS, (count + 62) / FPS, trap])
            if number:
                frames[: len(tail)] = blend(labels["kinds"][-1], tail, frames[: len(tail)], rng)
                labels["transitions"].append([count / FPS, (count + len(tail)) / FPS])
            stop = SHOT_FRAMES
            if number + 1 < len(takes):
                labels["kinds"].append(kind := next(kinds))
                stop -= 0 if kind == "cut" else int(rng.choice(LENGTHS))
            for picture in frames[:stop].astype(np.uint8, order="C"):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            count, tail = count + stop, frames[stop:]
        container.mux(stream.encode())
    return {"seconds": count / FPS, **labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("takes", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--rounds", type=int, default=2, help="how often each take is used")
    arguments = parser.parse_args()
    takes = [path for path in sorted(arguments.takes.iterdir()) if path.suffix.lower() in VIDEO_EXTENSIONS]
    takes = [path for path in takes if rf.probe(path).duration_seconds >= SHOT_FRAMES / FPS + 0.6]
    takes = [
        path
        for path in takes
        if not scenedetect.detect(str(path), scenedetect.AdaptiveDetector(), end_time=5.0)
    ]
    arguments.output.mkdir(parents=True, exist_ok=True)
    rng, kinds, labels = np.random.default_rng(0), itertools.cycle(KINDS), {}
    for _ in range(arguments.rounds):
        order = [takes[place] for place in rng.permutation(len(takes))]
        for start in range(0, len(order), SHOTS_PER_FILM):
            name = f"film{len(labels):02}.mp4"
            labels[name] = splice(order[start : start + SHOTS_PER_FILM], kinds, rng, arguments.output / name)
    (arguments.output / "labels.json").write_text(json.dumps(labels))


if __name__ == "__main__":
    main()
