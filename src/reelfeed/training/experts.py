"""The denoisers in training: loaded, adapted, placed on the devices, and each given an optimizer."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from reelfeed.denoisers import loading as denoisers
from reelfeed.denoisers.connectors import place_connectors
from reelfeed.denoisers.offloading import bring_to_device
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.families.runtime import dora, lora, variants
from reelfeed.settings import warn_on_rank0
from reelfeed.training.blocks import choose_attention, prepare_blocks
from reelfeed.training.optimizer import Optimizer
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.parallel.ulysses import split_sequences


@dataclass(frozen=True, kw_only=True)
class TrainedDenoiser:
    """One denoiser. Most models have a single expert, for all noise levels."""

    name: str
    sigma_range: tuple[float, float]
    denoiser: nn.Module
    wrapped: nn.Module  # what a training step calls: the denoiser, or DDP around it
    parameters: dict[str, nn.Parameter]  # those that are trained
    optimizer: Optimizer
    blocks: list[nn.Module]
    is_lora: bool  # or one of its variants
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
        """Copies of the weights to export, whole and on the CPU of the ranks that `keep` them. Collective."""
        weights = {}
        with evaluating([self]):
            for name, parameter in self.parameters.items():
                whole = unsharded(parameter.detach())
                if keep:
                    weights[name] = whole.to("cpu", copy=True)
            if keep and any(dora.layers_of(self.denoiser)):  # Its export depends on the frozen weights.
                weights |= dora.comfyui_scales(self.denoiser, self.blocks, bring_to_device)
        return weights


@contextlib.contextmanager
def evaluating(experts: Sequence[TrainedDenoiser]) -> Iterator[None]:
    """Meanwhile the denoisers have the weights that are exported, such as the average of the trained ones."""

    def drop_gathered() -> None:
        # After a forward pass, FSDP keeps a whole copy of the weights outside the blocks for the next.
        for expert in experts:
            if isinstance(expert.denoiser, FSDPModule):
                expert.denoiser.reshard()

    with contextlib.ExitStack() as stack:
        for expert in experts:
            stack.enter_context(expert.optimizer.evaluating())
        stack.callback(drop_gathered)
        yield


def hidden_matrices(model: Model, denoiser: nn.Module) -> dict[str, nn.Parameter]:
    """What Muon is made for: no vectors, convolutions, or first and last layers of the denoiser itself."""
    in_blocks = {weight for block in model.blocks(denoiser) for weight in block.parameters()}
    return {
        name: weight
        for name, weight in denoiser.named_parameters()
        if weight.requires_grad and weight.ndim == 2 and (weight in in_blocks or ".lora_" in name)
    }


def unsharded(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def load_experts(
    model: Model, options: Options, dims: ParallelDims, checkpoint: Path | None = None
) -> list[TrainedDenoiser]:
    """The experts that `options` train. A `checkpoint` gives only a LoRA's layers, and no state yet."""
    place_connectors(model, options.denoiser, dims.device, dims.shard_mesh)
    return [
        _load_expert(model, name, sigma_range, options, dims, checkpoint)
        for name, sigma_range in options.sigma_ranges(model).items()
    ]


def stored_dtype(options: Options, dtype: torch.dtype) -> torch.dtype:
    """Of the denoiser's own weights, in a run that computes in `dtype`."""
    return torch.float32 if options.train.master_weights and options.train.method == "full" else dtype


def choose_trained_weights(
    model: Model, expert: str, denoiser: nn.Module, options: Options, checkpoint: Path | None
) -> None:
    """Marks all weights as trained, or adds the LoRA."""
    train = options.train
    denoiser.requires_grad_(train.method == "full")
    if train.init_lora:
        start = checkpoint or Path(train.init_lora).expanduser()
        if start.is_file() and len(options.sigma_ranges(model)) > 1:
            raise SettingsError(
                f"`init_lora` {start} is one file, and two experts are trained. Name a run's folder, or set "
                "`experts`."
            )
        if not start.is_file():
            start = denoisers.require_sound(start, denoisers.lora_path(start, model, expert))
        model.load_lora(denoiser, start)
        if (found := lora.method_of(denoiser)) != train.method:
            raise SettingsError(
                f"`init_lora` {start} was trained with `method={found!r}`. Set that here too."
            )
    elif train.method in ("lokr", "dora"):
        _add_variant(model, denoiser, options)
    elif train.method == "lora":
        seed, targets = options.schedule.seed, train.lora_targets
        if checkpoint and targets:  # Earlier releases let a run begin with targets that match nothing.
            targets = tuple(each for each in targets if not lora.unmatched_targets(denoiser, [each]))
        model.add_lora(denoiser, train.lora_rank, train.lora_alpha, seed=seed, targets=targets)


