"""The options that give a model its VAE and encoders as single files."""

import dataclasses
import os
from typing import Any

from reelfeed.datasets.settings import FOOTAGE
from reelfeed.settings import Need, Settings, names_of, setting

_ENCODES = Need(
    lambda s: FOOTAGE.is_met(s) or s.prompt or s.prompt_file,
    "because the data is encoded already, and no prompt is sampled",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderFiles(Settings):
    vae_file: str | None = setting(
        None,
        "A safetensors file to use in place of the model's own VAE.",
        resume="free",
        is_path=True,
        needs=[_ENCODES],
    )
    text_encoder_file: tuple[str, ...] = setting(
        (),
        "A safetensors file to use in place of one of the model's text encoders. Give it once for each, in "
        "any order.",
        resume="free",
        is_path=True,
        needs=[_ENCODES],
    )
    image_encoder_file: str | None = setting(
        None,
        "For wan2.1-i2v: a safetensors file to use in place of its CLIP image encoder.",
        resume="free",
        is_path=True,
        needs=[_ENCODES],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        make_absolute(self, *names_of(EncoderFiles))

    @property
    def encoder_files(self) -> dict[str, Any]:
        """Those that are set, as arguments of `families.load`."""
        return {name: value for name in names_of(EncoderFiles) if (value := getattr(self, name))}


def make_absolute(settings: Settings, *names: str) -> None:
    """A run remembers these paths, and may go on from another folder. Links keep their own names."""

    def absolute(path: str | None) -> str | None:
        return path and os.path.abspath(os.path.expanduser(path))

    for name in names:
        value = getattr(settings, name)
        paths = tuple(map(absolute, filter(None, value))) if isinstance(value, tuple) else absolute(value)
        object.__setattr__(settings, name, paths)
