"""`reelfeed.plan`."""

import logging
import os
from typing import TYPE_CHECKING, Unpack

import pyarrow.compute as pc

from reelfeed import families, storage
from reelfeed.catalog import Catalog
from reelfeed.editing.checks import require_needed_sources, warn_of_unusable_sources
from reelfeed.editing.planning import plan_editing
from reelfeed.encoding.fields import fields_of
from reelfeed.errors import NoSamplesError, SettingsError
from reelfeed.planning import BaseDataset, Plan, PlanSettings
from reelfeed.planning.building import cut_files
from reelfeed.planning.defaults import resolve_settings
from reelfeed.planning.settings import CLEANING
from reelfeed.settings import takes_options, warn_of_unused, warn_on_rank0
from reelfeed.tables import in_chunks
from reelfeed.workers import Ranks, find_rank

if TYPE_CHECKING:
    from reelfeed._options import PlanOptions

_log = logging.getLogger(__name__)


@takes_options(PlanSettings)
def plan(
    catalog: Catalog,
    model: str | os.PathLike[str] | None = None,
    *,
    distributed: bool = False,
    **options: "Unpack[PlanOptions]",
) -> Plan:
    """Decides each sample's size and frames. It reads no weights, and no pixels unless it cleans.

    Args:
        catalog: What `scan` returned.
        model: A family's name, a hub id or a diffusers folder. Without one, the plan is for loading pixels.
        distributed: All ranks of a torchrun job make this call, and share the measuring that `clean` and its
            three parts need.
    """
    if not isinstance(catalog, Catalog):
        raise SettingsError(f"plan takes a catalog, not {catalog!r}. Pass it the result of reelfeed.scan.")
    settings = PlanSettings.from_options(options)
    if settings.max_file_bytes and catalog.settings.trust_table:
        raise SettingsError(
            "With `trust_table`, no file's bytes are known, so `max_file_bytes` cannot apply. If the table "
            "gives them, filter it with `where`."
        )
    loaded = None if model is None else families.load(os.fspath(model))
    if catalog.messages is None:
        with Ranks.together(distributed and settings.measures) as ranks:
            result = cut_files(catalog, loaded, settings, ranks=ranks)
    elif asked := [f"`{name}`" for name in ("clean", *CLEANING) if getattr(settings, name)]:
        raise SettingsError(
            f"Samples with sources cannot take {' or '.join(asked)}: a source must stay aligned with its "
            "target, and is often meant to look like it. Leave that out."
        )
    else:
        result = plan_editing(catalog, loaded, settings)
    if len(result) == 0:
        raise NoSamplesError(f"No file of {storage.abridged(catalog.data)} gives a sample", result.skipped)
    result.fields, result.options = fields_of(result), settings.given
    _warn_of_unused(result, settings)
    _warn_of_lost_sound(result, settings)
    if loaded:
        require_needed_sources(result, loaded)
        warn_of_unusable_sources(result, loaded)
        warn_of_stills(result, loaded)
    return result


def warn_of_stills(dataset: BaseDataset, model: families.Model) -> None:
    if model.needs_image and dataset.buckets[:, 0].max() == 1 and find_rank()[0] == 0:
        _log.warning(
            "Warning: %s continues a first frame, and in this dataset every sample is a still image, from "
            "which it only learns to copy that frame. Add videos, or choose a text-to-video model.",
            model.family,
        )


def _warn_of_lost_sound(result: Plan, given: PlanSettings) -> None:
    if not result.settings.audio_rate or result.is_editing:
        return
    num_audible, num_muted = result.count_sounds()
    if num_muted:
        cause = "`clips='whole'`" if result.sound_rule.is_even else "`spacing='vjepa2'`"
        warn_on_rank0(
            f"{num_muted:,} of the {len(result):,} samples are muted, because {cause} changes their speed. "
            "To keep their sound, cut clips in another way."
        )
    elif given.audio_rate and not num_audible and result.clips.step_ticks.max() > 0:
        warn_on_rank0("`audio_rate` gives only silence, because no clip comes from a file with sound.")


def _warn_of_unused(result: Plan, given: PlanSettings) -> None:
    chunks = in_chunks(result.catalog.chunks.select("kind", "reason"))
    kinds = {
        kind
        for some in chunks
        for kind in pc.unique(some["kind"].filter(some["reason"].is_null())).to_pylist()
    }
    facts = {
        "has_videos": "video" in kinds,
        "has_images": "image" in kinds,
        "expects_images": 1 in given.frames,
        "is_editing": result.is_editing,
        "num_held_out": result.held_out.sum(),
    }
    by_group = (resolve_settings(given, own, result.spec) for own in result.catalog.groups)
    warn_of_unused([given], *({"resolved": settings} | facts for settings in by_group))
