"""How the options of `plan` are completed from the dataset's own and from the model's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reelfeed.errors import SettingsError
from reelfeed.families import ModelSpec
from reelfeed.planning.settings import CLEANING, PACES, PlanSettings

_WITHOUT_MODEL = {"resolution": (256,), "frames": (16,), "pixel_multiple": 16}
_SIZES = ("resolution", "max_pixels", "height", "width", "short_side")


def overlaid(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """One way to give a size or a pace takes the place of the others."""
    displaced = [name for ways in (_SIZES, PACES) if own.keys() & ways for name in ways]
    return {name: value for name, value in defaults.items() if name not in displaced} | dict(own)


def resolve_settings(
    options: PlanSettings | Mapping[str, Any], from_dataset: Mapping[str, Any], spec: ModelSpec | None
) -> PlanSettings:
    """The user's options, over those that the dataset itself gives, over the model's defaults."""
    user = options if isinstance(options, PlanSettings) else PlanSettings.from_options(options)
    if spec is not None:
        _check_against(user, spec)
        from_dataset = _rounded_down(from_dataset, spec)
    displaced = _SIZES if any(getattr(user, name) not in (None, ()) for name in _SIZES) else ()
    kept = {name: value for name, value in from_dataset.items() if name not in (*displaced, "batch_size")}
    settings = PlanSettings.from_options(kept | user.given)

    defaults: dict[str, Any] = dict(_WITHOUT_MODEL)
    if spec is not None:
        defaults = {
            "resolution": (spec.default_resolution,),
            "frames": spec.default_frames,
            "pixel_multiple": spec.pixel_multiple,
        }
    if settings.height or settings.max_pixels or settings.short_side is not None:
        del defaults["resolution"]
    if not any(getattr(user, name) for name in PACES):
        defaults |= {"fps": spec.fps} if spec and spec.fps else {"frame_step": 1}
    if spec and spec.audio and settings.audio_rate is None:
        defaults["audio_rate"] = spec.audio.sample_rate
    filled = {name: value for name, value in defaults.items() if not getattr(settings, name)}
    # Without `clean`, off is None, so that a plan is stored as releases without these options stored it.
    for name in ("clean", *CLEANING):
        own = getattr(settings, name)
        filled[name] = own is not False if settings.clean else own or None
    return dataclasses.replace(settings, **filled)


def _check_against(settings: PlanSettings, spec: ModelSpec) -> None:
    for frames in settings.frames:
        if spec.fps is None and frames != 1:
            raise SettingsError(
                f"{spec.family} is an image model, so `frames` cannot be {frames}. "
                "Leave it out; `clips='stills'` takes pictures from videos."
            )
        spec.check_size(frames)
    spec.check_size(height=settings.height, width=settings.width)
    if (settings.pixel_multiple or 0) % spec.pixel_multiple:
        raise SettingsError(
            f"`pixel_multiple` must be a multiple of {spec.pixel_multiple} for {spec.family}, "
            f"not {settings.pixel_multiple}."
        )
    if settings.short_side is not None:
        raise SettingsError(f"{spec.family} trains on buckets. Use `resolution` in place of `short_side`.")
    if settings.stills_as_clips:
        raise SettingsError(f"{spec.family} trains on images as they are. Leave `stills_as_clips` out.")
    if settings.audio_rate and spec.audio is None:
        raise SettingsError(f"{spec.family} has no sound. Leave `audio_rate` out, or plan without a model.")
    if settings.audio_rate and spec.audio and settings.audio_rate != spec.audio.sample_rate:
        raise SettingsError(
            f"{spec.family} takes sound at {spec.audio.sample_rate} samples a second, not "
            f"{settings.audio_rate}. Leave `audio_rate` out, or give 0 for no sound."
        )


def _rounded_down(from_dataset: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """A dataset's own sizes and lengths, fitted to the model as the tools that read such files do."""
    options = dict(from_dataset)
    for name in {"height", "width"} & options.keys():
        options[name] = max(1, options[name] // spec.pixel_multiple) * spec.pixel_multiple
    if "frames" in options:
        lengths = [spec.frames.round_down(frames) if spec.fps else 1 for frames in options["frames"]]
        options["frames"] = [frames for frames in lengths if frames >= spec.min_frames]
    return options
