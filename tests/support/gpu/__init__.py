"""A `cuda` device for tests: the real one if torch has it, and else a simulated one. Import it before torch.

The simulated device lives in a build of torch without CUDA. Its tensors carry torch's real CUDA dispatch key,
so autocast, autograd, FSDP and every `device.type == "cuda"` branch behave as on a GPU, while the CPU's
kernels do the arithmetic. It refuses what CUDA refuses, raises at a race between streams, and counts bytes
and waits. It shows nothing about speed, fragmentation, Triton, the insides of cuDNN and NCCL, or the host
touching pinned memory while a copy runs.

    native/          memory, streams and kernels, in C++; library.py builds it
    operators.py     which operator gets which kernel
    attention.py     CUDA's attention kernels, and its choice between them
    torch_cuda.py    the functions of `torch.cuda`
    nccl.py          collectives
    counts.py, simulation.py, ranks.py   what tests call
"""

from support.gpu.starting import is_simulated, missing_reason

# isort: split
from support.gpu.counts import counting
from support.gpu.ranks import on_ranks
from support.gpu.simulation import card, shapes_only

__all__ = ["card", "counting", "is_simulated", "missing_reason", "on_ranks", "shapes_only"]


def __getattr__(name):
    """`simulated_only` is made on demand, because the device also serves programs that have no pytest."""
    if name != "simulated_only":
        raise AttributeError(name)
    import pytest

    return pytest.mark.skipif(not is_simulated, reason="needs the simulated GPU")
