"""All the options of a run, checked against each other and against a checkpoint's."""

import dataclasses
import logging
import typing
from collections.abc import Mapping
from typing import Any, Self

from reelfeed.datasets.settings import ScanSettings
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.diffusion.settings import NoiseSettings
from reelfeed.editing.settings import EditingSettings
from reelfeed.encoding.settings import EncodeSettings
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.generation.settings import SampleSettings
from reelfeed.loading.pixels.settings import PixelSettings
from reelfeed.loading.settings import LatentSettings, LoaderSettings
from reelfeed.planning.settings import PlanSettings
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.settings import Resume, Settings, names_of, refuse_unknown
from reelfeed.training.method_settings import OptimizerSettings
from reelfeed.training.settings import LaunchSettings, OutputSettings, TrainSettings

_log = logging.getLogger(__name__)

# Giving one side of any of these drops what a checkpoint remembers of the others.
_ALTERNATIVES = (
    ({"steps"}, {"epochs"}),
    ({"batch_size", "base_resolution"}, {"batch_tokens"}),
    ({"resolution"}, {"max_pixels"}, {"height", "width"}),
    ({"fps"}, {"frame_step"}, {"duration_seconds"}),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of every stage."""

    train: TrainSettings
    denoiser: DenoiserSettings
    optimizer: OptimizerSettings
    noise: NoiseSettings
    schedule: ScheduleSettings
    output: OutputSettings
    sample: SampleSettings
    launch: LaunchSettings
    scan: ScanSettings
    plan: PlanSettings
    encode: EncodeSettings
    latents: LatentSettings
    pixels: PixelSettings
    editing: EditingSettings
    loader: LoaderSettings

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Sorts keyword arguments into their settings."""
        refuse_unknown(given, list(RESUME_RULES))
        groups: dict[str, Any] = {name: settings.pick(given) for name, settings in _GROUPS.items()}
        return cls(**groups)

    @classmethod
    def resuming(cls, given: Mapping[str, Any], remembered: Mapping[str, Any]) -> Self:
        """A checkpoint's options with `given` on top. Refuses changes under which it cannot go on."""
        kept = dict(remembered)
        for sides in _ALTERNATIVES:
            others = [side for side in sides if not any(map(given.get, side))]
            for name in set().union(*others) if len(others) < len(sides) else ():
                kept.pop(name, None)
        given = {name: value for name, value in given.items() if value is not None}
        for name, fault in _faults(kept).items():
            if name not in given:
                remedy = {
                    "fixed": "Choose another output folder",
                    "data": f"Give `{name}` and `new_data=True`",
                }
                raise SettingsError(
                    f"{fault} That value comes from the run's checkpoint. "
                    f"{remedy.get(RESUME_RULES[name], f'Give another with `{name}`')}."
                )
        now = cls.of(kept | given).for_world(1)

        def changes(*rules: Resume) -> str:
            found = now.changes(remembered, *rules).items()
            return "; ".join(f"`{name}` was {was!r} and is now {value!r}" for name, (was, value) in found)

        if changed := changes("fixed"):
            raise SettingsError(
                f"This run cannot resume: {changed}. Undo that change, or choose another output folder."
            )
        if (changed := changes("data")) and not now.launch.new_data:
            raise SettingsError(
                f"This run cannot resume: {changed}. Undo that change, add `new_data=True` to go on with "
                "it, or choose another output folder."
            )
        if changed := changes("free", "data"):
            _log.info("Changed since the checkpoint: %s.", changed)
        return now

    def __post_init__(self) -> None:
        train, launch = self.train, self.launch
        is_full, is_sharded = train.method == "full", launch.sharding != "none"
        is_pure_fp16 = is_full and not train.master_weights and self.denoiser.precision == "fp16"
        conflicts = (
            ("method", is_full, ("init_lora", "fp8_base", "offload_blocks")),
            # FSDP would round its magnitudes to 16 bits, by more than a step changes them.
            ("method", train.method == "dora" and is_sharded, ("sharding",)),
            ("sharding", is_sharded, ("fp8_base", "offload_blocks")),
            ("optimizer", not self.optimizer.can_shard and is_sharded, ("sharding",)),
            ("master_weights", is_pure_fp16, ("precision",)),
            ("sequence_ranks", launch.sequence_ranks > 1, ("pack", "sample_source")),
            ("from_pixels", train.from_pixels, ("pack", "num_clips")),
            ("from_pixels", not train.from_pixels, ("crop_scale", "flip")),
            ("activation_budget", launch.activation_budget is not None, ("offload_blocks", "fit")),
        )
        values = self._values()
        for name, applies, others in conflicts:
            for other in filter(values.get, others if applies else ()):
                raise SettingsError(
                    f"`{name}={values[name]!r}` and `{other}={values[other]!r}` do not go together. "
                    "Change one."
                )

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for settings in vars(self).values() for name, value in settings.given.items()}

    @property
    def chosen_for_editing(self) -> dict[str, Any]:
        """Without those at their default, since a checkpoint gives them all."""
        given = self.editing.given.items()
        return {name: value for name, value in given if value != getattr(EditingSettings, name)}

    def replace(self, **changes: Any) -> Self:
        return self.of(self.given | changes)

    def for_world(self, data_world_size: int) -> Self:
        """With the schedule's defaults filled in, so that it stays the same on any number of ranks."""
        return dataclasses.replace(self, schedule=self.schedule.for_world(data_world_size))

    def for_data(self, is_editing: bool, model: Model) -> Self:
        """Samples with sources are packed, but for images, and only they take the options for editing."""
        if is_editing:
            return self if model.takes_sources else self.replace(pack=True)
        unusable = self.chosen_for_editing
        if self.noise.timesteps == "by-task":
            unusable["timesteps"] = "by-task"
        if named := ", ".join(f"`{name}={value!r}`" for name, value in unusable.items()):
            raise SettingsError(
                f"Only samples with sources take {named}, and the data has none. Leave that out."
            )
        return self

    def changes(self, remembered: Mapping[str, Any], *rules: Resume) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each option under these rules that differs from a checkpoint's."""
        after = self._values()
        # An earlier release may have stored a value that is now out of range.
        refused = {name: remembered[name] for name in _faults(remembered)}
        before = self.of({**remembered, **{name: after[name] for name in refused}})._values() | refused
        names = (name for name in before if RESUME_RULES[name] in rules and before[name] != after[name])
        return {name: (before[name], after[name]) for name in names}

    def to_remember(self) -> dict[str, Any]:
        """What a checkpoint stores. A dataset's format may set what was not given, so that stays unset."""
        unset = set(names_of(ScanSettings, PlanSettings)) - set(self.given)
        values = self._values().items()
        return {name: value for name, value in values if RESUME_RULES[name] != "launch" and name not in unset}

    def check_model(self, model: Model) -> None:
        """Refuses at once what would otherwise fail only after the data is encoded."""
        self.sigma_ranges(model)
        self.denoiser.check_files(model)
        if self.schedule.pack and not model.can_pack:
            raise SettingsError(f"{model.family} cannot train on packed sequences. Leave `pack` out.")

    def sigma_ranges(self, model: Model) -> dict[str, tuple[float, float]]:
        """The experts to train, each with its range of noise levels."""
        experts, noise = list(model.experts.items()), self.noise
        if self.train.experts != "both":
            if len(experts) < 2:
                raise SettingsError(
                    f"{model.family} has one denoiser. Leave `experts={self.train.experts}` out."
                )
            experts = experts[:1] if self.train.experts == "high" else experts[1:]
        ranges = {}
        for name, (low, high) in experts:
            ranges[name] = (max(low, noise.min_sigma), min(high, noise.max_sigma))
            if ranges[name][0] >= ranges[name][1]:
                raise SettingsError(
                    f"`min_sigma={noise.min_sigma}` and `max_sigma={noise.max_sigma}` leave nothing for the "
                    f"expert {name}, which covers {low} to {high}. Widen them, or set `experts`."
                )
        return ranges

    def _values(self) -> dict[str, Any]:
        return {
            name: value for each in vars(self).values() for name, value in dataclasses.asdict(each).items()
        }


def with_trained_experts_file(given: Mapping[str, Any], remembered: Mapping[str, Any]) -> Mapping[str, Any]:
    """A run that remembers a `denoiser_file` has it as the high-noise expert's, and keeps it so."""
    if {**remembered, **given}.get("experts") != "low" or remembered.get("denoiser_file"):
        return given
    return {**given, **DenoiserSettings.pick(given).for_low_expert().given}


def _faults(options: Mapping[str, Any]) -> dict[str, str]:
    return {name: fault for cls in SETTINGS_CLASSES for name, fault in cls.faults(options).items()}


_GROUPS: dict[str, type[Settings]] = typing.get_type_hints(Options)
SETTINGS_CLASSES = tuple(_GROUPS.values())
RESUME_RULES: dict[str, Resume] = {
    field.name: field.metadata["resume"] for cls in SETTINGS_CLASSES for field in dataclasses.fields(cls)
}
assert all(RESUME_RULES.values()), "Every option of a run must state `resume`."
