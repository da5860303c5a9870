"""The hardware, versions and commit that a figure was measured on."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import reelfeed


def describe_environment(device_name: str | None) -> dict[str, str]:
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    hardware = f"{os.cpu_count()} {platform.machine()} cores"
    if accelerator and device_name != "cpu":
        # Reading a name takes none of the device's memory.
        name = torch.cuda.get_device_name(0) if accelerator.type == "cuda" else accelerator.type
        hardware = f"{torch.accelerator.device_count()} x {name}, {hardware}"
    return {
        "hardware": hardware,
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "diffusers": metadata.version("diffusers"),
        "reelfeed": reelfeed.__version__,
        "commit": _commit(),
    }


def _commit() -> str:
    """Of reelfeed's own checkout. An installed release has none, and its version says it all."""
    checkout = Path(reelfeed.__file__).parents[2]
    if not (checkout / ".git").exists():
        return ""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=checkout, capture_output=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError):  # No git, or a checkout that another user owns.
        return "unknown"
    is_changed = any(not line.startswith(b"#") for line in lines)
    return lines[0].split()[-1][:12].decode() + "-dirty" * is_changed
