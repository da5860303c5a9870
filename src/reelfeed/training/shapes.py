"""The shapes of synthetic latents: `synthetic:81x480x832,...`, `synthetic:FILE.json`, or the plan flags'."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelfeed.errors import SettingsError
from reelfeed.families import ModelSpec
from reelfeed.planning.defaults import resolve_settings
from reelfeed.planning.settings import MAX_CLIP_FRAMES, MAX_SIDE_PIXELS
from reelfeed.settings import read_text

SYNTHETIC_PREFIX = "synthetic:"
_SHAPE = r"\d{1,6}x\d{1,6}x\d{1,6}"


def kind_of_data(data: str, is_cache: bool) -> dict[str, bool]:
    """The facts about DATA that options need."""
    is_synthetic = data.startswith(SYNTHETIC_PREFIX)
    return {
        "is_synthetic": is_synthetic,
        "has_no_shapes": data == SYNTHETIC_PREFIX,
        "is_footage": not (is_synthetic or is_cache),
    }


def synthetic_shapes(
    data: str, num_samples: int, plan_options: Mapping[str, Any], spec: ModelSpec
) -> NDArray[np.float64]:
    """(num_samples, 3) of frames, height and width, each shape as near to its share as can be."""
    text = data.removeprefix(SYNTHETIC_PREFIX)
    if not text:
        plan = resolve_settings(plan_options, {}, spec)
        sides = [max(1, side // spec.pixel_multiple) * spec.pixel_multiple for side in plan.resolution]
        sizes = [(plan.height, plan.width)] if plan.height else [(side, side) for side in sides]
        rows = np.array([[frames, *size, 1] for frames in plan.frames for size in sizes], np.float64)
    elif re.fullmatch(f"{_SHAPE}(,{_SHAPE})*", text):
        rows = np.array([[*shape.split("x"), 1] for shape in text.split(",")], np.float64)
    elif text.endswith(".json"):
        rows = _read_mix(text)
    else:
        raise SettingsError(
            f"{data} names no shapes. Give frames x height x width, as in synthetic:81x480x832, or a .json "
            "file."
        )
    if (rows[:, :3] > [MAX_CLIP_FRAMES, MAX_SIDE_PIXELS, MAX_SIDE_PIXELS]).any():
        raise SettingsError(
            f"{data} has a shape of over {MAX_CLIP_FRAMES:,} frames or {MAX_SIDE_PIXELS:,} pixels. Lower it."
        )
    ends = np.cumsum(rows[:, 3]) / rows[:, 3].sum()
    return rows[ends.searchsorted((np.arange(num_samples) + 0.5) / num_samples), :3]


def _read_mix(path: str) -> NDArray[np.float64]:
    wanted = 'It must hold {"shapes": [[frames, height, width, share], ...]}, with every number above 0.'
    text = read_text(path, "data", most_mb=64)
    try:
        rows = np.array(json.loads(text)["shapes"], np.float64)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise SettingsError(f"{path} is no mix of shapes ({error}). {wanted}") from error
    if rows.shape[1:] != (4,) or not (np.isfinite(rows) & (rows > 0)).all():
        raise SettingsError(f"{path} is no mix of shapes. {wanted}")
    return rows
