"""Made-up raw footage: textured shots that pan, black bars, and copies."""

import time
from pathlib import Path

import numpy as np
from PIL import Image

from support.faults import act

WIDTH, HEIGHT, FPS = 96, 64, 16


def texture(seed, width=WIDTH, height=HEIGHT):
    """uint8 (H, W, 3), unlike that of any other seed."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(60, 255, (height // 8, width // 8, 3)) * rng.uniform(0.6, 1, 3)
    return np.asarray(Image.fromarray(coarse.astype(np.uint8)).resize((width, height), Image.BICUBIC))


def shot(seed, num_frames, pixels_per_frame=1.0):
    wide = texture(seed, 4 * WIDTH)
    return [wide[:, round(n * pixels_per_frame) :][:, :WIDTH].copy() for n in range(num_frames)]


def with_bars(picture, rows=16):
    return np.pad(picture, ((rows, rows), (0, 0), (0, 0)))


def measure_files(name, files):
    """For a worker. A file named crash crashes it, and one named slow is decoded slowly."""
    from reelfeed.curation import worker
    from reelfeed.workers.child import report_progress

    names = [Path(file["location"]).stem for file in files]
    if "crash" in names:
        act("crash")
    delay_seconds = 0.04 * ("slow" in names)
    worker.report_progress = lambda: (time.sleep(delay_seconds), report_progress())
    return worker.measure_files(name, files)
