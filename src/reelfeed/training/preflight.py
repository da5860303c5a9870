"""What can be checked about a run's files and machine before anything is encoded or downloaded."""

import collections
import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from reelfeed.denoisers import files as denoiser_files
from reelfeed.denoisers import loading as denoisers
from reelfeed.denoisers.settings import FILE_OPTIONS
from reelfeed.errors import ReelfeedError, SettingsError, import_extra
from reelfeed.families import Model
from reelfeed.families.runtime.checkpoints import weight_files
from reelfeed.families.runtime.encoder_files import find_encoder_weights
from reelfeed.families.runtime.files import FileCheckpoint
from reelfeed.families.runtime.hub import HubCheckpoint
from reelfeed.families.runtime.lora import stored_ranks
from reelfeed.families.runtime.tiny import TinyCheckpoint
from reelfeed.families.runtime.weights import map_safetensors
from reelfeed.settings import warn_of_unused
from reelfeed.training.blocks import recomputed_share
from reelfeed.training.optimizer_trial import check_optimizer
from reelfeed.training.options import Options
from reelfeed.training.parallel.ulysses import require_splittable

_TRACKER_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}


def warn_of_unused_options(options: Options, model: Model, can_offload: bool, **facts: Any) -> None:
    """Those that `plan`, `encode` and the loader cannot judge."""
    train, launch = options.train, options.launch
    used = model.experts if options.sample.has_prompts else options.sigma_ranges(model)
    facts |= {
        "can_offload": can_offload,
        "files_loaded": [
            file for file, name in zip(FILE_OPTIONS, model.experts, strict=False) if name in used
        ],
        "is_tiny": model.name.startswith("tiny:"),
        "recomputes": options.denoiser.fit
        or recomputed_share(launch, options.denoiser.offload_blocks, can_offload),
        "init_lora_ranks": set(),
    }
    if train.init_lora:
        start = Path(train.init_lora).expanduser()
        file = (
            start
            if start.is_file()
            else denoisers.lora_path(start, model, next(iter(options.sigma_ranges(model))))
        )
        # A run that resumes no longer needs the file, and has had its warning.
        facts["init_lora_ranks"] = stored_ranks(file) if file.is_file() else {train.lora_rank}
    warn_of_unused(list(vars(options).values()), facts)


def check_denoisers(model: Model, options: Options) -> None:
    used = model.experts if options.sample.has_prompts else options.sigma_ranges(model)
    denoiser_files.check_denoisers(model, options.denoiser, used)
    if options.launch.sequence_ranks > 1:
        require_splittable(model.load_denoiser(device="meta"), options.launch.sequence_ranks)


def check_encoders(model: Model) -> None:
    checkpoint = model.checkpoint
    components = [*model.text_components, *model.latent_components, *model.audio_components]
    if isinstance(checkpoint, FileCheckpoint):
        for encoder in checkpoint.encoders.values():
            find_encoder_weights(encoder)
        components = [name for name in components if checkpoint.origin(name)]
        checkpoint = checkpoint.base
    if isinstance(checkpoint, HubCheckpoint | TinyCheckpoint):
        return
    for folder in (checkpoint.folder(components) / name for name in components):
        files = weight_files(folder)
        if not files and (folder / "config.json").is_file() and "tokenizer" not in folder.name:
            raise ReelfeedError(f"{folder} holds no weights. Copy or download it again, as safetensors.")
        for file in files:
            map_safetensors(file, "weights file")


def check_tools(options: Options, device: torch.device, dtype: torch.dtype) -> None:
    """Packages and compilers that would otherwise be missed at the first step."""
    for tracker in options.output.trackers:
        import_extra(_TRACKER_MODULES[tracker], f"The {tracker} tracker")
    check_optimizer(options, dtype)
    if options.train.method == "full" and not options.train.master_weights and dtype == torch.float16:
        raise SettingsError("This GPU computes in fp16, where full training needs `master_weights=True`.")

    if dtype == torch.float32 and options.launch.attention == "cudnn":
        raise SettingsError(
            "`attention` cannot be 'cudnn', which has no fp32 kernel on cuda. Use `attention='auto'`."
        )
    flag = _what_compiles(options)
    if not flag:
        return
    # Triton builds its launchers in C, and the CPU's kernels are C++. Triton for Windows brings its compiler.
    variable, *compilers = ("CXX", "g++", "clang++") if device.type == "cpu" else ("CC", "gcc", "clang")
    compilers = [os.environ[variable]] if os.environ.get(variable) else compilers
    if sys.platform != "win32" and not any(map(shutil.which, compilers)):
        raise ReelfeedError(
            f"{flag} needs a compiler, and there is no {' or '.join(compilers)}. Install one (on Debian and "
            f"Ubuntu, `apt install build-essential`), or leave {flag} out."
        )


def check_compiling(options: Options, device: torch.device) -> None:
    """Compiles one small kernel, which also takes Triton, Python's headers and the driver's library."""
    if device.type == "cuda" and (flag := _what_compiles(options)):
        is_old = torch.cuda.get_device_capability(device) < (8, 9) and torch.__version__ < "2.13"
        if is_old and options.launch.compile and options.denoiser.fp8_base:
            raise SettingsError(
                f"torch {torch.__version__} cannot compile fp8 weights for "
                f"{torch.cuda.get_device_name(device)}. Upgrade torch to 2.13, or leave out `compile`."
            )
        try:
            torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
        except RuntimeError as error:
            package = "triton-windows" if sys.platform == "win32" else "triton"
            remedy = "Mend that" if importlib.util.find_spec("triton") else f"Run `pip install {package}`"
            cause = str(error).strip().partition("\n")[0]
            raise ReelfeedError(
                f"{flag} needs torch.compile, which fails here: {cause} {remedy}, or leave {flag} out."
            ) from error


def check_disk(needs: Mapping[Path, int]) -> None:
    """`needs` has the bytes that each folder will hold. What it holds now counts towards that."""
    missing: dict[int, dict[Path, int]] = collections.defaultdict(dict)
    for folder, num_bytes in needs.items():
        if not (existing := _nearest_existing(folder)).is_dir():
            raise SettingsError(f"{existing} is a file, so {folder} cannot be made. Name another folder.")
        files = (file for file in folder.rglob("*.safetensors") if folder / "cache" not in file.parents)
        if (held := sum(file.stat().st_size for file in files)) < num_bytes:
            missing[existing.stat().st_dev][folder] = num_bytes - held
    for folders in () if os.environ.get("REELFEED_CHECK_DISK") == "0" else missing.values():
        disk = shutil.disk_usage(_nearest_existing(next(iter(folders))))
        if disk.total and sum(folders.values()) > disk.free:  # Some network mounts report no size at all.
            parts = " and ".join(f"{size / 1e9:,.1f} GB more in {folder}" for folder, size in folders.items())
            raise ReelfeedError(
                f"The run needs {parts}, and that disk has {disk.free / 1e9:,.1f} GB free. Free some space, "
                "name another disk with `output` or `cache`, lower `keep_checkpoints`, or raise "
                "`checkpoint_every`. To go on all the same, set the environment variable "
                "REELFEED_CHECK_DISK=0."
            )


def _what_compiles(options: Options) -> str | None:
    if options.launch.compile:
        return "`compile`"
    return "`optimizer='adamw-8bit'`" if options.optimizer.optimizer == "adamw-8bit" else None


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())
