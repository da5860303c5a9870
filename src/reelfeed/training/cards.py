"""GPUs that are known by name. Importing this module does not import torch."""

import re
from typing import NamedTuple

from reelfeed.errors import SettingsError

_HARMLESS_WORDS = r"\b(nvidia|geforce|tesla|amd|instinct|generation|oam|pcie|sxm( \d)?|hbm \d( e)?)\b"


class Card(NamedTuple):
    name: str
    memory_gb: float  # as it is sold, less what error correction takes; of two sizes, the larger
    peak_tflops: float  # the maker's figure for dense 16-bit products, summed in fp32
    has_bf16: bool = True


CARDS = (
    Card("RTX 3060", 12, 25),
    Card("RTX 3060 Ti", 8, 32),
    Card("RTX 3080 Ti", 12, 68),
    Card("RTX 3090", 24, 71),
    Card("RTX 4060 Ti", 16, 44),
    Card("RTX 4070 Ti", 12, 80),
    Card("RTX 4080", 16, 97),
    Card("RTX 4090", 24, 165),
    Card("RTX 5080", 16, 113),
    Card("RTX 5090", 32, 210),
    Card("RTX A4000", 16, 77),
    Card("RTX A6000", 48, 155),
    Card("RTX 6000 Ada", 48, 364),
    Card("T4", 15, 65, has_bf16=False),
    Card("L4", 22.5, 121),
    Card("A10G", 22.5, 70),
    Card("L40", 45, 181),
    Card("A40", 45, 150),
    Card("L40S", 45, 362),
    Card("A100", 80, 312),
    Card("H100", 80, 989),
    Card("H100 PCIe", 80, 756),
    Card("H100 NVL", 94, 835),
    Card("H200", 141, 989),
    Card("H200 NVL", 141, 835),
    Card("B200", 180, 2250),
    Card("GB200", 186, 2500),
    Card("GH200", 96, 989),
    Card("MI300X", 192, 1307),
    Card("MI325X", 256, 1307),
)


def find_card(name: str) -> Card | None:
    """For a name as the driver reports it, such as NVIDIA A100-SXM4-80GB, or as people type it: rtx4090."""
    words = _words(name)
    matches = [card for card in CARDS if _words(card.name) in words]
    # A laptop's chip is much slower than the card that it is named after.
    return None if "laptop" in words else max(matches, key=lambda card: len(card.name), default=None)


def parse_card(name: str) -> Card:
    """A card to plan for. A size in the name counts, and a word that may mean another card is refused."""
    size = re.search(r"\b(\d+) ?gi?b?\b", name.lower())
    plain = name.lower().replace(size[0], " ") if size else name
    if card := find_card(plain):
        rest = _words(plain).replace(_words(card.name), " ", 1)
        if not re.sub(_HARMLESS_WORDS, "", rest).strip():
            # A size just above the table's is the one before error correction.
            is_usual = not size or card.memory_gb <= int(size[1]) < 1.1 * card.memory_gb
            return card._replace(memory_gb=int(size[1])) if size and not is_usual else card
    raise SettingsError(
        f"The GPU {name!r} is not known. Give its size with `gpu_gb`, its speed with `peak_tflops` and the "
        f"number of GPUs with `world_size`, or choose from: {', '.join(each.name for each in CARDS)}."
    )


def _words(name: str) -> str:
    return f" {' '.join(re.findall('[a-z]+|[0-9]+', name.lower().replace('rtx', ' ')))} "
