"""The options of a denoiser on its device. Importing this module does not import torch."""

import dataclasses
import os
import re
from typing import Literal, Self

from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.families.settings import make_absolute
from reelfeed.settings import Need, Settings, setting

MOST_GB = 2000  # More than this is a size in MB.

FILE_OPTIONS = ("denoiser_file", "second_denoiser_file")  # in the order of a model's experts
_LOADED = Need(
    lambda s: s.option in s.files_loaded, "because that expert is not used, or has trained weights"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenoiserSettings(Settings):
    """Where the denoiser's weights come from, and how they are held."""

    denoiser_file: str | None = setting(
        None,
        "A safetensors file to use in place of the model's own denoiser. Of two experts it is the high-noise "
        "one, unless it is the only file and only the other is trained.",
        resume="free",
        is_path=True,
        needs=[_LOADED],
    )
    second_denoiser_file: str | None = setting(
        None,
        "A safetensors file for the low-noise expert of a model that has two.",
        resume="free",
        is_path=True,
        needs=[_LOADED],
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting(
        "auto",
        "The type to compute in. auto is bf16 on a GPU, fp16 on one without bf16, and fp32 on the CPU.",
        resume="fixed",
    )
    fit: str | None = setting(
        None,
        "Picks the fastest memory settings that fit a GPU of this many GB. auto measures this GPU.",
        resume="launch",
        is_number=True,
    )
    fp8_base: bool = setting(
        False, "Stores the frozen weights of the blocks in fp8, which halves them.", resume="fixed"
    )
    offload_blocks: float = setting(
        0.0,
        "The share of blocks, from 0 to 1, whose frozen weights wait in CPU memory.",
        resume="launch",
        minimum=0,
        maximum=1,
        needs=[Need(lambda s: s.can_offload, "because the device has no memory of its own to spare")],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        make_absolute(self, *FILE_OPTIONS)
        if self.fit is not None:
            size = re.fullmatch(r"auto|(\d+(?:\.\d*)?) ?(?:g|gi?b)?", self.fit.strip().lower())
            if not size or not 0 < float(size[1] or 1) <= MOST_GB:
                raise SettingsError(
                    f"`fit` cannot be {self.fit!r}. Give a GPU's size in GB, such as 24, or auto."
                )
            object.__setattr__(self, "fit", size[1] or "auto")

    def for_low_expert(self) -> Self:
        """Where only the low-noise expert is trained, a lone `denoiser_file` is that expert's."""
        if self.second_denoiser_file or not self.denoiser_file:
            return self
        return self.replace(denoiser_file=None, second_denoiser_file=self.denoiser_file)

    def check_files(self, model: Model) -> None:
        if self.second_denoiser_file and len(model.experts) < 2:
            raise SettingsError(f"{model.family} has one denoiser. Leave `second_denoiser_file` out.")
        for name in FILE_OPTIONS:
            if (path := getattr(self, name)) and not os.path.isfile(os.path.expanduser(path)):
                raise SettingsError(f"`{name}` {path} is not a file. Check its path.")

    def fit_gb(self, card_gb: float | None) -> float:
        """The size to fit, which is never more than that of the card, if that is known."""
        sizes = [float(size) for size in (self.fit, card_gb) if size is not None and size != "auto"]
        if not sizes:
            raise SettingsError("`fit='auto'` finds no CUDA device to measure. Give a size, as in `fit=24`.")
        return min(sizes)
