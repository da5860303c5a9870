"""Choosing the device that models run on, and how much memory it and the host have."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reelfeed.errors import ReelfeedError, SettingsError

if TYPE_CHECKING:
    import torch

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for versions 2 and 1. Pinned memory counts as shared.
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_TENSOR_SHARE = 0.9  # The rest of a card is for CUDA itself, for kernels' workspaces, and for gaps.
HOST_SHARE = 0.8  # of the host's memory, that offloading may bring a run to
_cap_bytes: dict["torch.device", int] = {}


def choose_device(name: str | None, needs_gpu: bool = False) -> "torch.device":
    """The named device, by default this rank's accelerator if there is one. It becomes the current one.

    With `needs_gpu`, the CPU is taken only by name.
    """
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if needs_gpu and not (name or accelerator):
        raise SettingsError(
            f"torch sees no GPU, and this model would take days on the CPU. {_why_no_gpu()} "
            "To use the CPU all the same, add `device='cpu'`."
        )
    device = parse_device_name(name) if name else accelerator or torch.device("cpu")
    if device.type == "cpu":
        return device
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= count:
        raise SettingsError(
            f"Device {device.type}:{index} is not there: torch sees {count} of that kind. "
            "Choose another device, or start fewer processes."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def parse_device_name(name: str) -> "torch.device":
    import torch

    try:
        return torch.device(name)
    except RuntimeError as error:
        raise SettingsError(f"There is no device {name!r}. Name one such as cpu, cuda or cuda:1.") from error


def describe_device(device: "torch.device") -> str:
    import torch

    if device.type != "cuda":
        return str(device)
    return f"{device}, {torch.cuda.get_device_name(device)} with {capacity_bytes(device) / 1e9:.1f} GB"


def _why_no_gpu() -> str:
    import torch

    if torch.version.hip:
        return f"This torch is built for ROCm {torch.version.hip}. Check that `rocminfo` lists the card."
    if not torch.version.cuda:
        return (
            f"torch {torch.__version__} is built without CUDA, as pip's default is on Windows. Install a "
            "build for your card, as https://pytorch.org/get-started/locally/ shows."
        )
    return (
        f"This torch needs a driver for CUDA {torch.version.cuda} (CUDA 13 takes driver 580 or later). Check "
        "`nvidia-smi` and CUDA_VISIBLE_DEVICES, and update the driver or install a torch for an older CUDA."
    )


def release_memory(device: "torch.device") -> None:
    """Hands back what a dropped model held, before the next one is loaded."""
    import torch

    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
    if device.type == "cuda":  # Pinned memory is cached too. torch 2.11 has no public name for this call.
        (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


@contextlib.contextmanager
def capping_memory(device: "torch.device", cap_gb: float | None) -> Iterator[None]:
    """Makes the device run out of memory as a card of this size would."""
    import torch

    if cap_gb is None:
        yield
        return
    if device.type != "cuda":
        raise SettingsError(f"`memory_cap_gb={cap_gb}` needs a CUDA or ROCm device, and this is {device}.")
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    _cap_bytes[device] = min(total_bytes, int(cap_gb * 1e9))
    torch.cuda.set_per_process_memory_fraction(_cap_bytes[device] / total_bytes, device)
    try:
        yield
    finally:
        del _cap_bytes[device]
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def capacity_bytes(device: "torch.device") -> int:
    """All the memory of a CUDA device, or its cap."""
    import torch

    return _cap_bytes.get(device) or int(torch.cuda.get_device_properties(device).total_memory)


def room_bytes(card_gb: float) -> int:
    """What tensors may take of a card that is sold as this size."""
    return int(_TENSOR_SHARE * card_gb * 1e9)


class HostMemory(NamedTuple):
    total_bytes: int
    available_bytes: int


def host_memory() -> HostMemory:
    """The machine's, or less under the limit of a container or a Slurm job."""
    import psutil

    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for limit, used in _cgroup_limits():
        total, available = min(total, limit), min(available, limit - used)
    return HostMemory(total, available)


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of each group that holds this process. Pages of files can be given up."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.is_file() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, keys = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUP_ROOT / controller / group for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # It is not mounted here, or has no limit.
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit_file).read_text()), sum(int(stats.get(key, 0)) for key in keys)


@contextlib.contextmanager
def explaining_faults() -> Iterator[None]:
    """Turns a lack of memory into an error with its remedies."""
    import torch

    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise ReelfeedError(
                f"The device ran out of memory ({'. '.join(str(error).split('. ')[:2])}). Lower the batch, "
                "the resolution or the frames, or see `fit`, `fp8_base` and `offload_blocks`."
            ) from error
        raise
