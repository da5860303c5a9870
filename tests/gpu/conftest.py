"""These tests run on a real GPU if torch has one, and else on the simulated one."""

import gc
import os

import pytest

from support import gpu

# isort: split
import torch


@pytest.fixture(scope="session", autouse=True)
def device_is_there():
    if gpu.missing_reason:
        # A CI run that skipped them all would pass.
        (pytest.fail if os.environ.get("CI") else pytest.skip)(gpu.missing_reason)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Runs and counts collect garbage often, and walking the imported libraries takes 0.4 s each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_device(device_is_there):
    """A run chooses its device and caps its memory for the whole process."""
    yield
    torch.cuda.set_device(0)
    torch.cuda.synchronize()
    torch.cuda.set_per_process_memory_fraction(1.0)