def _add_variant(model: Model, denoiser: nn.Module, options: Options) -> None:
    train, seed, rename = options.train, options.schedule.seed, model.comfyui_layers
    layers = variants.linear_layers(
        denoiser, model.blocks(denoiser), train.lora_targets or model.lora_targets
    )
    for target in train.lora_targets or ():
        if not any(lora.ends_in(name, [target]) for name in layers):
            raise SettingsError(
                f"`method={train.method!r}` adapts linear layers of the repeated blocks, and none ends in "
                f"{target}. Give ends of their names in `lora_targets`, such as to_q."
            )
    alpha = train.lora_alpha or train.lora_rank
    if train.method == "dora":
        variants.add_dora(denoiser, layers, train.lora_rank, alpha, seed, rename)
        return
    if not train.lora_targets and (stacked := variants.stacked_layers(layers, rename)):
        layers = {name: count for name, count in layers.items() if name not in stacked}
        if not next(denoiser.parameters()).is_meta:  # The forecast comes here too.
            ends = ", ".join(sorted({name.rpartition(".")[2] for name in stacked}))
            warn_on_rank0(f"The LoKr leaves out {ends}: ComfyUI stacks these layers, and could not load it.")
    variants.add_lokr(denoiser, layers, train.lora_rank, alpha, train.lokr_factor, seed, rename)


def _load_expert(
    model: Model,
    name: str,
    sigma_range: tuple[float, float],
    options: Options,
    dims: ParallelDims,
    checkpoint: Path | None,
) -> TrainedDenoiser:
    settings, device, is_lora = options.denoiser, dims.device, options.train.method != "full"
    dtype = stored_dtype(options, compute_dtype(settings.precision, device))
    keep_fp32 = is_lora or not dims.shard_mesh  # FSDP wants all trained weights in one type.
    stream = denoisers.open_stream(
        model, name, dtype, denoisers.single_file(model, name, settings), keep_fp32
    )
    denoiser = stream.denoiser
    choose_trained_weights(model, name, denoiser, options, checkpoint)
    choose_attention(denoiser, options.launch.attention)
    if options.schedule.pack or (options.sample.sample_source and not model.takes_sources):
        model.enable_packing(denoiser)
    if dims.sequence_group:
        split_sequences(denoiser, dims.sequence_group)
    prepare_blocks(model.blocks(denoiser), options.launch, settings.offload_blocks, device)

    denoisers.load(model, stream, settings, device, dims.shard_mesh)
    # Under `auto`, a run may move between cards that compute in different types.
    base_digest = _digest(stream.first_values, torch.float32 if settings.precision == "auto" else dtype)
    dims.ranks.require_same(base_digest, "weights of the denoiser")
    wrapped = denoiser
    if dims.ranks.world_size > 1 and not dims.shard_mesh:
        wrapped = DistributedDataParallel(
            denoiser,
            init_sync=False,  # The digests agree, and a new LoRA is seeded.
            find_unused_parameters=not model.uses_every_weight,
            gradient_as_bucket_view=True,
        )

    parameters = {name: weight for name, weight in denoiser.named_parameters() if weight.requires_grad}
    return TrainedDenoiser(
        name=name,
        sigma_range=sigma_range,
        denoiser=denoiser,
        wrapped=wrapped,
        parameters=parameters,
        optimizer=Optimizer(parameters, options.optimizer, hidden_matrices(model, denoiser)),
        blocks=model.blocks(denoiser),
        is_lora=is_lora,
        base_digest=base_digest,
    )


def _digest(first_values: dict[str, Tensor], dtype: torch.dtype) -> str:
    """Tells checkpoints apart by the first values of each tensor, whether stored in fp32 or bf16."""
    digest = xxhash.xxh3_64()
    for name, values in sorted(first_values.items()):
        digest.update(name.encode() + values.to(dtype).bfloat16().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()
