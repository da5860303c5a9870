"""A run as it was asked for, checked against its folder and its data before any weights are read."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

import reelfeed as rf
from reelfeed import storage
from reelfeed.api.several import Datasets, Mix, read_entries
from reelfeed.denoisers.loading import trained_weights
from reelfeed.diffusion.objective import Objective
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.families.opening import with_encoders
from reelfeed.families.registry import load_again
from reelfeed.generation.generator import Request, read_requests
from reelfeed.settings import warn_on_rank0
from reelfeed.training import preflight
from reelfeed.training.audio import with_silent_targets
from reelfeed.training.branches import Branch
from reelfeed.training.checkpoints import (
    RunState,
    list_checkpoints,
    reading_tensors,
)
from reelfeed.training.data import DataRef
from reelfeed.training.forecast.forecaster import Forecaster, Target
from reelfeed.training.loaders import (
    next_epoch,
)
from reelfeed.training.loras import kept_loras
from reelfeed.training.options import Options, with_trained_experts_file
from reelfeed.training.settings import LaunchSettings
from reelfeed.training.sources import DataSources

PathLike = str | os.PathLike[str]

_FILES_LISTED = 100

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """What was asked for, and what the output folder holds of it."""

    source: DataSources
    checkpoint: Path | None
    before: RunState | None
    asked: Mapping[str, Any]
    """The options of this launch, without those that are remembered."""
    branch: Branch | None
    """The one that this launch is on."""
    begins_branch: bool

    @classmethod
    def read(
        cls,
        data: Datasets,
        model: PathLike,
        output: PathLike,
        cache: PathLike | None,
        objective: Objective | None,
        on_plan: Callable[[rf.Plan], None] | None,
        options: Mapping[str, Any],
    ) -> Self:
        if storage.is_remote(os.fspath(output)):
            raise SettingsError(f"The output {output} is a URL. Name a folder that every rank can reach.")
        if objective is not None and not callable(objective):
            raise SettingsError(
                f"objective must be a function of the denoiser and a batch, not {objective!r}."
            )
        folder = Path(storage.absolute(output))
        checkpoint = max(list_checkpoints(folder), default=None)
        branch, begins_branch = Branch.current(folder), False
        if step := LaunchSettings.pick(options).resume_from:
            # The same command again goes on with its branch, as it does with any run.
            if begins_branch := branch != (asked := Branch.asked_for(step, options)):
                branch, checkpoint = asked, asked.find_checkpoint(folder)
            else:
                _log.info("The run has branched at step %d with these options already, so it goes on.", step)
        before = RunState.read(checkpoint) if checkpoint else None
        loaded = load_again(model, before.model if before else "")
        if before and before.objective and objective is None:
            raise SettingsError(
                f"This run trains with its own objective, {before.objective}. Resume it from Python with "
                "that objective, or choose another output folder."
            )
        options = with_trained_experts_file(options, before.options if before else {})
        chosen = Options.resuming(options, before.options) if before else Options.of(options)
        if begins_branch and not chosen.output.save:
            raise SettingsError(
                "`resume_from` begins a branch, which `save=False` would not keep. Give only one."
            )
        loaded = with_encoders(loaded, chosen.encode)
        chosen.check_model(loaded)
        _refuse_wrong_folder(folder, loaded, before)
        source = DataSources(
            entries=read_entries(data),
            cache=None if cache is None else os.fspath(cache),
            output=folder,
            model=loaded,
            options=chosen,
            asked=options,
            on_plan=on_plan or _warn_of_skipped,
        )
        source.protect_data()
        return cls(source, checkpoint, before, options, branch, begins_branch)

    @property
    def takes_data_as_it_is(self) -> bool:
        return not self.before or self.source.options.launch.new_data

    def for_world(self, data_world_size: int) -> Self:
        options = self.source.options.for_world(data_world_size)
        return dataclasses.replace(self, source=dataclasses.replace(self.source, options=options))

    def check(
        self, target: Target, device: torch.device, can_offload: bool
    ) -> tuple[Mix, DataRef, Forecaster, list[Request]]:
        """Finds the samples, and refuses all that can be seen to fail without weights."""
        source, before = self.source, self.before
        model, options = source.model, source.options
        preflight.check_tools(options, device, target.dtype)
        preflight.check_denoisers(model, options)
        if self.checkpoint:
            for expert in options.sigma_ranges(model):
                with reading_tensors(self.checkpoint, expert):
                    pass
        mix, ref = (source.find if self.takes_data_as_it_is else source.reopen)(before.data if before else {})
        requests = []
        if options.sample.has_prompts:
            requests = read_requests(model, options.sample, _commonest_size(mix))
        if options.sample.has_prompts or any(isinstance(each, rf.Plan) for each in mix.datasets):
            preflight.check_encoders(model)
        options = options.for_data(mix.is_editing, model)
        options = options if before else with_silent_targets(options, model, mix)
        steps_done, position, is_changed = 0, (0, 0), False
        if before:
            steps_done, position = before.step, (before.loader["epoch"], before.loader["step_in_epoch"])
            is_changed = ref["fingerprint"] != before.data["fingerprint"]
            is_changed = is_changed or bool(options.changes(before.options, "data"))
        forecaster = Forecaster(model, mix, options, target, self.checkpoint, steps_done, position)
        if is_changed and options.launch.new_data:
            self.require_a_step(forecaster.steps)
        self._explain_half_used(mix)
        if model.is_distilled:
            warn_on_rank0(
                f"{model.name} is distilled to sample in a few steps, and training undoes that. Train "
                f"{model.family}'s undistilled checkpoint instead, and use its LoRA with this one."
            )
        caches = [each.location for each in mix.datasets if isinstance(each, rf.Cache)]
        preflight.warn_of_unused_options(
            options.replace(balance_ranks=self.asked.get("balance_ranks")),  # The run's own is cut to a step.
            model,
            can_offload,
            **source.facts,
            is_cache_remote=any(map(storage.is_remote, [*caches, ref.get("cache") or ""])),
            is_fp32=target.dtype == torch.float32,
            world_size=target.world_size,
            steps_done=steps_done,
            num_steps=forecaster.steps,
        )
        return mix, ref, forecaster, requests

    def _explain_half_used(self, mix: Mix) -> None:
        options = self.source.options
        count = options.schedule.batches_per_step or 1
        if options.optimizer.lr_scaling != "none" and options.schedule.batch_tokens and count > 1:
            _log.info(
                "Under `batch_tokens`, `lr_scaling` counts only `batches_per_step`, which is %d.", count
            )
        is_asked = self.asked.keys() & {"holdout", "eval_samples"}
        holds_out = any(each.held_out.any() for each in mix.datasets)
        if is_asked and options.plan.holdout and not options.output.eval_samples and holds_out:
            warn_on_rank0(
                "`holdout` keeps samples out of training, but with `eval_samples=0` no loss is measured on "
                "them."
            )

    def require_a_step(self, num_steps: int) -> None:
        if (before := self.before) and num_steps == before.step:
            has_epochs = self.source.options.train.epochs
            option, least = ("epochs", next_epoch(before.loader)) if has_epochs else ("steps", before.step)
            raise SettingsError(
                f"`new_data` takes up changes, but no step is left for them. Raise `{option}` above {least}."
            )

    def check_steps(self, num_steps: int) -> None:
        if self.before and num_steps < self.before.step:
            epochs = self.source.options.train.epochs
            asked, option = (f"{epochs} epochs", "epochs") if epochs else (num_steps, "steps")
            raise SettingsError(
                f"The run in {self.source.output} is at step {self.before.step}, past the {asked} asked "
                f"for. Raise `{option}`, or choose another output folder."
            )

    def check_disk(self, forecaster: Forecaster, ref: DataRef) -> None:
        needs = {self.source.output: forecaster.output_bytes}
        if forecaster.cache_bytes and not storage.is_remote(ref["cache"]):
            needs[Path(ref["cache"])] = forecaster.cache_bytes
        preflight.check_disk(needs)


def _warn_of_skipped(plan: rf.Plan) -> None:
    for warning in plan.catalog.warnings:
        _log.warning("Warning: %s", warning)
    skipped = plan.skipped
    for file in skipped.slice(0, _FILES_LISTED).to_pylist():
        _log.warning("%(path)r is skipped: %(reason)s", file)
    if len(skipped) > _FILES_LISTED:
        _log.warning(
            "So are %d more files. The plan's `skipped` lists them all.", len(skipped) - _FILES_LISTED
        )
    if num_clips := len(plan.skipped_clips):
        _log.warning("Clips left out: %d. The plan's `skipped_clips` lists them with reasons.", num_clips)


def _refuse_wrong_folder(folder: Path, model: Model, before: RunState | None) -> None:
    if before and before.family != model.family:
        raise SettingsError(
            f"This run cannot resume: model was {before.model} and is now {model.name}. "
            "Undo that change, or choose another output folder."
        )
    for expert in () if before else model.experts:
        if weights := trained_weights(folder, model, expert):
            raise SettingsError(
                f"{folder} holds no checkpoint to resume, and a new run would replace {weights}. "
                "Choose another output folder; `init_lora` starts from an existing LoRA."
            )
    if not before and len(kept_loras(folder)) > 1:  # One may be left by a first checkpoint that failed.
        raise SettingsError(
            f"{folder} holds no checkpoint to resume, and a new run would replace the LoRAs in "
            f"{folder / 'loras'}. Choose another output folder, or move those."
        )


def _commonest_size(mix: Mix) -> tuple[int, int, int]:
    dataset = max(mix.datasets, key=lambda each: np.bincount(each.bucket_ids).max())
    frames, height, width = dataset.buckets[np.bincount(dataset.bucket_ids).argmax()].tolist()
    return frames, height, width
