"""`reelfeed.encode`."""

import dataclasses
import logging
import os
from typing import TYPE_CHECKING, Unpack

from reelfeed import storage
from reelfeed.cache import Cache
from reelfeed.catalog import Catalog
from reelfeed.editing.plan import EditingPlan
from reelfeed.encoding.files import identify_files
from reelfeed.encoding.long_captions import warn_of_long_captions as warn_of_long_captions
from reelfeed.encoding.manifest import encode_plan
from reelfeed.encoding.settings import EncodeSettings
from reelfeed.encoding.stage import EncodeReport, Session
from reelfeed.errors import SettingsError
from reelfeed.planning import Plan
from reelfeed.settings import takes_options, warn_of_unused
from reelfeed.workers import Ranks

if TYPE_CHECKING:
    from reelfeed._options import EncodeOptions


_log = logging.getLogger(__name__)


@takes_options(EncodeSettings)
def encode(
    plan: Plan,
    cache: str | os.PathLike[str],
    *,
    distributed: bool = False,
    **options: "Unpack[EncodeOptions]",
) -> Cache:
    """Adds what the cache lacks of this plan, and opens it.

    A file that fails is logged, listed in the result's `failed`, and tried again by the next run.

    Args:
        plan: What `plan` returned for a model.
        cache: The cache's folder or URL.
        distributed: All ranks of a torchrun job make this call and share the work.
    """
    result, report = encode_with_report(plan, cache, EncodeSettings.from_options(options), distributed)
    for failure in report.failed:
        _log.warning("%(path)s is left out: %(reason)s", failure)
    return result


def encode_with_report(
    plan: Plan, cache: str | os.PathLike[str], settings: EncodeSettings, distributed: bool
) -> tuple[Cache, EncodeReport]:
    """`encode`, which also says how much it encoded, how much it reused, and how fast."""
    if not isinstance(plan, Plan) or plan.model is None:
        raise SettingsError("encode needs a plan made with a model, as by plan(catalog, model='tiny:...').")
    if plan.settings.is_drawn_per_visit:
        raise SettingsError(
            "Random clips, `num_clips` and `spacing` are for loading pixels: a latent holds one fixed "
            "clip. Set `clips` to 'chunks', 'sliding' or 'even'."
        )
    if settings.planner is not None and not plan.is_editing:
        raise SettingsError(
            "`planner` is for samples that are lists of messages, or have sources. Leave it out."
        )
    warn_of_unused([settings])
    storage.refuse_inside(os.fspath(cache), plan.catalog.data, "cache")
    with Ranks.together(distributed) as ranks:
        if ranks.world_size > 1:
            ranks.require_same(
                plan.fingerprint + plan.model.latent_identity() + plan.model.text_identity(), "plans"
            )
        with Session.open(os.fspath(cache), plan.model, settings, ranks) as session:
            plan = _with_catalog(plan, identify_files(plan, ranks))
            if isinstance(plan, EditingPlan):
                from reelfeed.editing.encoding import encode_editing  # It imports torch.

                contents = encode_editing(session, plan)
            else:
                contents = encode_plan(session, plan)
            result = session.publish(contents)
    if settings.vae_dtype and (num_reused := session.report.latents_reused):
        _log.info("`vae_dtype` applies only to new clips. Clips reused from the cache: %d.", num_reused)
    return result, session.report


def _with_catalog(plan: Plan, catalog: Catalog) -> Plan:
    if isinstance(plan, EditingPlan):
        plan = dataclasses.replace(plan, media=dataclasses.replace(plan.media, catalog=catalog))
    return dataclasses.replace(plan, catalog=catalog)
