"""One network in a file, as its header shows it. Nothing here imports torch."""

import dataclasses
import re
from pathlib import Path
from typing import Literal

from reelfeed.errors import ReelfeedError

Role = Literal[
    "denoiser", "VAE", "vocoder", "text encoder", "vision tower", "connector", "projection", "image encoder"
]

# The option that takes a file with such a network.
OPTIONS: dict[Role, str] = {
    "denoiser": "model",
    "VAE": "vae_file",
    "vocoder": "vae_file",
    "text encoder": "text_encoder_file",
    "vision tower": "text_encoder_file",
    "connector": "text_encoder_file",
    "projection": "text_encoder_file",
    "image encoder": "image_encoder_file",
}


@dataclasses.dataclass(frozen=True)
class Part:
    """One network in a file. Its names are without the `prefix` that they have there."""

    path: Path
    kind: str
    role: Role
    prefix: str
    shapes: dict[str, tuple[int, ...]]
    scales: dict[str, str]
    """The whole name of the scale of each weight that has one."""
    marks: frozenset[str]
    """The file's tensors that belong to no module, such as `v_pred`."""
    tokenizer: str | None
    """The whole name of the tensor that holds its tokenizer."""

    def __str__(self) -> str:
        return f"the {self.kind} {self.role}"

    def shape(self, *spellings: str) -> tuple[int, ...]:
        """Of the first of these tensors that it has."""
        if found := [self.shapes[name] for name in spellings if name in self.shapes]:
            return found[0]
        raise ReelfeedError(
            f"{self.path} holds {self}, but it lacks {spellings[0]}. Use the whole model's file."
        )

    def has(self, pattern: str) -> bool:
        return any(re.match(pattern, name) for name in self.shapes)

    def count(self, pattern: str) -> int:
        """How many numbered modules follow this start of a name."""
        found = (re.match(rf"(?:{pattern})\.(\d+)\.", name) for name in self.shapes)
        return len({match[1] for match in found if match})
