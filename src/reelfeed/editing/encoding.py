"""Encoding editing samples. `reelfeed.editing.cache` describes what their manifest holds."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reelfeed import storage
from reelfeed.cache import Stored
from reelfeed.cache.dataset import EDITING_KEY
from reelfeed.cache.index import Index, parse_layout
from reelfeed.cache.keys import KEY_BYTES, Keys, make_keys
from reelfeed.cache.manifest import Contents
from reelfeed.editing.cache import write_script
from reelfeed.editing.messages import NUM_DROPOUTS, Dropout, Medium, Message, Text
from reelfeed.editing.plan import EditingPlan
from reelfeed.editing.planner import MERGE_SIZE, ChatTemplate, read_system_prompts
from reelfeed.editing.texts import SourceTexts
from reelfeed.editing.vit import Features, Planner
from reelfeed.encoding.fields import Texts
from reelfeed.encoding.latents import Latents
from reelfeed.encoding.manifest import encode_fields
from reelfeed.encoding.settings import EncodeSettings
from reelfeed.encoding.stage import Places, Results, SampleField, Session, Tensors, run_stage
from reelfeed.errors import SettingsError
from reelfeed.families.runtime.encoders import normalisation
from reelfeed.planning import Plan


def encode_editing(session: Session, plan: EditingPlan, kinds: Sequence[type[SampleField]]) -> Contents:
    """Each distinct clip is stored once, however many samples share it."""
    settings, encoded, model = session.settings, plan.catalog.encoded, session.model
    if settings.planner is not None and model.takes_sources:
        raise SettingsError(
            f"`planner` is for Bernini's way to edit, and {model.family} has its own. Leave it out."
        )
    replaced: dict[type[SampleField], Any] = {Latents: _CopiedLatents} if encoded else {}
    replaced |= {Texts: SourceTexts} if model.text_tokens_per_source else {}
    fields: list[SampleField] = [replaced.get(each, each)(session, plan) for each in kinds]
    assert all(each.per != "media" or each.slot == "latents" for each in fields), "No batch could hold it."
    if settings.planner is not None:
        prompts = read_system_prompts(settings.system_prompts, plan.tasks, warn=session.ranks.rank == 0)
        planner = Planner(settings.planner, needs_weights=not encoded)
        template = ChatTemplate(planner.tokenizer, prompts)
        fields.append(_CopiedFeatures(session, plan) if encoded else Features(session, plan, planner))
    contents, is_kept = encode_fields(session, plan, fields)

    spec, is_item_kept = session.model.spec, np.repeat(is_kept, np.diff(plan.media_offsets))
    grids = np.stack(spec.latent_shape(*plan.media.buckets.T)[1:], axis=1) // spec.patch
    columns: dict[str, NDArray[Any]] = {
        **contents.columns,
        "task_ids": plan.task_ids[is_kept],
        "segment_grids": grids[plan.media.bucket_ids[is_item_kept]].astype(np.int32),
        "segment_is_target": plan.is_target[is_item_kept],
        "segment_is_video": plan.is_video[is_item_kept],
    }
    # The fingerprint depends on the order of slots, and here masks have always followed texts.
    slots = dict(sorted(contents.slots.items(), key=lambda slot: slot[0] == "masks"))
    extras: dict[str, Any] = {"version": 1, "tasks": list(plan.tasks)}
    extras |= {"is_stacked": True} if model.takes_sources else {}
    extras |= {"version": 3, "texts_see_sources": True} if model.text_tokens_per_source else {}
    if settings.planner is not None:
        chat = {"system_prompts": {task: template.system_prompt(task) for task in plan.tasks}}
        extras |= {"version": 2, "tokens_per_second": planner.tokens_per_second, **chat}
        kept, tokenizer = (
            np.flatnonzero(is_kept),
            [] if session.ranks.rank else [planner.tokenizer.to_str().encode()],
        )
        scripts, columns["planner_tokens"] = _write_scripts(
            session, plan, kept, slots["features"][0], template
        )
        slots["scripts"] = (
            run_stage(_Documents(session, plan, "script", scripts, chat)).keys,
            slots["texts"][1],
        )
        slots["tokenizer"] = run_stage(_Documents(session, plan, "tokenizer", tokenizer, {})).keys, None
    return dataclasses.replace(
        contents, columns=columns, slots=slots, extras={**contents.extras, EDITING_KEY: extras}
    )


def planner_identity(settings: EncodeSettings, plan: EditingPlan) -> list[object]:
    """All that the planner's fields depend on, wherever its files lie."""
    assert settings.planner is not None
    planner = Planner(settings.planner, needs_weights=not plan.catalog.encoded)
    return [
        None if plan.catalog.encoded else planner.identity(),
        storage.checksum([planner.tokenizer.to_str().encode()]),
        sorted(read_system_prompts(settings.system_prompts, plan.tasks, warn=False).items()),
        [settings.vit_resolution, settings.vit_fps, settings.vit_frames],
    ]


