"""Real files to try things on: a tiny model, and captioned footage of shapes that move over a sky."""

import itertools
import os
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

from reelfeed import families
from reelfeed.errors import ReelfeedError

_COLOURS = {"red": (220, 50, 47), "yellow": (250, 200, 30), "green": (60, 180, 90), "violet": (130, 80, 220)}
_SKIES = {"day": ((90, 160, 240), (225, 240, 255)), "dusk": ((40, 40, 110), (250, 150, 90))}
_MOVES = {"right": (1, 0), "down": (0, 1), "left": (-1, 0), "up": (0, -1)}
_SIDES = {"ball": 48, "square": 4, "triangle": 3}
# extension, codec, width, height, frames per second, seconds
_VIDEOS = (
    ("mp4", "libx264", 320, 180, Fraction(30), 2.0),
    ("mov", "libx264", 180, 320, Fraction(30000, 1001), 1.5),
    ("mkv", "libx264", 240, 240, Fraction(25), 0.8),
    ("webm", "libvpx", 320, 180, Fraction(24), 0.7),
    ("mp4", "libx264", 256, 192, Fraction(60), 1.2),
)
_IMAGES = (("jpg", 480, 270), ("png", 256, 256), ("webp", 270, 480))
_NUM_VIDEOS = 15


def save_tiny_model(family: str, folder: str | os.PathLike[str]) -> Path:
    """Writes a family's tiny model, with random weights, as a diffusers folder.

    Args:
        family: The family's name, such as "wan2.1-t2v".
        folder: A new or empty folder.

    Returns:
        The folder, which can be passed wherever a model is named.
    """
    model, folder = families.load(f"tiny:{family.removeprefix('tiny:')}"), Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ReelfeedError(
            f"{folder} is not an empty folder, and a model saved there could replace another."
        )
    shutil.copytree(model.checkpoint.folder(), folder, dirs_exist_ok=True)
    return folder


def write_footage(folder: Path) -> None:
    """Also writes one picture without a caption, and one video too short to use, as real folders have."""
    folder.mkdir(parents=True, exist_ok=True)
    scenes = itertools.product(_COLOURS, _SIDES, _SKIES)
    for number, ((colour, shape, sky), move) in enumerate(zip(scenes, itertools.cycle(_MOVES))):
        stem = folder / f"{colour}_{shape}_{sky}"
        if number < _NUM_VIDEOS:
            extension, codec, width, height, rate, seconds = _VIDEOS[number % len(_VIDEOS)]
            offsets = np.linspace(-0.3, 0.3, round(rate * seconds))[:, None] * _MOVES[move]
            frames = [_draw(width, height, colour, shape, sky, *offset) for offset in offsets]
            _write_video(stem.with_suffix(f".{extension}"), frames, codec, rate)
            caption = f"A {colour} {shape} moves {move} across the {sky} sky."
        else:
            extension, width, height = _IMAGES[number % len(_IMAGES)]
            _draw(width, height, colour, shape, sky).save(stem.with_suffix(f".{extension}"))
            caption = f"A {colour} {shape} in the {sky} sky."
        stem.with_suffix(".txt").write_text(caption, encoding="utf-8")

    picture = _draw(320, 240, "yellow", "ball", "dusk", 0.2, 0.2)
    picture.save(folder / "a_setting_sun.png")
    _write_video(folder / "a_blink.mp4", [picture] * 3, "libx264", Fraction(30))


def _draw(
    width: int, height: int, colour: str, shape: str, sky: str, x: float = 0, y: float = 0
) -> Image.Image:
    """`x` and `y` move the shape from the centre, as shares of the width and height."""
    gradient = np.linspace(*_SKIES[sky], height).astype(np.uint8)  # (H, 3)
    image = Image.fromarray(np.repeat(gradient[:, None], width, axis=1))
    circle = (width * (0.5 + x), height * (0.5 + y), min(width, height) / 4)
    ImageDraw.Draw(image).regular_polygon(circle, _SIDES[shape], fill=_COLOURS[colour])
    return image


def _write_video(path: Path, frames: list[Image.Image], codec: str, rate: Fraction) -> None:
    # Without bitexact, Matroska gets a random id, and the cache would take every rerun for new content.
    with av.open(str(path), "w", container_options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream(codec, rate, width=frames[0].width, height=frames[0].height)
        assert isinstance(stream, av.VideoStream)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame))))
        container.mux(stream.encode())
