"""What a test can change about the simulated device."""

import contextlib
import dataclasses
import unittest

from support.gpu import library


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    total_bytes: int


CARDS = {
    "h100": Card("Simulated H100", (9, 0), 85_000_000_000),
    "a100": Card("Simulated A100", (8, 0), 85_000_000_000),
    "l40s": Card("Simulated L40S", (8, 9), 47_700_000_000),
    "4090": Card("Simulated RTX 4090", (8, 9), 25_200_000_000),
    "3090": Card("Simulated RTX 3090", (8, 6), 25_200_000_000),
    "t4": Card("Simulated T4", (7, 5), 15_600_000_000),
}
current_card = CARDS["h100"]


def require_simulation():
    """Skips the test on a real GPU."""
    if library.torch_is_built_for_gpus():
        raise unittest.SkipTest("needs the simulated GPU")


@contextlib.contextmanager
def card(name, **changes):
    """Makes the device one of CARDS, with any of its fields changed. It runs out of memory at that size."""
    global current_card
    require_simulation()
    before, current_card = current_card, dataclasses.replace(CARDS[name], **changes)
    try:
        with _changed("limit_bytes", current_card.total_bytes):
            yield current_card
    finally:
        current_card = before


def shapes_only():
    """Skips the arithmetic of large tensors, on the device and when weights are filled or copied on the host.

    Memory is counted as usual but never touched, so a model of any size runs. Values mean nothing.
    """
    require_simulation()
    return _changed("is_shapes_only", True)


@contextlib.contextmanager
def _changed(field, value):
    before = getattr(library.state(), field)
    setattr(library.state(), field, value)
    try:
        yield
    finally:
        setattr(library.state(), field, before)
