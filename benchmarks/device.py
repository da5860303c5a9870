"""The device that a benchmark of models runs on: a GPU, the tests' simulated one, or the CPU."""

import time

import torch

ON_GPU = torch.cuda.is_available()
# Only here do models have their real size, and times a meaning. The simulated GPU lives in torch's CPU build.
ON_REAL_GPU = ON_GPU and bool(torch.version.cuda or torch.version.hip)
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
NAME = torch.cuda.get_device_name() if ON_GPU else "CPU"


def now() -> float:
    """The time once the device has finished its work."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def verdict(is_met: bool) -> bool | None:
    """None where nothing can be judged."""
    return bool(is_met) if ON_REAL_GPU else None
