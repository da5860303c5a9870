"""`reelfeed.encode`."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Unpack, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.cache import Cache
from reelfeed.cache.manifest import Contents
from reelfeed.editing.plan import EditingPlan
from reelfeed.encoding.fields import fields_of
from reelfeed.encoding.files import identify_files
from reelfeed.encoding.long_captions import warn_of_long_captions as warn_of_long_captions
from reelfeed.encoding.manifest import encode_plan, no_samples
from reelfeed.encoding.own import checked_encoder, own_fields_of
from reelfeed.encoding.parts import bounds_of, checked_part, job_of, narrow, narrow_catalog
from reelfeed.encoding.settings import EncodeSettings
from reelfeed.encoding.stage import EncodeReport, OwnEncoder, SampleField, Session
from reelfeed.errors import NoSamplesError, SettingsError
from reelfeed.families import Model
from reelfeed.families.opening import with_encoders
from reelfeed.planning import Plan
from reelfeed.settings import takes_options, warn_of_unused
from reelfeed.workers import Ranks

if TYPE_CHECKING:
    from torch import Tensor

    from reelfeed._options import EncodeOptions


_log = logging.getLogger(__name__)


@overload
def encode(
    plan: Plan,
    cache: str | os.PathLike[str],
    *,
    distributed: bool = False,
    part: None = None,
    encoder: "Callable[[Tensor], Mapping[str, Tensor]] | None" = None,
    identity: str | None = None,
    **options: "Unpack[EncodeOptions]",
) -> Cache: ...


@overload
def encode(
    plan: Plan,
    cache: str | os.PathLike[str],
    *,
    distributed: bool = False,
    part: tuple[int, int],
    encoder: "Callable[[Tensor], Mapping[str, Tensor]] | None" = None,
    identity: str | None = None,
    **options: "Unpack[EncodeOptions]",
) -> Cache | None: ...


@takes_options(EncodeSettings)
def encode(
    plan: Plan,
    cache: str | os.PathLike[str],
    *,
    distributed: bool = False,
    part: tuple[int, int] | None = None,
    encoder: "Callable[[Tensor], Mapping[str, Tensor]] | None" = None,
    identity: str | None = None,
    **options: "Unpack[EncodeOptions]",
) -> Cache | None:
    """Adds what the cache lacks of this plan, and opens it.

    A file that fails is logged, listed in the result's `failed`, and tried again by the next run.

    Args:
        plan: What `plan` returned. It needs a model, unless you give an `encoder`.
        cache: The cache's folder or URL.
        distributed: All ranks of a torchrun job make this call and share the work.
        part: Encode only this part, counted from 0, of so many, as in `(7, 500)`. Each part is a job of its
            own, which may run at any time and more than once.
        encoder: Your own function, in place of a model. It takes uint8 pixels (B, T, 3, H, W) on `device`,
            and returns a dict of tensors (B, ...). Batches then have those names. Its dtypes are kept unless
            you give `cache_dtype`.
        identity: With `encoder`: a name for all that its results depend on, such as "dinov2-small@1". What
            is stored under that name is reused, so change it whenever the function or its weights change.

    Returns:
        The whole cache. With `part`, it is None while other parts are not finished.
    """
    settings = EncodeSettings.from_options(options)
    own = None if encoder is None and identity is None else checked_encoder(encoder, identity, settings)
    result, report = encode_with_report(plan, cache, settings, distributed, part, own)
    for failure in report.failed:
        _log.warning("%(path)s is left out: %(reason)s", failure)
    return result


def encode_with_report(
    plan: Plan,
    cache: str | os.PathLike[str],
    settings: EncodeSettings,
    distributed: bool,
    part: tuple[int, int] | None = None,
    own: OwnEncoder | None = None,
) -> tuple[Cache | None, EncodeReport]:
    """`encode`, which also says how much it encoded, how much it reused, and how fast."""
    encoder: Model | OwnEncoder | None
    if not isinstance(plan, Plan) or (encoder := own or plan.model) is None:
        raise SettingsError(
            "encode needs a plan made with a model, as by plan(catalog, model='tiny:...'), or in Python any "
            "plan and your own encoder."
        )
    if own and plan.is_editing:
        raise SettingsError("Samples with sources need a model's own encoders. Leave `encoder` out.")
    if own and plan.options.get("audio_rate"):
        raise SettingsError(
            "Your own `encoder` gets only pixels, so the cache would have no sound. Plan without "
            "`audio_rate`, or load sound from the plan itself."
        )
    if plan.settings.is_drawn_per_visit:
        raise SettingsError(
            "Random clips, `num_clips` and `spacing` are for loading pixels: a latent holds one fixed "
            "clip. Set `clips` to 'chunks', 'sliding' or 'even'."
        )
    if settings.planner is not None and not plan.is_editing:
        raise SettingsError(
            "`planner` is for samples that are lists of messages, or have sources. Leave it out."
        )
    part = None if part is None else checked_part(part)
    warn_of_unused([settings])
    encoder = with_encoders(encoder, settings) if isinstance(encoder, Model) else encoder
    storage.refuse_inside(os.fspath(cache), plan.catalog.data, "cache")
    with Ranks.together(distributed) as ranks:
        if ranks.world_size > 1:
            if isinstance(encoder, Model):
                ranks.require_same(
                    plan.fingerprint + encoder.latent_identity() + encoder.text_identity(), "plans"
                )
            else:
                ranks.require_same(plan.fingerprint + encoder.name, "plans or values of `identity`")
            ranks.require_same(str(part), "values of `part`")
        with Session.open(os.fspath(cache), encoder, settings, ranks) as session:
            fields = own_fields_of(plan) if own else fields_of(plan)
            if part is None:
                result: Cache | None = session.publish(_encode(session, plan, fields))
            else:
                result = _encode_part(session, plan, fields, *part)
    if settings.vae_dtype and (num_reused := session.report.latents_reused):
        _log.info("`vae_dtype` applies only to new clips. Clips reused from the cache: %d.", num_reused)
    return result, session.report


def _encode_part(
    session: Session, plan: Plan, fields: Sequence[type[SampleField]], part: int, num_parts: int
) -> Cache | None:
    planner = None
    if isinstance(plan, EditingPlan) and session.settings.planner is not None:
        from reelfeed.editing.encoding import planner_identity

        planner = planner_identity(session.settings, plan)
    job = job_of(session, plan, num_parts, planner)
    session.begin_part(job, part)
    (start, stop), contents = bounds_of(plan, part, num_parts), None
    if start < stop:
        with contextlib.suppress(NoSamplesError):  # Other parts may have some, and the report says why.
            contents = _encode(session, _stretch(plan, start, stop), fields)
    return session.publish_part(job, part, contents or no_samples(session))


def _encode(session: Session, plan: Plan, fields: Sequence[type[SampleField]]) -> Contents:
    if plan.catalog.settings.trust_table:
        catalog = identify_files(plan, session.ranks, is_part=bool(session.folder.writer))
        if isinstance(plan, EditingPlan):
            plan = dataclasses.replace(plan, media=dataclasses.replace(plan.media, catalog=catalog))
        plan = dataclasses.replace(plan, catalog=catalog)
    if isinstance(plan, EditingPlan):
        from reelfeed.editing.encoding import encode_editing  # It imports torch.

        return encode_editing(session, plan, fields)
    return encode_plan(session, plan, fields)


def _stretch(plan: Plan, start: int, stop: int) -> Plan:
    """These samples as a plan of their own, whose catalog has only their files."""
    samples = slice(start, stop)
    primaries = np.unique(plan.clips.row[samples])
    if not isinstance(plan, EditingPlan):
        return narrow(plan, samples, narrow_catalog(plan.catalog, primaries), primaries)
    items = slice(*plan.media_offsets[[start, stop]].tolist())
    rows = np.union1d(primaries, plan.media.clips.row[items])
    catalog = narrow_catalog(plan.catalog, rows)
    # Encoding asks only whether a message has a `row`, so those keep their numbers.
    messages = plan.messages.filter(pc.is_in(plan.messages["primary"], pa.array(primaries)))
    renumbered = pa.array(rows.searchsorted(messages["primary"].to_numpy()))
    return narrow(
        plan,
        samples,
        catalog,
        rows,
        media=narrow(plan.media, items, catalog, rows),
        media_offsets=plan.media_offsets[start : stop + 1] - items.start,
        is_target=plan.is_target[items],
        is_video=plan.is_video[items],
        task_ids=plan.task_ids[samples],
        messages=messages.drop_columns("primary").append_column("primary", renumbered),
    )
