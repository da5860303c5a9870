"""Makes altered copies of real pictures and videos, and different pictures that are easy to confuse."""

import random
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

Change = Callable[[Image.Image], Image.Image]

PICTURE_KINDS = ["re-encoded", "resized", "recoloured", "grey", "logo", "bars", "cropped", "burst", "mixed"]
VIDEO_KINDS = ["re-encoded", "resized", "recoloured", "logo", "bars", "trimmed", "frame rate", "mixed"]
WORDS = ["the", "a", "model", "frame", "light", "river", "seven", "table", "under", "garden", "yellow"]


def make_change(kind: str, chance: random.Random) -> Change:
    """A change of one kind, whose strength is drawn once so that it suits every frame of a video."""
    if kind == "mixed":
        changes = [
            make_change(part, chance) for part in ("recoloured", chance.choice(["logo", "bars"]), "resized")
        ]
        return lambda picture: changes[2](changes[1](changes[0](picture)))
    a, b, c, d = (chance.random() for _ in range(4))

    def resized(picture: Image.Image) -> Image.Image:
        return ImageOps.scale(picture, 0.35 + 0.4 * a)

    def recoloured(picture: Image.Image) -> Image.Image:
        gains = (0.85 + 0.3 * a, 1, 1.15 - 0.3 * a)
        curves = [
            min(255, 255 * gain * (0.8 + 0.4 * b) * (level / 255) ** (0.75 + 0.55 * c))
            for gain in gains
            for level in range(256)
        ]
        return ImageEnhance.Color(picture.point([round(level) for level in curves])).enhance(0.5 + d)

    def logo(picture: Image.Image) -> Image.Image:
        picture = picture.copy()
        width, height = picture.width * (0.12 + 0.1 * a), picture.height * (0.08 + 0.07 * a)
        left = 0.03 * picture.width if b < 0.5 else 0.97 * picture.width - width
        top = 0.03 * picture.height if c < 0.5 else 0.97 * picture.height - height
        draw = ImageDraw.Draw(picture)
        draw.rectangle((left, top, left + width, top + height), "white" if d < 0.5 else "red")
        draw.text((left + width / 2, top + height / 2), "TV 5", "black", _font(min(height, width / 3)), "mm")
        return picture

    def bars(picture: Image.Image) -> Image.Image:
        across, down = (round(side * (0.05 + 0.2 * a)) for side in picture.size)
        return ImageOps.expand(picture, (across if b > 0.45 else 0, down if b < 0.55 else 0))

    def cropped(picture: Image.Image) -> Image.Image:
        width, height = picture.size
        return picture.crop(
            (0.05 * a * width, 0.05 * b * height, (1 - 0.05 * c) * width, (1 - 0.05 * d) * height)
        )

    def burst(picture: Image.Image) -> Image.Image:
        shift = (0.06 * (a - 0.5) * picture.width, 0.06 * (b - 0.5) * picture.height)
        moved = picture.copy()
        turned = picture.convert("RGBA").rotate(3 * (c - 0.5), Image.Resampling.BILINEAR, translate=shift)
        moved.paste(turned, mask=turned)
        return ImageEnhance.Brightness(moved).enhance(0.95 + 0.1 * d)

    def grey(picture: Image.Image) -> Image.Image:
        return picture.convert("L").convert("RGB")

    by_name = {change.__name__: change for change in (resized, recoloured, logo, bars, cropped, burst, grey)}
    return by_name.get(kind, lambda picture: picture)


def copy_picture(source: Path, folder: Path) -> None:
    """Writes the original and a copy of each kind, named after their kinds."""
    chance = random.Random(source.name)
    picture = ImageOps.exif_transpose(Image.open(source)).convert("RGB")
    picture.thumbnail((640, 640))
    picture.save(folder / "original.jpg", quality=95)
    for kind in PICTURE_KINDS:
        quality = chance.randint(15, 50) if kind == "re-encoded" else 80
        make_change(kind, chance)(picture).save(folder / f"{kind}.jpg", quality=quality)


