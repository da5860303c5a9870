"""The denoisers in training: loaded, adapted, placed on the devices, and each given an optimizer."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.training import denoisers
from reelfeed.training.blocks import choose_attention, prepare_blocks
from reelfeed.training.layout import Layout
from reelfeed.training.optimizer import Optimizer
from reelfeed.training.options import Options
from reelfeed.training.precision import compute_dtype, exempt_from_autocast
from reelfeed.training.ulysses import split_sequences

_DIGESTED_VALUES = 64


@dataclass(frozen=True, kw_only=True)
class Expert:
    """One denoiser. Most models have a single expert, for all noise levels."""

    name: str
    sigma_range: tuple[float, float]
    denoiser: nn.Module
    wrapped: nn.Module  # what a training step calls: the denoiser, or DDP around it
    parameters: dict[str, nn.Parameter]  # those that are trained
    optimizer: Optimizer
    is_lora: bool
    base_digest: str

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """Around one batch: copies of the model exchange gradients only after a step's last."""
        if isinstance(self.wrapped, FSDPModule):
            self.wrapped.set_requires_all_reduce(is_last)
        if isinstance(self.wrapped, DistributedDataParallel) and not is_last:
            with self.wrapped.no_sync():
                yield
        else:
            yield

    def gather_weights(self, keep: bool) -> dict[str, Tensor]:
        """The trained weights, whole and on the CPU of the ranks that `keep` them. Collective."""
        weights = {}
        for name, parameter in self.parameters.items():
            whole = unsharded(parameter.detach())
            if keep:
                weights[name] = whole.cpu()
        return weights


def unsharded(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def load_experts(
    model: Model, options: Options, layout: Layout, checkpoint: Path | None = None
) -> list[Expert]:
    """The experts that `options` train. A `checkpoint` gives only a LoRA's layers, and no state yet."""
    ranges = options.sigma_ranges(model)
    start = options.train.init_lora and (checkpoint or Path(options.train.init_lora).expanduser())
    if start and len(ranges) > 1 and start.is_file():
        raise SettingsError(
            f"init_lora {start} is one file, and two experts are trained. Name a run's folder, or set "
            "experts."
        )
    return [
        _load_expert(model, name, sigma_range, options, layout, start or None)
        for name, sigma_range in ranges.items()
    ]


def _load_expert(
    model: Model,
    name: str,
    sigma_range: tuple[float, float],
    options: Options,
    layout: Layout,
    start: Path | None,
) -> Expert:
    train, device, is_lora = options.train, layout.device, options.train.method == "lora"
    dtype = compute_dtype(options.denoiser.precision, device)
    stored_dtype = torch.float32 if train.master_weights and not is_lora else dtype
    # Sharding moves one block at a time, so that no device ever holds the whole model.
    first_device = torch.device("cpu") if layout.shard_mesh else device
    loaded_dtype = stored_dtype
    if layout.shard_mesh and not is_lora and train.master_weights:  # Every rank holds it whole until then.
        loaded_dtype = denoisers.lossless_dtype(model, name, options.denoiser)
    denoiser = denoisers.load(model, name, options.denoiser, first_device, loaded_dtype)
    base_digest = _digest(denoiser)
    layout.ranks.require_same(base_digest, "weights of the denoiser")

    exempt_from_autocast(denoiser)
    denoiser.requires_grad_(not is_lora)
    if start:
        model.load_lora(denoiser, start if start.is_file() else denoisers.lora_path(start, model, name))
    elif is_lora:
        seed = options.schedule.seed
        model.add_lora(denoiser, train.lora_rank, train.lora_alpha, seed=seed, targets=train.lora_targets)
    for layer in denoiser.modules():
        if isinstance(layer, LoraLayer):
            layer.cast_input_dtype_enabled = False  # peft would cast to fp32, and autocast back again.
    denoisers.place(model, denoiser, options.denoiser, first_device)

    choose_attention(denoiser, options.launch.attention)
    if options.schedule.pack or options.sample.sample_source:
        model.enable_packing(denoiser)
    if layout.sequence_group:
        split_sequences(denoiser, layout.sequence_group)
    prepare_blocks(model.blocks(denoiser), options.launch, options.denoiser.offload_blocks, device)
    wrapped = _distribute(model, denoiser, layout, dtype, widen=loaded_dtype != stored_dtype)

    parameters = {name: weight for name, weight in denoiser.named_parameters() if weight.requires_grad}
    return Expert(
        name=name,
        sigma_range=sigma_range,
        denoiser=denoiser,
        wrapped=wrapped,
        parameters=parameters,
        optimizer=Optimizer(parameters, options.optimizer),
        is_lora=is_lora,
        base_digest=base_digest,
    )


def _distribute(
    model: Model, denoiser: nn.Module, layout: Layout, dtype: torch.dtype, widen: bool
) -> nn.Module:
    """With `widen`, each block becomes fp32 as it is sharded."""
    if layout.shard_mesh:
        # Casting the inputs would round timesteps and rotary tables: in bf16, 999 becomes 1000.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # That warning is about changing the output in place, which no objective does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        for module in (*model.blocks(denoiser), denoiser):
            for weight in module.parameters():
                if widen and not isinstance(weight, DTensor):
                    weight.data = weight.data.float()
            fully_shard(module, mesh=layout.shard_mesh, mp_policy=policy)
    elif layout.ranks.world_size > 1:
        return DistributedDataParallel(
            denoiser,
            init_sync=False,  # The digests agree, and a new LoRA is seeded.
            find_unused_parameters=not model.uses_every_weight,
            gradient_as_bucket_view=True,
        )
    return denoiser


def _digest(denoiser: nn.Module) -> str:
    """Tells checkpoints apart by the first values of each tensor, whether loaded in fp32 or bf16."""
    digest = xxhash.xxh3_64()
    for name, weight in sorted(denoiser.state_dict().items()):
        values = weight.flatten()[:_DIGESTED_VALUES].to(torch.bfloat16).view(torch.int16)
        digest.update(name.encode() + values.cpu().numpy().tobytes())
    return digest.hexdigest()
