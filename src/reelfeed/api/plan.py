"""`reelfeed.plan`."""

import os
from typing import TYPE_CHECKING, Unpack

from reelfeed import families
from reelfeed.catalog import Catalog
from reelfeed.editing.planning import plan_editing
from reelfeed.encoding.fields import fields_of
from reelfeed.errors import NoSamplesError, SettingsError
from reelfeed.planning import Plan, PlanSettings
from reelfeed.planning.building import cut_files
from reelfeed.settings import takes_options

if TYPE_CHECKING:
    from reelfeed._options import PlanOptions


@takes_options(PlanSettings)
def plan(
    catalog: Catalog, model: str | os.PathLike[str] | None = None, **options: "Unpack[PlanOptions]"
) -> Plan:
    """Decides each sample's size and frames. It reads no pixels and no weights.

    Args:
        catalog: What `scan` returned.
        model: A family's name, a hub id or a diffusers folder. Without one, the plan is for loading pixels.
    """
    if not isinstance(catalog, Catalog):
        raise SettingsError(f"plan takes a catalog, not {catalog!r}. Pass it the result of reelfeed.scan.")
    settings = PlanSettings.from_options(options)
    loaded = None if model is None else families.load(os.fspath(model))
    result = (cut_files if catalog.messages is None else plan_editing)(catalog, loaded, settings)
    if len(result) == 0:
        raise NoSamplesError(f"No file of {catalog.data} gives a sample", result.skipped)
    result.fields = fields_of(result)
    return result
