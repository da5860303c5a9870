"""What a file's name says, where its tensors leave a choice. Nothing here imports torch."""

import re
from collections.abc import Sequence
from pathlib import Path

from reelfeed.errors import SettingsError

# Relatives with the very same tensors as a family's, by a word of their files' names.
_LOOKALIKES = {
    "flux-dev": ("kontext", "FLUX.1 Kontext"),
    "hunyuan-video": ("i2v|image_to_video", "HunyuanVideo's image-to-video model"),
    "hunyuan-video-1.5": ("i2v", "HunyuanVideo 1.5's image-to-video model"),
}
# A size with the same tensors as its family's default, and what its name has.
_OTHER_SIZES = {
    "wan2.1-i2v": ("720p", "720p"),
    "hunyuan-video-1.5": ("480p", "480p"),
    "z-image": ("turbo", "(?<![^a-z]de[ _-])turbo"),  # De-Turbo has had the distillation trained out.
    "krea-2": ("turbo", "turbo"),
}
# As a word or in camel case, but not within "flow" or "highres".
_NOISE_LEVEL = re.compile(
    r"(?:(?<![A-Za-z])(?:high|low)|High|Low)(?=noise|[^a-z]|$)|(?<![A-Z])(?:HIGH|LOW)(?=NOISE|[^A-Z]|$)"
)


def choose(path: Path, fitting: Sequence[str]) -> str:
    """The family or size, among those that the tensors fit."""
    name, first = path.name.lower(), fitting[0]
    if first == "qwen-image":
        return _qwen_image(path, fitting)
    if len(fitting) > 1:
        return _wan(path, fitting)
    words, relative = _LOOKALIKES.get(first, ("(?!)", ""))
    if _has_word(name, words):
        raise SettingsError(
            f"By its name, {path} holds {relative}, which no family trains. Its tensors are like those of "
            f"{first}. To train it as that all the same, give `model` as {first}:{path}"
        )
    size, pattern = _OTHER_SIZES.get(first, ("", "(?!)"))
    return f"{first}-{size}" if re.search(pattern, name) else first


def choose_size(path: Path, sizes: Sequence[str]) -> str:
    """Among sizes of one family: that whose ending the name has, or else the first."""
    return next((size for size in sizes if size.rpartition("-")[2] in path.name), sizes[0])


def distillation_marks(path: Path, family: str) -> dict[str, dict[str, bool]]:
    """By component, the settings of a distilled klein or LTX-2, if its name says that the file is one."""
    name = path.name.lower()
    if family == "flux2-klein" and re.match(r"flux.?2.klein.\d+b(?!.*base)", name):  # The others have "base".
        return {"model_index": {"is_distilled": True}}
    if family == "ltx-2" and _has_word(name, "distilled"):
        return {"scheduler": {"use_dynamic_shifting": False}}
    return {}


def is_named_distilled(path: Path, family: str) -> bool:
    size, pattern = _OTHER_SIZES.get(family, ("", ""))
    is_turbo = size == "turbo" and re.search(pattern, path.name.lower())
    return bool(is_turbo or distillation_marks(path, family))


def noise_level_in(name: str) -> str | None:
    """Which of Wan 2.2's experts a file's name says that it holds: high or low."""
    levels = {match[0].lower() for match in _NOISE_LEVEL.finditer(name)}
    return levels.pop() if len(levels) == 1 else None


def other_experts_name(name: str) -> str:
    swapped = {"high": "low", "High": "Low", "HIGH": "LOW"}
    swapped |= {low: high for high, low in swapped.items()}
    return _NOISE_LEVEL.sub(lambda match: swapped[match[0]], name)


def audio_vaes_name(name: str) -> str:
    """That of the file that was released beside this one of LTX-2's video VAE."""
    return re.sub(r"video(.vae)(.conv)?", r"audio\1", name)


def _has_word(name: str, words: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name))


def _wan(path: Path, fitting: Sequence[str]) -> str:
    versions = set(re.findall(r"wan[ _-]?(?:video_?)?2[._-]?([12])(?!\d)", path.name.lower()))
    if not versions and noise_level_in(path.name):
        versions = {"2"}
    if len(versions) != 1:
        raise SettingsError(
            f"{path} holds Wan 2.1 or one of Wan 2.2's experts. Their tensors are alike, and its name "
            f"does not say which. Put its family before it in `model`: {fitting[0]}:{path} or "
            f"{fitting[1]}:{path}"
        )
    return fitting[int(versions.pop()) - 1]


def _qwen_image(path: Path, fitting: Sequence[str]) -> str:
    plain, *editing = fitting
    if not (_has_word(path.name.lower(), "edit") or re.search("Edit(?![a-z])", path.name)):
        return plain
    if any(size.rpartition("-")[2] in path.name for size in editing):
        return choose_size(path, editing)
    raise SettingsError(
        f"By its name, {path} holds a Qwen-Image-Edit, but of neither 2509 nor 2511. No family trains the "
        "first version, which labels its source in another way. If it is a later one, put that before it "
        f"in `model`: {' or '.join(f'{size}:{path}' for size in editing)}"
    )
