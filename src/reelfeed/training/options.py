"""All the options of a run, checked against each other and against a checkpoint's."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from reelfeed.datasets import ScanSettings
from reelfeed.editing.settings import EditingSettings
from reelfeed.encoding import EncodeSettings
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.loading.pixels.settings import PixelSettings
from reelfeed.loading.settings import LatentSettings, LoaderSettings
from reelfeed.planning import PlanSettings
from reelfeed.scheduling import ScheduleSettings
from reelfeed.settings import Settings, names_of, suggest
from reelfeed.training.settings import (
    DenoiserSettings,
    LaunchSettings,
    NoiseSettings,
    OptimizerSettings,
    OutputSettings,
    SampleSettings,
    TrainSettings,
)

S = TypeVar("S", bound=Settings)

SETTINGS_CLASSES: tuple[type[Settings], ...] = (
    TrainSettings,
    DenoiserSettings,
    OptimizerSettings,
    NoiseSettings,
    ScheduleSettings,
    OutputSettings,
    SampleSettings,
    LaunchSettings,
    ScanSettings,
    PlanSettings,
    EncodeSettings,
    LatentSettings,
    PixelSettings,
    EditingSettings,
    LoaderSettings,
)

_log = logging.getLogger(__name__)


# They describe the machine, so a checkpoint does not pass them on.
_OF_THE_LAUNCH = {
    *names_of(LaunchSettings, LoaderSettings),
    *("device", "decode_workers", "scan_workers", "verify", "time_limit_seconds", "offload_blocks"),
    *("decode_processes", "save", "log_format", "trackers"),
}
# They decide what a checkpoint's tensors mean.
_OF_THE_TENSORS = {
    *("method", "lora_rank", "lora_alpha", "lora_targets", "init_lora", "experts"),
    *("precision", "master_weights", "fp8_base", "optimizer"),
}
# They decide which samples each step holds.
_OF_THE_DATA = {
    *names_of(ScheduleSettings, ScanSettings, PlanSettings, EncodeSettings),
    *("from_pixels", "synthetic_samples", "image_dropout", "video_dropout", "max_latent_frames"),
} - _OF_THE_LAUNCH
# Giving one side of any of these drops what a checkpoint remembers of the others.
_ALTERNATIVES = (
    ({"steps"}, {"epochs"}),
    ({"batch_size", "base_resolution"}, {"batch_tokens"}),
    ({"resolution"}, {"max_pixels"}, {"height", "width"}),
    ({"fps"}, {"frame_step"}, {"duration_seconds"}),
)


class Options:
    """Flat options, sorted into their `Settings` classes."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        known = names_of(*SETTINGS_CLASSES)
        for name in given:
            if name not in known:
                raise SettingsError(f"There is no option {name!r}. {suggest(name, known)}")
        self.given = dict(given)
        self.values = {
            name: value
            for cls in SETTINGS_CLASSES
            for name, value in dataclasses.asdict(self.build(cls)).items()
        }
        self.train = self.build(TrainSettings)
        self.denoiser = self.build(DenoiserSettings)
        self.optimizer = self.build(OptimizerSettings)
        self.noise = self.build(NoiseSettings)
        self.schedule = self.build(ScheduleSettings)
        self.output = self.build(OutputSettings)
        self.sample = self.build(SampleSettings)
        self.launch = self.build(LaunchSettings)
        self.encode = self.build(EncodeSettings)
        self._refuse_conflicts()

    def of(self, *classes: type[Settings]) -> dict[str, Any]:
        """Those of the given options that belong to these classes."""
        return {name: self.given[name] for name in names_of(*classes) if name in self.given}

    def build(self, cls: type[S]) -> S:
        return cls(**self.of(cls))

    def for_world(self, data_world_size: int) -> Self:
        """With the schedule's defaults filled in, so that it stays the same on any number of ranks."""
        return type(self)(self.given | dataclasses.asdict(self.schedule.for_world(data_world_size)))

    def for_sources(self, has_sources: bool) -> Self:
        """Samples with sources are always packed, and only they take the options for editing."""
        if has_sources:
            return type(self)(self.given | {"pack": True})
        unusable = [
            name for name in names_of(EditingSettings) if self.values[name] != getattr(EditingSettings, name)
        ]
        if self.noise.timesteps == "by-task":
            unusable.append("timesteps")
        if unusable:
            named = ", ".join(f"{name}={self.values[name]}" for name in unusable)
            raise SettingsError(f"Only samples with sources take {named}, and DATA has none. Leave that out.")
        return self

    def to_remember(self) -> dict[str, Any]:
        """What a checkpoint stores. A dataset's layout may set what was not given, so that stays unset."""
        unset = set(names_of(ScanSettings, PlanSettings)) - set(self.given)
        return {name: value for name, value in self.values.items() if name not in _OF_THE_LAUNCH | unset}

    @classmethod
    def resuming(cls, given: Mapping[str, Any], remembered: Mapping[str, Any]) -> Self:
        """A checkpoint's options with `given` on top. Refuses changes under which it cannot go on."""
        kept = dict(remembered)
        for sides in _ALTERNATIVES:
            if any(given.get(name) for side in sides for name in side):
                others = [side for side in sides if not any(given.get(name) for name in side)]
                kept = {
                    name: value for name, value in kept.items() if not any(name in side for side in others)
                }
        now = cls(kept | {name: value for name, value in given.items() if value is not None}).for_world(1)
        before = cls(remembered).values
        changed = [name for name in before if name not in _OF_THE_LAUNCH and before[name] != now.values[name]]

        def describe(names: list[str]) -> str:
            return "; ".join(f"{name} was {before[name]!r} and is now {now.values[name]!r}" for name in names)

        if fixed := [name for name in changed if name in _OF_THE_TENSORS]:
            raise SettingsError(
                f"This run cannot resume: {describe(fixed)}. Undo that change, or choose another output "
                "folder."
            )
        if (fixed := [name for name in changed if name in _OF_THE_DATA]) and not now.launch.new_data:
            raise SettingsError(
                f"This run cannot resume: {describe(fixed)}. Undo that change, add --new-data to go on in a "
                "new epoch, or choose another output folder."
            )
        if changed:
            _log.info("Changed since the checkpoint: %s.", describe(changed))
        return now

    def check_model(self, model: Model) -> None:
        """Refuses at once what would otherwise fail only after the data is encoded."""
        self.sigma_ranges(model)
        if self.schedule.pack and not model.can_pack:
            raise SettingsError(f"{model.family} cannot train on packed sequences. Leave pack out.")
        if self.denoiser.second_denoiser_file and len(model.experts) < 2:
            raise SettingsError(f"{model.family} has one denoiser. Leave second_denoiser_file out.")
        for name in ("denoiser_file", "second_denoiser_file"):
            if self.values[name] and not os.path.isfile(os.path.expanduser(self.values[name])):
                raise SettingsError(f"{name} {self.values[name]} is not a file. Check its path.")

    def sigma_ranges(self, model: Model) -> dict[str, tuple[float, float]]:
        """The experts to train, each with its range of noise levels."""
        experts = list(model.experts.items())
        if self.train.experts != "both":
            if len(experts) < 2:
                raise SettingsError(
                    f"experts is {self.train.experts!r}, and {model.family} has one. Leave it out."
                )
            experts = experts[:1] if self.train.experts == "high" else experts[1:]
        ranges = {}
        for name, (low, high) in experts:
            ranges[name] = (max(low, self.noise.min_sigma), min(high, self.noise.max_sigma))
            if ranges[name][0] >= ranges[name][1]:
                raise SettingsError(
                    f"min_sigma and max_sigma ({self.noise.min_sigma} to {self.noise.max_sigma}) leave "
                    f"nothing for the expert {name}, which covers {low} to {high}. Widen them, or set "
                    "experts."
                )
        return ranges

    def _refuse_conflicts(self) -> None:
        values = self.values
        is_full, is_sharded = self.train.method == "full", self.launch.sharding != "none"
        is_pure_fp16 = is_full and not self.train.master_weights and self.denoiser.precision == "fp16"
        conflicts = (
            ("method", is_full, ("init_lora", "fp8_base", "offload_blocks")),
            ("sharding", is_sharded, ("fp8_base", "offload_blocks")),
            ("optimizer", self.optimizer.optimizer == "adamw-8bit" and is_sharded, ("sharding",)),
            ("master_weights", is_pure_fp16, ("precision",)),
            ("sequence_ranks", self.launch.sequence_ranks > 1, ("pack", "sample_source")),
            ("from_pixels", self.train.from_pixels, ("pack", "num_clips")),
            ("from_pixels", not self.train.from_pixels, ("crop_scale", "flip")),
            ("activation_budget", self.launch.activation_budget is not None, ("offload_blocks", "fit")),
        )
        for name, applies, others in conflicts:
            for other in others:
                if applies and values[other]:
                    raise SettingsError(
                        f"{name}={values[name]} and {other}={values[other]} do not go together. Change one."
                    )
