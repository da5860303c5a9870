"""The prompts to sample. A line of a prompt file may have options, as in sd-scripts and musubi-tuner."""

import os
import re
from typing import Any, NamedTuple

from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.generation.settings import SampleSettings
from reelfeed.settings import read_text, warn_on_rank0

_OPTION = re.compile(r"(?<!\S)--([a-zA-Z][a-zA-Z_]*)(?!\S)")
_JOINED_OPTION = re.compile(r"(?<!\S)--([a-zA-Z])[=\d]")
_LETTERS: dict[str, tuple[str, type]] = {
    "w": ("sample_width", int),
    "h": ("sample_height", int),
    "f": ("sample_frames", int),
    "d": ("sample_seed", int),
    "s": ("sample_steps", int),
    "l": ("sample_guidance", float),
    "g": ("sample_guidance", float),
    "n": ("negative_prompt", str),
    "i": ("sample_image", str),
}
_MOST_NOTES = 10
_MOST_PROMPTS = 10_000


class Prompt(NamedTuple):
    text: str
    settings: SampleSettings
    """With its own options on top."""
    own_options: frozenset[str] = frozenset()


def read_prompts(model: Model, settings: SampleSettings) -> list[Prompt]:
    prompts = [Prompt(text, settings) for text in settings.prompt or ()]
    if path := settings.prompt_file:
        notes: dict[str, int] = {}  # each with the first line that it is about
        if path.endswith((".toml", ".json")):
            notes["the file is read as one prompt on each line, whatever its extension"] = 1
        lines = re.split(r"\r\n?|\n", read_text(path, "prompt_file", most_mb=64))
        numbers = [number for number, line in enumerate(lines, 1) if line.lstrip()[:1] not in ("", "#")]
        if len(numbers) > _MOST_PROMPTS:
            raise SettingsError(
                f"{path} has {len(numbers):,} prompts, over the limit of {_MOST_PROMPTS:,}. Split it."
            )
        for number in numbers:
            try:
                prompt, remarks = parse_line(lines[number - 1], model, settings)
            except SettingsError as error:
                raise SettingsError(f"{path}, line {number}: {error}") from error
            prompts.append(prompt)
            notes |= {remark: number for remark in remarks if remark not in notes}
        for note, number in list(notes.items())[:_MOST_NOTES]:
            warn_on_rank0(f"{path}, line {number}: {note}.")
        if len(notes) > _MOST_NOTES:
            warn_on_rank0(f"{path} has {len(notes) - _MOST_NOTES} more such faults.")
    if not prompts:
        raise SettingsError("There is no prompt. Give a `prompt`, or a `prompt_file` with one on each line.")
    return prompts


def parse_line(line: str, model: Model, settings: SampleSettings) -> tuple[Prompt, list[str]]:
    """Also returns what is to be said of the options that are not used as they stand."""
    text, *parts = (part.strip() for part in _OPTION.split(line))
    options = list(zip(map(str.lower, parts[::2]), parts[1::2], strict=True))
    # musubi-tuner's --g is the guidance that a model takes as an input, and its --l the other kind.
    options.sort(key=lambda option: option[0] == "lg"[model.has_embedded_guidance], reverse=True)
    own: dict[str, Any] = {}
    remarks = [
        f"--{letter} is read as text, because no space follows it"
        for letter in _JOINED_OPTION.findall(line)
        if letter.lower() in _LETTERS
    ]
    if not text:
        remarks.append(
            "the prompt is empty, because options hold only for the text before them on their line"
        )
    for letter, value in options:
        name, kind = _LETTERS.get(letter, ("", str))
        if not name or name in own:
            cause = f"the line sets `{name}` already" if name else "reelfeed has no such option"
            remarks.append(f"--{letter} has no effect, because {cause}")
            continue
        if letter == "i" and not takes_image(model):
            remarks.append(f"--i has no effect, because {model.family} cannot start from an image")
            continue
        try:
            own[name] = kind(value)
        except ValueError:
            wanted = "a whole number" if kind is int else "a number"
            raise SettingsError(
                f"--{letter} must be {wanted}, not {value!r}. Options follow the prompt."
            ) from None
    if not own:
        return Prompt(text, settings), remarks

    settings.replace(**own)  # A size that is out of range is refused before it is rounded.
    for name in sorted(own.keys() & {"sample_frames", "sample_height", "sample_width"}):
        if (fitting := _rounded_down(model, name, own[name])) != own[name]:  # Those trainers round too.
            remarks.append(f"{model.family} takes {fitting} for `{name}`, in place of {own[name]}")
            own[name] = fitting
    if (image := own.get("sample_image")) and not os.path.exists(image):
        beside = os.path.join(os.path.dirname(settings.prompt_file or ""), image)
        own["sample_image"] = beside if os.path.exists(beside) else image
    settings = settings.replace(**own)
    if own.get("negative_prompt") and not is_guided(model, settings):
        remarks.append("--n has no effect at a guidance of 1, or in a model that takes guidance as an input")
    return Prompt(text, settings, frozenset(own)), remarks


def is_guided(model: Model, settings: SampleSettings) -> bool:
    """Whether the denoiser runs on the negative prompt too."""
    guidance = model.sampling_guidance if settings.sample_guidance is None else settings.sample_guidance
    return guidance != 1 and not model.has_embedded_guidance


def takes_image(model: Model) -> bool:
    """A model that may go without one takes it through `sampling_conditions` of its own."""
    conditions = type(model).sampling_conditions
    if model.needs_image or not conditions.__module__.startswith("reelfeed."):
        return True
    return conditions is not Model.sampling_conditions and bool(model.spec.fps)  # SDXL's are its sizes.


def _rounded_down(model: Model, name: str, size: int) -> int:
    spec = model.spec
    if name == "sample_frames":
        return max(spec.min_frames, spec.frames.round_down(size)) if spec.fps else 1
    return max(1, size // spec.pixel_multiple) * spec.pixel_multiple
