"""The memory that a run takes on each GPU and on the host, worked out with no GPU and no weights."""

import functools
import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import accelerate
import torch
from torch import Tensor, nn

from reelfeed.api.outlook import LargestBatch
from reelfeed.denoisers import loading as denoisers
from reelfeed.denoisers.connectors import ConnectorSizes
from reelfeed.denoisers.offloading import count_share, on_device
from reelfeed.errors import SettingsError
from reelfeed.families import Batch, Model
from reelfeed.families.runtime.checkpoints import RandomCheckpoint
from reelfeed.families.runtime.streaming import empty_denoiser
from reelfeed.training.blocks import choose_attention, recomputed_share
from reelfeed.training.experts import choose_trained_weights, hidden_matrices, stored_dtype
from reelfeed.training.forecast.tracing import Phase, Tracer
from reelfeed.training.loaders import made_up_batch
from reelfeed.training.optimizer_trial import memory_needs
from reelfeed.training.options import Options
from reelfeed.training.settings import LaunchSettings
from reelfeed.training.texts import with_round_lengths

_PROCESS_BYTES = 2_000_000_000  # Python, torch, diffusers and CUDA's libraries
_BATCHES_ON_DEVICE = 3
_COPIES_TO_EXPORT = 3  # of a LoRA: gathered, renamed, and as the file's bytes
_USUAL_GPUS_PER_MACHINE = 8


class Savings(NamedTuple):
    """What a run does to save GPU memory. Counts are of the first so many blocks."""

    num_recomputed: int
    keep_attention: bool
    num_offloaded: int
    fp8_base: bool

    @classmethod
    def of(cls, options: Options, num_blocks: int) -> "Savings":
        launch, denoiser = options.launch, options.denoiser
        recomputed = count_share(num_blocks, recomputed_share(launch, denoiser.offload_blocks, is_gpu=True))
        if launch.activation_budget is not None:  # The compiler keeps no more than this would.
            recomputed = math.ceil((1 - launch.activation_budget) * num_blocks)
        offloaded = count_share(num_blocks, denoiser.offload_blocks)
        return cls(recomputed, launch.keep_attention, offloaded, denoiser.fp8_base)


class _Weights(NamedTuple):
    """Of one block, or of all that is in no block."""

    num_values: int
    total_bytes: int
    num_trained: int
    trained_bytes: int
    matrix_bytes: int  # of the frozen matrices, which can be offloaded
    fp8_bytes: int  # of the same in fp8

    @classmethod
    def of(cls, weights: Iterable[Tensor], matrices: Iterable[nn.Linear] = ()) -> "_Weights":
        weights, stored = list(weights), [layer.weight for layer in matrices]
        trained = [weight for weight in weights if weight.requires_grad]
        return cls(
            num_values=sum(weight.numel() for weight in weights),
            total_bytes=sum(weight.nbytes for weight in weights),
            num_trained=sum(weight.numel() for weight in trained),
            trained_bytes=sum(weight.nbytes for weight in trained),
            matrix_bytes=sum(matrix.nbytes for matrix in stored),
            fp8_bytes=sum(matrix.numel() for matrix in stored),
        )


