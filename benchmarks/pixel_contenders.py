"""Pipelines that turn JPEG files into uint8 batches (B, 3, H, W) of random crops, for pixel_loader.py.

Each is built once, and gives a function that yields an epoch's batches.
"""

import math
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

SIDE, BATCH_SIZE, CROP_SCALE, CROP_RATIO = 224, 64, (0.08, 1.0), (3 / 4, 4 / 3)

# Pillow's arrays are read-only, and a DataLoader only reads them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def draw_box(width, height):
    """Left, top, width and height, drawn as torchvision's RandomResizedCrop draws them."""
    for _ in range(10):
        area = width * height * random.uniform(*CROP_SCALE)
        ratio = math.exp(random.uniform(*map(math.log, CROP_RATIO)))
        columns, rows = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if columns <= width and rows <= height:
            return random.randint(0, width - columns), random.randint(0, height - rows), columns, rows
    return 0, 0, width, height


def reference_picture(path, box):
    from PIL import Image

    left, top, width, height = box
    with Image.open(path) as image:
        crop = image.crop((left, top, left + width, top + height))
    return np.asarray(crop.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def pillow_picture(path, box, kind):
    """These crops are too small for `Image.draft` to help, or for OpenCV's reduced decoding."""
    from PIL import Image

    left, top, width, height = box
    corners = (left, top, left + width, top + height)
    with Image.open(path) as image:
        return np.asarray(image.resize((SIDE, SIDE), Image.Resampling[kind.upper()], corners))


def opencv_picture(path, box, kind):
    import cv2

    cv2.setNumThreads(1)
    left, top, width, height = box
    picture = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    interpolation = {"bilinear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA}[kind]
    return cv2.resize(
        picture[top : top + height, left : left + width], (SIDE, SIDE), interpolation=interpolation
    )


def spdl_frames(path, box, kind):
    import spdl.io

    left, top, width, height = box
    scale = f"scale={SIDE}:{SIDE}:flags={kind}" + "+full_chroma_int" * (kind == "bicubic")
    steps = f"crop={width}:{height}:{left}:{top}:exact=1,{scale},format=rgb24"
    config = spdl.io.decode_config(decoder_options={"threads": "1"})
    return spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=steps, decode_config=config)


def spdl_picture(path, box, kind):
    import spdl.io

    return spdl.io.to_numpy(spdl.io.convert_frames(spdl_frames(path, box, kind)))


def reelfeed_picture(path, box, kind):
    from reelfeed import media

    out = np.empty((1, 3, SIDE, SIDE), np.uint8)
    with media.open_media(path) as opened:
        opened.read([media.FrameRequest([0], out, box)])
    return out[0].transpose(1, 2, 0)


class Pictures(torch.utils.data.Dataset):
    def __init__(self, paths, size, read, kind):
        self.paths, self.size, self.read, self.kind = paths, size, read, kind

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index], draw_box(*self.size), self.kind)


def shuffled_batches(paths):
    order = random.sample(paths, len(paths))
    return [order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE)]


def data_loader(pictures, num_workers):
    """Workers outlive an epoch, and batches stay channels-last, which saves the peers a copy."""
    loader = torch.utils.data.DataLoader(
        pictures,
        BATCH_SIZE,
        shuffle=True,
        num_workers=num_workers,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return lambda: (batch.permute(0, 3, 1, 2) for batch in loader)


def pillow_pipeline(paths, size, num_workers, kind):
    return data_loader(Pictures(paths, size, pillow_picture, kind), num_workers)


def opencv_pipeline(paths, size, num_workers, kind):
    return data_loader(Pictures(paths, size, opencv_picture, kind), num_workers)


def spdl_pipeline(paths, size, num_workers, kind):
    """A thread takes a whole batch, which costs less CPU time than a task for each picture."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def read_batch(chosen):
        frames = [spdl_frames(path, draw_box(*size), kind) for path in chosen]
        return spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)

    def epoch():
        source = shuffled_batches(paths)
        builder = PipelineBuilder().add_source(source).pipe(read_batch, concurrency=num_workers).add_sink(2)
        pipeline = builder.build(num_threads=num_workers)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def reelfeed_pipeline(paths, size, num_workers, kind):
    import reelfeed as rf

    plan = rf.plan(rf.scan(Path(paths[0]).parent), height=SIDE, width=SIDE)
    loader = rf.Loader(
        rf.mix([plan], samples_per_epoch=len(paths)),
        batch_size=BATCH_SIZE,
        crop_scale=CROP_SCALE,
        crop_ratio=CROP_RATIO,
        num_threads=num_workers,
        decode_processes=num_workers if kind == "processes" else 0,
    )
    return lambda: (batch["pixels"][:, 0] for batch in loader)


def bare_pipeline(paths, size, num_workers, kind):
    """Only reads and decodes."""
    import simplejpeg

    def decode_batch(chosen):
        buffer = np.empty(3 * size[0] * size[1], np.uint8)
        for path in chosen:
            simplejpeg.decode_jpeg(Path(path).read_bytes(), buffer=buffer)
        return torch.empty(len(chosen), 3, SIDE, SIDE, device="meta")

    threads = ThreadPoolExecutor(num_workers)
    return lambda: threads.map(decode_batch, shuffled_batches(paths))
