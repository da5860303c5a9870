"""Fuzz targets for the parsers that reelfeed has written itself.

In CI each runs a few examples, always the same ones. To search for longer, give each target some minutes:

    FUZZ_MINUTES=10 pytest tests/fuzz --timeout 0 -s
"""

import os
import time

import pytest
from hypothesis import HealthCheck, settings

_MINUTES = float(os.environ.get("FUZZ_MINUTES", 0))

settings.register_profile(
    "fuzz",
    max_examples=1000 if _MINUTES else 50,
    derandomize=not _MINUTES,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("fuzz")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """hypothesis counts examples and not time, so a long search runs the target again and again."""
    end, rounds = time.monotonic() + 60 * _MINUTES, 1
    result = yield
    while hasattr(item.obj, "hypothesis") and time.monotonic() < end:
        item.runtest()
        rounds += 1
    if _MINUTES:
        print(f"\n{item.name}: {rounds} rounds of up to {settings().max_examples} examples")
    return result