class MemoryModel:
    """Of a run with these options, under any `Savings`. Making it checks the LoRA and attention."""

    def __init__(
        self,
        model: Model,
        options: Options,
        dtype: torch.dtype,
        world_size: int,
        batch: LargestBatch,
        checkpoint: Path | None,
    ) -> None:
        # This one never looks for a file.
        self._model = type(model)(model.name, RandomCheckpoint(type(model), model.checkpoint.known_configs))
        self._options, self._dtype, self._world_size, self._batch = options, dtype, world_size, batch
        experts = list(options.sigma_ranges(self._model))
        self._num_experts, self._num_untrained = len(experts), len(self._model.experts) - len(experts)
        launch = options.launch
        self._num_local = int(os.environ.get("LOCAL_WORLD_SIZE", min(world_size, _USUAL_GPUS_PER_MACHINE)))
        self._num_shards = {"none": 1, "full": world_size}.get(
            launch.sharding, launch.shard_ranks or self._num_local
        )
        self._traces: dict[tuple[bool, bool], list[Phase]] = {}

        denoiser: Any = empty_denoiser(model, experts[0], stored_dtype(options, dtype))
        with accelerate.init_empty_weights(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            choose_trained_weights(self._model, experts[0], denoiser, options, checkpoint)
        choose_attention(denoiser, launch.attention)
        if launch.attention.startswith("diffusers:"):  # It has no kernel for the CPU, where this runs.
            denoiser.set_attention_backend("native")
        self._denoiser, blocks = denoiser, model.blocks(denoiser)
        self.num_blocks = len(blocks)
        self._blocks = [_Weights.of(block.parameters(), denoisers.frozen_matrices(block)) for block in blocks]
        in_blocks = {weight for block in blocks for weight in block.parameters()}
        self._rest = _Weights.of([*set(denoiser.parameters()) - in_blocks, *denoiser.buffers()])
        self._all = _Weights(*map(sum, zip(self._rest, *self._blocks, strict=True)))
        self._connectors = ConnectorSizes(self._model, dtype)
        self._needs = memory_needs(options, dtype)
        self._state_bytes = int((self._needs.state + self._needs.average) * self._all.trained_bytes)
        if options.optimizer.optimizer == "muon":  # AdamW has the other weights, and a second moment.
            muon_bytes = sum(each.nbytes for each in hidden_matrices(model, denoiser).values())
            if not muon_bytes:
                raise SettingsError(
                    "Muon trains matrices, and this run has none. Choose another `optimizer`."
                )
            self._state_bytes += self._all.trained_bytes - muon_bytes
        matrices = [layer.weight for block in blocks for layer in denoisers.frozen_matrices(block)]
        self._largest_matrix_bytes = max((matrix.nbytes for matrix in matrices), default=0)
        # Gradients are there from a batch's start if an earlier batch left them, and in DDP's buckets.
        accumulates = (options.schedule.batches_per_step or 1) * launch.sequence_ranks > world_size
        self._has_gradients = accumulates or (world_size > 1 and self._num_shards == 1)

    @property
    def checkpoint_bytes(self) -> int:
        return self.weights_bytes + self._num_experts * self._state_bytes + self.lora_files_bytes

    @property
    def lora_files_bytes(self) -> int:
        """Of one step's files, for diffusers and for ComfyUI."""
        if self._options.train.method == "full":
            return 0
        itemsize: int = getattr(torch, self._options.output.save_dtype).itemsize
        return 2 * self._num_experts * self._all.num_trained * itemsize

    @property
    def weights_bytes(self) -> int:
        """Of those that are trained."""
        return self._num_experts * self._all.trained_bytes

    def offloaded_bytes(self, savings: Savings) -> int:
        connectors = self._connectors.host_bytes(savings.fp8_base, savings.num_offloaded / self.num_blocks)
        return self._num_experts * sum(self._matrix_bytes(savings)[: savings.num_offloaded]) + connectors

    def host_bytes(self, savings: Savings) -> int:
        """Of the machine that holds rank 0, leaving out files that are only mapped."""
        options, saving = self._options, 0
        if options.output.save:
            share = min(1, self._num_local / self._num_shards)
            saving = int(share * (self.weights_bytes + self._num_experts * self._state_bytes))
            if options.train.method != "full":
                saving += _COPIES_TO_EXPORT * self.weights_bytes
            else:
                saving = max(saving, self._all.trained_bytes)
        guests = self._num_untrained * (options.sample.has_prompts and self._num_shards == 1)
        sampling = guests * sum(self._matrix_bytes(savings))
        set_aside = int(self._needs.host_copy * self.weights_bytes) // self._num_shards
        per_process = _PROCESS_BYTES + self.offloaded_bytes(savings) + set_aside
        return self._num_local * per_process + saving + sampling

    def gpu_bytes(self, savings: Savings) -> int:
        """The peak of a step on the largest batch, counting tensors alone."""
        matrices, num_offloaded = self._matrix_bytes(savings), savings.num_offloaded
        weights = self._all.total_bytes - self._all.matrix_bytes + sum(matrices[num_offloaded:])
        # An expert that waits for its turn has its gradients, and its first blocks on the device.
        gradients = self._all.trained_bytes * (self._num_experts - 1 + self._has_gradients)
        level = (self._num_experts * (weights + self._state_bytes) + gradients) // self._num_shards
        level += (
            self._connectors.gpu_bytes(savings.fp8_base, num_offloaded / self.num_blocks) // self._num_shards
        )
        level += (self._num_experts - 1) * sum(matrices[: min(2, num_offloaded)])
        level += self._largest_matrix_bytes * savings.fp8_base + _BATCHES_ON_DEVICE * self._batch_bytes

        recomputed = self._trace(True, savings.keep_attention) if savings.num_recomputed else None
        kept = self._trace(False, False) if savings.num_recomputed < self.num_blocks else None
        peak = 0
        for pair in zip(recomputed or kept or (), kept or recomputed or (), strict=True):
            phase = self._in_parallel(pair[pair[0].block >= savings.num_recomputed])
            visiting = sum(matrices[each] for each in on_device(phase.block, phase.direction, num_offloaded))
            peak = max(peak, level + phase.peak_bytes + visiting)
            level += phase.growth_bytes
        return max(peak, level + int(self._needs.during_step * self._all.trained_bytes))

    def _matrix_bytes(self, savings: Savings) -> list[int]:
        return [block.fp8_bytes if savings.fp8_base else block.matrix_bytes for block in self._blocks]

    def _in_parallel(self, phase: Phase) -> Phase:
        """What Ulysses and FSDP make of a phase that was traced on one GPU."""
        block, itemsize = self._blocks[max(phase.block, 0)], self._dtype.itemsize
        is_reduced = self._num_shards > 1 and phase.direction < 0
        # The gradients of weights do not shrink with a rank's share of the tokens.
        is_traced = phase.direction < 0 and not self._traces_with_gradients
        gradients = is_traced * (itemsize * block.num_trained if is_reduced else block.trained_bytes)
        split = self._options.launch.sequence_ranks if phase.block >= 0 else 1
        growth = (phase.growth_bytes - gradients) // split + gradients
        peak = max(phase.peak_bytes // split, growth)
        if is_reduced:  # They are summed over the ranks in fp32, while the next block's are computed.
            peak += 4 * block.num_trained
            growth += (not self._has_gradients) * block.trained_bytes // self._num_shards - gradients
        if self._num_shards > 1:  # The weights outside the blocks are whole, as are this block and the next.
            peak += itemsize * (self._num_experts * self._rest.num_values + 2 * block.num_values)
        return Phase(phase.block, phase.direction, growth, peak)

    @property
    def _traces_with_gradients(self) -> bool:
        """FSDP makes a block's gradients anew for every batch."""
        return self._has_gradients and self._num_shards == 1

    def _trace(self, is_recomputed: bool, keep_attention: bool) -> list[Phase]:
        if (key := (is_recomputed, keep_attention)) not in self._traces:
            attention = "math" if self._options.launch.attention == "math" else "auto"
            launch = LaunchSettings(
                recompute=float(is_recomputed), keep_attention=keep_attention, attention=attention
            )
            self._traces[key] = self._tracer.trace(launch, self._traces_with_gradients)
        return self._traces[key]

    @functools.cached_property
    def _tensors(self) -> Batch:
        spec = self._model.spec
        # Texts are padded as for cuDNN, which takes the most.
        return with_round_lengths(made_up_batch(self._batch, spec, torch.device("cpu")), spec)

    @property
    def _batch_bytes(self) -> int:
        return sum(value.nbytes for value in self._tensors.values() if isinstance(value, Tensor))

    @functools.cached_property
    def _tracer(self) -> Tracer:
        denoisers.prepare_layers(self._denoiser)
        if self._batch.pack:
            self._model.enable_packing(self._denoiser)
        for weight in self._denoiser.parameters() if self._num_shards > 1 else ():
            if weight.requires_grad:  # FSDP gathers it in the type that is computed in.
                weight.data = weight.data.to(self._dtype)
        return Tracer(self._model, self._denoiser, self._connectors.module, self._dtype, self._tensors)