def copy_video(source: Path, folder: Path, seconds: float = 8) -> None:
    """Likewise, from the first seconds of a video."""
    chance = random.Random(source.name)
    frames = []
    with av.open(str(source)) as container:
        rate = min(30, round(container.streams.video[0].average_rate or 25))
        for frame in container.decode(video=0):
            if len(frames) >= seconds * rate:
                break
            zoom = min(1, 384 / max(frame.width, frame.height))
            frames.append(frame.to_image(width=round(frame.width * zoom), height=round(frame.height * zoom)))
    write_video(folder / "original.mp4", frames, rate, crf=20)
    for kind in VIDEO_KINDS:
        part, new_rate = frames, rate
        if kind in ("trimmed", "mixed"):
            part = frames[
                round(chance.uniform(0.05, 0.3) * len(frames)) : round(chance.uniform(0.7, 1) * len(frames))
            ]
        if kind == "frame rate":
            new_rate = chance.choice([12, 15, 16])
            part = [frames[step * rate // new_rate] for step in range(len(frames) * new_rate // rate)]
        crf = chance.randint(32, 38) if kind == "re-encoded" else 26
        write_video(folder / f"{kind}.mp4", map(make_change(kind, chance), part), new_rate, crf)


def write_video(path: Path, pictures: Iterable[Image.Image], rate: int, crf: int) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", Fraction(rate), {"crf": str(crf), "preset": "superfast", "threads": "1"}
        )
        for number, picture in enumerate(pictures):
            if not number:
                stream.width, stream.height = picture.width // 2 * 2, picture.height // 2 * 2
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())


def lookalikes(count: int = 40) -> Iterator[tuple[str, Image.Image]]:
    """Pictures that are all different, in sets that share a ground and a layout."""
    chance = random.Random(0)

    def words(number: int) -> str:
        return " ".join(chance.choices(WORDS, k=number))

    for number in range(count):
        page, card, slide, note = (
            Image.new("RGB", (640, 480), ground) for ground in ("white", "black", "white", "white")
        )
        ImageDraw.Draw(page).text((30, 20), "\n".join(words(20)[:85] for _ in range(24)), "black", _font(14))
        ImageDraw.Draw(card).text((320, 240), f"Chapter {number}", "white", _font(40), "mm")
        ImageDraw.Draw(slide).rectangle((0, 0, 640, 90), "navy")
        ImageDraw.Draw(slide).text((30, 20), "Quarterly results", "white", _font(40))
        ImageDraw.Draw(slide).text(
            (50, 150), "\n\n".join(f"- {words(4)}" for _ in range(3)), "black", _font(22)
        )
        ImageDraw.Draw(note).text((20, 20), f"Invoice {1000 + 37 * number}", "black", _font(16))
        flat = Image.new("RGB", (640, 480), tuple(chance.choices(range(256), k=3)))
        night = Image.new("RGB", (640, 480), (6, 6, 10))
        for _ in range(6):
            ImageDraw.Draw(night).circle((chance.uniform(0, 640), chance.uniform(0, 480)), 3, "white")
        ends = [tuple(chance.choices(range(256), k=3)) for _ in range(2)]
        ramp = ImageOps.colorize(Image.linear_gradient("L"), *ends)
        product = Image.new("RGB", (640, 480), "white")
        hue = f"hsl({120 * (number % 3)}, 70%, 45%)"
        ImageDraw.Draw(product).regular_polygon(
            (320, 240, 170), 3 + number // 3 % 4, 23 * (number // 12), hue
        )
        sets = {
            "product": product,
            "page": page,
            "card": card,
            "slide": slide,
            "note": note,
            "flat": flat,
            "night": night,
            "ramp": ramp,
        }
        yield from ((f"{name}-{number}", picture) for name, picture in sets.items())


def _font(size: float) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(max(1, round(size)))