class _CopiedFeatures(SampleField):
    """The features of media that come encoded."""

    slot = "features"
    per = "media"
    precision = "stored"
    not_finite = "It holds values that are not finite. Encode it again."

    def keys(self) -> Keys:
        return self.file_keys({"entry": "stored features"})

    def share(self, missing: Places) -> Places:
        """Runs of neighbours, so that each rank opens few files."""
        return np.array_split(missing, self.session.ranks.world_size)[self.session.ranks.rank]

    def read(self, places: Places) -> Results:
        assert self.table.catalog.encoded is not None
        locations, hashes = self.table.files(places, "location", "content_hash").to_pydict().values()
        for index, found in self.table.catalog.encoded.read(self.slot, locations, hashes):
            yield int(places[index]), found if isinstance(found, str) else self._convert(found)

    def _convert(self, stored: Tensor) -> Tensors:
        return {"features": stored}


class _CopiedLatents(_CopiedFeatures):
    """Their latents, normalised as the model's VAE config says."""

    slot = "latents"

    def __init__(self, session: Session, plan: Plan) -> None:
        super().__init__(session, plan)
        self._shift, self._scale = normalisation(session.model.checkpoint.configs["vae"], torch.device("cpu"))

    def keys(self) -> Keys:
        posterior, formula = self.session.settings.posterior, [self._shift.tolist(), self._scale.tolist()]
        return self.file_keys({"entry": "stored latents", "posterior": posterior, "formula": formula})

    def _convert(self, stored: Tensor) -> Tensors:
        model = self.session.model
        if stored.shape[1] != 2 * model.spec.latent_channels:
            raise SettingsError(
                f"These rows hold latents of {stored.shape[1] // 2} channels, and {model.name} takes "
                f"{model.spec.latent_channels}. Use the model that encoded them."
            )
        item = Medium.from_moments("video", stored.float())
        assert item.latents is not None and item.latent_std is not None
        tensors = {"latents": (item.latents - self._shift) * self._scale}
        if self.session.settings.posterior == "sample":
            tensors["latent_std"] = item.latent_std * self._scale
        return tensors


class _Documents(SampleField):
    """Bytes that the ranks have made, each its own. The keys are those of all, rank after rank."""

    slot = "scripts"

    def __init__(
        self, session: Session, plan: Plan, name: str, own: Sequence[bytes], shared: dict[str, Any]
    ) -> None:
        super().__init__(session, plan)
        self._name, self._own = name, own
        self._gathered = session.ranks.gather(make_keys({"entry": name, **shared}, own).tobytes())
        self._start = sum(map(len, self._gathered[: session.ranks.rank])) // KEY_BYTES

    def keys(self) -> Keys:
        return np.frombuffer(b"".join(self._gathered), np.uint8).reshape(-1, KEY_BYTES)

    def share(self, missing: Places) -> Places:
        return missing[(missing >= self._start) & (missing < self._start + len(self._own))]

    def read(self, places: Places) -> Results:
        for place in places.tolist():
            data = self._own[place - self._start]
            yield place, {self._name: Stored("uint8", (len(data),), memoryview(data))}


def _write_scripts(
    session: Session, plan: EditingPlan, kept: Places, feature_keys: Keys, template: ChatTemplate
) -> tuple[list[bytes], NDArray[np.int32]]:
    """This rank's scripts, and all samples' stream lengths, so that a loader can pack before it reads."""
    layouts = Index(session.folder, feature_keys).find(feature_keys)["layout"]
    offsets = np.append(0, np.cumsum(np.diff(plan.media_offsets)[kept]))
    primaries = plan.messages["primary"].to_numpy()
    scripts: list[bytes] = []
    num_tokens = []
    for place in np.array_split(np.arange(len(kept)), session.ranks.world_size)[session.ranks.rank].tolist():
        own_layouts = layouts[offsets[place] : offsets[place + 1]].to_pylist()
        variants = list(_variants(plan, kept[place], primaries, own_layouts))
        scripts += map(write_script, variants)
        task = plan.tasks[plan.task_ids[kept[place]]]
        num_tokens.append(np.max([_count_tokens(template, variant, task) for variant in variants], axis=0))
    counted = session.ranks.gather(np.array(num_tokens, np.int32).tobytes())
    return scripts, np.frombuffer(b"".join(counted), np.int32).reshape(-1, NUM_DROPOUTS)


def _variants(
    plan: EditingPlan, sample_id: int, primaries: NDArray[np.int64], layouts: Sequence[str]
) -> Iterator[list[Message]]:
    """A sample's messages with each of its captions. The media have their grids, and no tensors."""
    primary, first_item = plan.clips.row[sample_id], plan.media_offsets[sample_id]
    start, end = primaries.searchsorted([primary, primary + 1])
    messages: list[Message | None] = []
    numbers = iter(range(len(layouts)))
    for row in plan.messages[start:end].to_pylist():
        if row["row"] is None:
            messages.append(None if row["text"] is None else Text(row["text"], is_target=row["is_target"]))
            continue
        number = next(numbers)
        t, h, w, _ = parse_layout(layouts[number])[0].shape
        grid = (t, h * MERGE_SIZE, w * MERGE_SIZE)
        is_video = plan.is_video[first_item + number]
        messages.append(
            Medium("video" if is_video else "image", is_target=row["is_target"], feature_grid=grid)
        )
    for caption in plan.files(sample_id, "captions")[0][0].as_py():
        yield [message or Text(caption) for message in messages]


def _count_tokens(template: ChatTemplate, messages: list[Message], task: str) -> list[int]:
    streams = (template(Dropout.numbered(number).apply(messages), task) for number in range(NUM_DROPOUTS))
    return [sum(len(span.token_ids) for span in stream) for stream in streams]
