"""Builds the files that benchmarks/decode.py reads, from footage and photographs of your own.

python benchmarks/decode_corpus.py CORPUS --videos a.mp4 b.mp4 --photos *.jpg
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import av
import av.filter
import numpy as np
from PIL import Image, ImageOps

# name: width, height, frames
VIDEOS = {"256p": (340, 256, 300), "720p": (1280, 720, 300), "1080p": (1920, 1080, 160)}
# name: width, height, JPEG quality
PHOTOS = {"12mp": (4000, 3000, 92), "2mp": (1632, 1224, 90)}
# As in ImageNet: width, height, JPEG quality
SMALL_PHOTO, NUM_SMALL_PHOTOS = (500, 375, 95), 256
_BT709 = 1


def looped_frames(source: Path) -> Iterator[av.VideoFrame]:
    while True:
        with av.open(str(source)) as container:
            yield from container.decode(container.streams.best("video"))


def write_video(source: Path, path: Path, width: int, height: int, num_frames: int) -> None:
    """Scales the source and adds light grain, without which an enlarged picture is too easy to decode."""
    frames = itertools.islice(looped_frames(source), num_frames)
    first = next(frames)
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(first),
        graph.add("scale", f"{width}:{height}:flags=bicubic:force_original_aspect_ratio=increase"),
        graph.add("crop", f"{width}:{height}"),
        graph.add("format", "yuv420p"),
        graph.add("noise", "alls=3:allf=t"),
        graph.add("buffersink"),
    ).configure()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "medium", "crf": "22", "g": "250"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.colorspace, encoder.color_range = width, height, _BT709, 1
        encoder.thread_count = 1  # More threads would cut each frame into slices.
        for index, frame in enumerate(itertools.chain([first], frames)):
            graph.push(frame)
            scaled = graph.pull()
            scaled.pts, scaled.time_base, scaled.pict_type = index, 1 / encoder.framerate, 0
            container.mux(stream.encode(scaled))
        container.mux(stream.encode())


def write_mosaic(sources: list[Path], path: Path, width: int, height: int, quality: int) -> None:
    """Tiles photographs near their own resolution, so that the JPEG is as dense as a camera's."""
    tile_width, tile_height = 1000, 750
    mosaic = Image.new("RGB", (width, height))
    corners = itertools.product(range(0, width, tile_width), range(0, height, tile_height))
    for corner, source in zip(corners, itertools.cycle(sources)):
        with Image.open(source) as photo:
            mosaic.paste(ImageOps.fit(photo.convert("RGB"), (tile_width, tile_height)), corner)
    grain = np.random.default_rng(0).normal(0, 2, (height, width, 1)).astype(np.float32)
    Image.fromarray(np.clip(np.asarray(mosaic) + grain, 0, 255).astype(np.uint8)).save(path, quality=quality)


def write_small_photo(source: Path, path: Path, number: int, width: int, height: int, quality: int) -> None:
    """A random part of a photograph, with light grain."""
    random = np.random.default_rng(number)
    with Image.open(source) as photo:
        photo.draft("RGB", (2 * width, 2 * height))
        zoom = random.uniform(1, 1.5)
        larger = ImageOps.fit(photo.convert("RGB"), (round(zoom * width), round(zoom * height)))
    left, top = random.integers(0, np.subtract(larger.size, (width, height)), endpoint=True)
    part = np.asarray(larger)[top : top + height, left : left + width] + random.normal(
        0, 2, (height, width, 1)
    )
    Image.fromarray(np.clip(part, 0, 255).astype(np.uint8)).save(path, quality=quality)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, help="folder to fill; files that it has are kept")
    parser.add_argument("--videos", type=Path, nargs="+", required=True, help="real footage, of any size")
    parser.add_argument("--photos", type=Path, nargs="+", required=True, help="real photographs")
    args = parser.parse_args()

    jobs = [(f"photos/{name}.jpg", write_mosaic, args.photos, shape) for name, shape in PHOTOS.items()]
    for (name, shape), source in itertools.product(VIDEOS.items(), args.videos):
        jobs.append((f"{name}/{source.stem}.mp4", write_video, source, shape))
    for number, source in zip(range(NUM_SMALL_PHOTOS), itertools.cycle(args.photos)):
        jobs.append((f"small/{number:03}.jpg", write_small_photo, source, (number, *SMALL_PHOTO)))
    for name, write, source, shape in jobs:
        path = args.corpus / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = args.corpus / f"partial{path.suffix}"
            write(source, partial, *shape)
            partial.replace(path)
        print(f"{path}: {path.stat().st_size / 1e6:.2f} MB", flush=True)


if __name__ == "__main__":
    main()
