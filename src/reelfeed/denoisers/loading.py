"""Loading a denoiser block by block: each is sharded, stored in fp8 or offloaded before the next is read."""

import os
import warnings
from pathlib import Path

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from reelfeed import storage
from reelfeed.denoisers.offloading import Offloader, first_share
from reelfeed.denoisers.precision import compute_dtype, exempt_from_autocast, store_in_fp8
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.errors import DamagedError
from reelfeed.families import Model
from reelfeed.families.runtime import dora
from reelfeed.families.runtime.streaming import DenoiserStream
from reelfeed.families.runtime.weights import is_kept_in_fp32

_LORA_FILE = "pytorch_lora_weights.safetensors"  # The name that diffusers looks for.


def lora_path(folder: Path, model: Model, expert: str) -> Path:
    """diffusers takes one LoRA from a folder, so a second expert's lies in a subfolder."""
    return (folder if expert == next(iter(model.experts)) else folder / expert) / _LORA_FILE


def trained_weights(folder: Path, model: Model, expert: str) -> Path | None:
    """The LoRA's file or the denoiser's folder that a run left for this expert."""
    if (lora := lora_path(folder, model, expert)).is_file():
        return lora
    return folder / expert if (folder / expert / "config.json").is_file() else None


def require_sound(folder: Path, weights: Path) -> Path:
    """Checks weights against the checksums of the run or checkpoint that holds them, and returns them."""
    files = [*weights.glob("*.safetensors"), *weights.glob("*.json")] if weights.is_dir() else [weights]
    if weights.exists() and (damage := storage.find_damage(folder, files)):
        raise DamagedError(
            f"The weights in {folder} are damaged: {damage}. Running the same `train` again rewrites a run's "
            "final weights, but not a checkpoint's, so there name another. If you changed them yourself, "
            f"delete {folder / storage.CHECKSUMS_FILE}."
        )
    return weights


def single_file(model: Model, expert: str, settings: DenoiserSettings) -> Path | None:
    file = settings.denoiser_file if expert == next(iter(model.experts)) else settings.second_denoiser_file
    return Path(os.path.expanduser(file)) if file else None


def can_stream(model: Model) -> bool:
    """A user's family that loads in its own way may change any weight, so the host has to hold them all."""
    return type(model).load_denoiser is Model.load_denoiser


def can_offload(device: torch.device) -> bool:
    """Where the device has no memory of its own, there is nowhere to offload to."""
    return device.type not in ("cpu", "mps")


def open_stream(
    model: Model, expert: str, dtype: torch.dtype, source: Path | None, keep_fp32: bool = True
) -> DenoiserStream:
    """`source` is a single file or a trained denoiser's folder, in place of the model's own weights."""
    if can_stream(model) or (source and source.is_dir()):
        return DenoiserStream.open(model, expert, dtype, source, keep_fp32)
    denoiser = model.load_denoiser(expert, dtype=dtype, weights_file=str(source) if source else None).eval()
    for weight in () if keep_fp32 else denoiser.parameters():
        weight.data = weight.data.to(dtype)
    return DenoiserStream(model, denoiser, denoiser.state_dict())


def prepare_layers(denoiser: nn.Module) -> None:
    """For a denoiser that runs under autocast, once it has its LoRA."""
    exempt_from_autocast(denoiser)
    for name, layer in denoiser.named_modules():
        if isinstance(layer, BaseTunerLayer):  # peft would cast to fp32, and autocast back again.
            layer.cast_input_dtype_enabled = is_kept_in_fp32(denoiser, name)


def frozen_matrices(block: nn.Module) -> list[nn.Linear]:
    """The layers that are stored in fp8, or offloaded."""
    return [each for each in block.modules() if isinstance(each, nn.Linear) and not each.weight.requires_grad]


def load(
    model: Model,
    stream: DenoiserStream,
    settings: DenoiserSettings,
    device: torch.device,
    shard_mesh: DeviceMesh | None = None,
) -> None:
    """Reads the stream's weights. Which of them are trained must be settled by now."""
    denoiser, dtype = stream.denoiser, compute_dtype(settings.precision, device)
    prepare_layers(denoiser)
    share = settings.offload_blocks if can_offload(device) else 0
    offloaded = first_share(model.blocks(denoiser), share)
    offloader = Offloader(device) if offloaded else None

    def shard(module: nn.Module) -> None:
        # Casting the inputs would round timesteps and rotary tables: in bf16, 999 becomes 1000.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # That warning is about changing the output in place, which no objective does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        # FSDP would round these too. They are few, so every rank can hold them whole.
        wide = {each for each in module.parameters() if each.dtype != dtype and not each.requires_grad}
        fully_shard(module, mesh=shard_mesh, mp_policy=policy, ignored_params=wide)

    for block in stream.load(device):
        dora.settle(block)
        layers = frozen_matrices(block)
        for layer in layers if settings.fp8_base else ():
            store_in_fp8(layer)
        if offloader and block in offloaded:
            offloader.add(block, layers)
        if shard_mesh:
            shard(block)
    dora.settle(denoiser)
    if shard_mesh:
        shard(denoiser)


def load_frozen(
    model: Model,
    expert: str,
    settings: DenoiserSettings,
    device: torch.device,
    packs: bool = False,
    trained: Path | None = None,
    shard_mesh: DeviceMesh | None = None,
) -> nn.Module:
    """An expert to sample with. `trained` is a LoRA's file, or a denoiser's folder."""
    source = trained if trained and trained.is_dir() else single_file(model, expert, settings)
    stream = open_stream(model, expert, compute_dtype(settings.precision, device), source)
    stream.denoiser.requires_grad_(False)  # Before the LoRA is added, which is then left as it is.
    if trained and trained.is_file():
        model.load_lora(stream.denoiser, trained)
    if packs:
        model.enable_packing(stream.denoiser)
    load(model, stream, settings, device, shard_mesh)
    return stream.denoiser
