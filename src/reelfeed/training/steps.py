"""One optimizer step, and the loss on fixed noise. Training and `reelfeed check` both run these."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from reelfeed.denoisers.precision import compute_dtype
from reelfeed.diffusion.noise import Floats, NoiseLevels
from reelfeed.diffusion.objective import Denoising, Objective
from reelfeed.diffusion.settings import NoiseSettings
from reelfeed.families import Batch, Model
from reelfeed.training.blocks import attention_kernel, step_context
from reelfeed.training.experts import TrainedDenoiser, evaluating
from reelfeed.training.meters import StepMeter, training_flops
from reelfeed.training.optimizer_trial import memory_needs
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.texts import with_round_lengths


@dataclass(frozen=True)
class BatchLoss:
    """A batch, less its tensors on the device, and the loss of each of its samples."""

    ids: dict[str, Any]
    per_sample: Tensor
    weighted: Tensor
    by_expert: Tensor  # (experts, B)
    sigmas: list[Floats]  # (B,) for each expert


class TrainStep:
    """Every expert trains on every batch, at its own noise levels, as it would in a run of its own."""

    def __init__(
        self,
        model: Model,
        experts: Sequence[TrainedDenoiser],
        options: Options,
        dims: ParallelDims,
        denoising: type[Denoising] = Denoising,
        objective: Objective | None = None,
        to_latents: Callable[[Batch], Batch] | None = None,
    ) -> None:
        self._model, self._experts, self._dims = model, experts, dims
        self._launch, self._to_latents = options.launch, to_latents or dict
        dtype = compute_dtype(options.denoiser.precision, dims.device)
        self._kernel = attention_kernel(options.launch.attention, dtype, dims.device)
        self._objectives = [
            denoising(model, NoiseLevels(model, options.noise, expert.sigma_range), dtype, objective)
            for expert in experts
        ]
        self._plain_objective = Denoising(model, NoiseLevels(model, NoiseSettings(), (0.0, 1.0)), dtype)
        self._accumulates = (options.schedule.batches_per_step or 1) > dims.data_world_size
        self._state_share = memory_needs(options, dtype).state
        self.scaler = torch.amp.GradScaler(dims.device.type, enabled=dtype == torch.float16)
        # A tiny model's cost model is that of the real thing, so its FLOPs would be made up.
        self._counts_flops = not model.name.startswith("tiny:")

    def accumulate(self, batches: Iterator[Batch], meter: StepMeter) -> list[BatchLoss]:
        """Leaves the gradients of one step's batches, averaged over the ranks. Collective."""
        losses: list[BatchLoss] = []
        while not losses or not losses[-1].ids["is_last_in_step"]:
            with meter.waiting():
                batch = next(batches)
            with meter.computing():
                batch = self._prepare(batch)
                with step_context(self._launch):
                    by_expert = torch.stack(list(self._backward(batch)))
            ids = {key: batch[key] for key in ("sample_id", "dataset_id", "epoch", "is_last_in_step")}
            per_sample, sigmas = by_expert.mean(0), [each.noise_levels(batch) for each in self._objectives]
            losses.append(BatchLoss(ids, per_sample, (per_sample * batch["weight"]).sum(), by_expert, sigmas))
            tokens = self._objectives[0].count_tokens(batch)[batch["sample_id"].numpy() >= 0]
            meter.num_samples += len(tokens)
            meter.num_tokens += int(tokens.sum())
            if self._counts_flops:
                meter.flops += sum(training_flops(self._model, tokens, e.is_lora) for e in self._experts)
        return losses

    def rehearse(self, batch: Batch) -> None:
        """Runs a made-up batch of latents as a step would, and changes nothing. Collective."""
        with contextlib.ExitStack() as stack:
            for expert in self._experts:
                # DDP holds its gradients already.
                with_gradients = self._accumulates and expert.wrapped is expert.denoiser
                stack.enter_context(expert.optimizer.rehearsing(with_gradients, self._state_share))
            stack.enter_context(step_context(self._launch))
            for expert in self._experts:
                with expert.accumulating(is_last=True):
                    self._plain_objective(expert.wrapped, self._round_texts(batch)).sum().backward()

    def update(self, learning_rate: float) -> Tensor:
        """Steps every optimizer, and returns the norm of all gradients before clipping."""
        norms = [expert.optimizer.step(learning_rate, self.scaler) for expert in self._experts]
        self.scaler.update()
        return torch.stack(norms).float().square().sum().sqrt()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The loss of one step's batches. Collective."""
        total = 0.0
        # It is not worth a second set of compiled graphs.
        with evaluating(self._experts), torch.compiler.set_stance("force_eager"):
            for batch in map(self._prepare, batches):
                for expert, objective in zip(self._experts, self._objectives, strict=True):
                    total += (objective(expert.denoiser, batch) * batch["weight"]).sum().item()
        return float(self._dims.gather_numbers([total]).mean()) / len(self._experts)

    def _prepare(self, batch: Batch) -> Batch:
        return self._round_texts(self._to_latents(batch))

    def _round_texts(self, batch: Batch) -> Batch:
        is_cudnn = self._kernel == SDPBackend.CUDNN_ATTENTION
        return with_round_lengths(batch, self._model.spec) if is_cudnn else batch

    def _backward(self, batch: Batch) -> Iterator[Tensor]:
        for expert, objective in zip(self._experts, self._objectives, strict=True):
            with expert.accumulating(batch["is_last_in_step"]):
                per_sample = objective(expert.wrapped, batch)
                self.scaler.scale((per_sample * batch["weight"]).sum()).backward()
            yield per_sample.detach()
