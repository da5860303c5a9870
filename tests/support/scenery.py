"""Made-up grey pictures that have detail at every scale, as photos do, and films that pan over them."""

import functools
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


@functools.cache
def scenery(seed, height=180, width=240):
    noise = np.random.default_rng(seed).standard_normal((height, width))
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    levels = np.fft.irfft2(np.fft.rfft2(noise) / (frequencies + 0.01) ** 1.5, noise.shape)
    picture = (130 + 35 * (levels - levels.mean()) / levels.std()).clip(0, 255).astype(np.uint8)
    picture.flags.writeable = False
    return picture


def pan(seed, seconds, speed=0.05, rate=24, size=(96, 54), start_seconds=0):
    """Frames and their times. The camera moves by `speed` of its width each second."""
    wide, times = Image.fromarray(scenery(seed, 108, 768)), np.arange(round(seconds * rate)) / rate
    lefts = 192 * speed * (times + start_seconds)
    frames = [wide.resize(size, Image.Resampling.BILINEAR, (left, 0, left + 192, 108)) for left in lefts]
    return np.array(frames), times


def written(picture, text, place, size, level):
    image = Image.fromarray(picture)
    ImageDraw.Draw(image).text(place, text, level, ImageFont.load_default(size), "mm")
    return np.asarray(image)


def through_jpeg(picture, quality=60):
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def resized(picture, zoom):
    size = (round(picture.shape[1] * zoom), round(picture.shape[0] * zoom))
    return np.asarray(Image.fromarray(picture).resize(size))
