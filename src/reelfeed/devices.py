"""Choosing the device that models run on."""

import gc
import os
from typing import TYPE_CHECKING

from reelfeed.errors import SettingsError

if TYPE_CHECKING:
    import torch


def choose_device(name: str | None) -> "torch.device":
    """The named device, by default this rank's accelerator if there is one. It becomes the current one."""
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError as error:
        raise SettingsError(f"There is no device {name!r}. Name one such as cpu, cuda or cuda:1.") from error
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


def release_memory(device: "torch.device") -> None:
    """Hands back what a dropped model held, before the next one is loaded."""
    import torch

    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
