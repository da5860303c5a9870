"""What `Plan.save` stores, and how `Plan.open` and the commands get it back."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pyarrow as pa

from reelfeed import families, storage
from reelfeed.catalog import Catalog
from reelfeed.catalog.scoring import PARTS
from reelfeed.datasets import ScanSettings
from reelfeed.datasets.probes import SOUND_COLUMNS
from reelfeed.editing.plan import EditingPlan
from reelfeed.encoding.fields import fields_of
from reelfeed.errors import SettingsError
from reelfeed.planning import Plan, PlanSettings
from reelfeed.planning.arrays import Computed
from reelfeed.planning.clips import Clips
from reelfeed.planning.columns import OwnColumns
from reelfeed.planning.plan import SKIPPED_CLIPS
from reelfeed.planning.settings import CLEANING
from reelfeed.planning.stored import (
    COLUMNS_VERSION,
    CURATION_VERSION,
    SOUND_VERSION,
    Entry,
    Reader,
    StoredArray,
    StoredTable,
    Writer,
)
from reelfeed.planning.stored import is_saved_plan as is_saved_plan
from reelfeed.settings import Settings, warn_on_rank0
from reelfeed.tables import TableChunks

_ARRAYS = ("bucket_ids", "repeats", "held_out")
_FOR_ANY_JOB = ("time_limit_seconds", "scan_workers")  # They change no sample, and decoding follows them too.
_EDITING_ARRAYS = ("media_offsets", "is_target", "is_video", "task_ids")


def save_plan(plan: Plan, location: str) -> None:
    catalog = plan.catalog
    if catalog.encoded:
        raise SettingsError(
            f"A plan of {catalog.data} cannot be saved, as that holds latents in place of media. Encode the "
            "plan, and keep its cache."
        )
    storage.refuse_inside(location, catalog.data, "plan")
    writer, messages = Writer(storage.absolute(location)), catalog.messages
    chunks, earlier = catalog.chunks, writer.earlier_columns()
    if earlier and "has_audio" not in earlier:  # A job may save again what it saved under an earlier release.
        chunks = TableChunks(chunks.select(*(name for name in chunks.names if name not in SOUND_COLUMNS)))
    knows_sound = plan.settings.audio_rate is not None  # A model with sound always sets it.
    version = SOUND_VERSION if knows_sound else COLUMNS_VERSION if plan.column_types else 1
    if catalog.settings.edits or plan.own_columns or len(plan.skipped_clips) or _is_measured(plan):
        version = CURATION_VERSION
    about = {
        "data": storage.absolute(catalog.data) if os.path.exists(catalog.data) else catalog.data,
        **{name: getattr(catalog, name) for name in ("layout", "warnings", "label_names", "groups")},
        "settings": _unusual(catalog.settings),
        "table": writer.table(chunks),
        "messages": None if messages is None else writer.table(TableChunks(messages)),
    }
    writer.finish(
        {
            "model": plan.model and plan.model.name,
            "spec": plan.spec and plan.spec.to_dict(),
            "catalog": about,
            "plan": _write_samples(writer, plan),
            **({"columns_digest": plan.columns_digest} if plan.column_types else {}),
        },
        version=version,
    )


def open_plan(location: str) -> Plan:
    root = storage.absolute(location)
    reader = Reader(root)
    about = reader.header["catalog"]
    chunks = StoredTable(reader, about["table"])
    catalog = Catalog.deferring(
        {
            "table": chunks.select,
            "messages": lambda: about["messages"] and StoredTable(reader, about["messages"]).select(),
        },
        chunks=chunks,
        data=about["data"],
        layout=about["layout"],
        warnings=tuple(about["warnings"]),
        label_names=tuple(about["label_names"]),
        settings=ScanSettings.from_options(about["settings"]),
        groups=tuple(map(_with_tuples, about["groups"])),
    )
    plan = _read_samples(reader, reader.header["plan"], catalog)
    plan.location = root
    if "columns_digest" in reader.header:
        plan.columns_digest = reader.header["columns_digest"]
    return plan


def open_as_data(location: str, model: families.Model | None, options: Mapping[str, Any]) -> Plan:
    """A saved plan as a command's DATA. `options` of scan and plan must be those that it was made with.

    Another `where` or `exclude` gives a view of it.
    """
    plan = open_plan(location)
    # What the dataset's own settings may have overruled was not asked for.
    made_with = ({} if any(plan.catalog.groups) else vars(plan.settings)) | dict(plan.options)
    asked = ScanSettings.pick(options).given | PlanSettings.pick(options).given
    scanning = plan.catalog.settings.replace(**{name: asked[name] for name in _FOR_ANY_JOB if name in asked})
    vars(plan.catalog)["settings"] = scanning
    made_with |= vars(scanning) | {"audio_rate": plan.settings.audio_rate or 0}
    made_with |= {name: bool(getattr(plan.settings, name)) for name in ("clean", *CLEANING)}
    where, patterns = asked.pop("where", None), asked.pop("exclude", ())
    if others := [f"`{name}`" for name, value in asked.items() if made_with.get(name, ...) != value]:
        raise SettingsError(
            f"{location} is a saved plan, so {', '.join(others)} cannot change it. Leave that out, or plan "
            f"{plan.catalog.data} again."
        )
    if asked.get("edits"):
        warn_on_rank0(
            f"{location} has the edits that {asked['edits']} held when it was saved. To take up later ones, "
            f"plan {plan.catalog.data} again."
        )
    if model:
        plan.model = _fitting(model, plan)
    return plan.narrowed(where, patterns)


def _is_measured(plan: Plan) -> bool:
    return plan.settings.measures or any(name.startswith(PARTS) for name in plan.catalog.chunks.names)


def _write_samples(writer: Writer, plan: Plan) -> Entry:
    entry = {
        "fingerprint": plan.fingerprint,
        "options": dict(plan.options),
        "settings": _unusual(plan.settings),
        "buckets": plan.buckets.tolist(),
        "clips": {name: writer.array(column, narrow=True) for name, column in plan.clips._asdict().items()},
        "reasons": writer.table(TableChunks(pa.table({"reason": plan.reasons}))),
        "arrays": {
            name: writer.array(getattr(plan, name)) for name in _ARRAYS + _EDITING_ARRAYS * plan.is_editing
        },
    }
    if own := plan.own_columns:
        entry["own_columns"] = writer.table(TableChunks(own.chunks.take(own.rows)))
    if len(plan.skipped_clips):
        entry["skipped_clips"] = writer.table(TableChunks(plan.skipped_clips))
    if isinstance(plan, EditingPlan):
        entry |= {"media": _write_samples(writer, plan.media), "tasks": plan.tasks}
    return entry


def _read_samples(reader: Reader, entry: Entry, catalog: Catalog) -> Plan:
    name, spec = reader.header["model"], reader.header["spec"]
    clips: dict[str, Any] = {key: StoredArray(reader, column) for key, column in entry["clips"].items()}
    values = {key: reader.array(array) for key, array in entry["arrays"].items()}
    editing, own_columns, skipped = {}, None, entry.get("skipped_clips")
    if "own_columns" in entry:
        chunks = StoredTable(reader, entry["own_columns"])
        own_columns = OwnColumns(chunks, cast(Any, Computed(len(chunks))))
    if "media" in entry:
        media = _read_samples(reader, entry["media"], catalog)
        editing = {"media": media, "tasks": tuple(entry["tasks"]), "messages": catalog.messages}
    plan: Plan = (EditingPlan if editing else Plan).deferring(
        {
            "model": lambda: name and _fitting(families.load(name), plan),
            "reasons": lambda: StoredTable(reader, entry["reasons"]).select()[0],
            "skipped_clips": lambda: (
                StoredTable(reader, skipped).select() if skipped else SKIPPED_CLIPS.empty_table()
            ),
            "fields": lambda: fields_of(plan),
        },
        catalog=catalog,
        fingerprint=entry["fingerprint"],
        num_skipped=entry["reasons"]["counts"]["reason"],
        options=_with_tuples(entry["options"]),
        settings=PlanSettings.from_options(entry["settings"]),
        spec=spec and families.ModelSpec.from_dict(spec),
        buckets=np.array(entry["buckets"], np.int64),
        clips=Clips(**clips),
        own_columns=own_columns,
        **values,
        **editing,
    )
    return plan


def _fitting(model: families.Model, plan: Plan) -> families.Model:
    if model.spec != plan.spec:
        made_for = f"a {plan.spec.family} of other sizes" if plan.spec else "loading pixels, with no model"
        if plan.spec and plan.spec.family != model.spec.family:
            made_for = plan.spec.family
        raise SettingsError(
            f"The saved plan was made for {made_for}, so it does not fit {model.name}. Plan "
            f"{plan.catalog.data} again with this model."
        )
    return model


def _unusual(settings: Settings) -> dict[str, Any]:
    """Without the defaults, so that a plan needs no release that knows an option which it does not use."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    return {name: getattr(settings, name) for name in defaults if getattr(settings, name) != defaults[name]}


def _with_tuples(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
