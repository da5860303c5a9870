"""Which stored entries make up a visit, and whether all samples have the same fields."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from reelfeed.cache import Cache, Field
from reelfeed.errors import ReelfeedError
from reelfeed.loading.reader import choose_variants, is_dropped
from reelfeed.scheduling import Visits
from reelfeed.synthetic.latent_samples import SyntheticLatents

Encoded = Cache | SyntheticLatents

NOT_STORED = -1  # The entry of a mask of ones, which a dataset without masks gets in a mix with others.

_SAMPLES_NAMED = 5


class Part(NamedTuple):
    """One stored tensor of one sample."""

    dataset: Encoded
    entry: int
    field: Field


def find_parts(
    datasets: Sequence[Encoded], visits: Visits, caption_dropout: float, skip: Container[str] = ()
) -> list[dict[str, Part]]:
    """Each visit's tensors by name, from all slots but those in `skip`."""
    rows: list[dict[str, Part]] = [{} for _ in range(len(visits))]
    for dataset_id in set(visits.dataset_ids.tolist()):
        dataset, (mine,) = datasets[dataset_id], (visits.dataset_ids == dataset_id).nonzero()
        sample_ids, seeds = visits.sample_ids[mine], visits.seeds[mine]
        for name, slot in dataset.slots.items():
            if name in skip:
                continue
            places = slot.start(sample_ids)
            if slot.offsets is not None:  # It has an entry for each caption.
                places = places + choose_variants(seeds, slot.count(sample_ids))
            entries = slot.entries[places]
            if name == "texts" and caption_dropout:
                entries[is_dropped(seeds, caption_dropout)] = dataset.empty_text
            for row, entry in zip(mine.tolist(), entries.tolist(), strict=True):
                for field in dataset.fields(entry):
                    rows[row][field.name] = Part(dataset, entry, field)
    return rows


def whole_mask(latents: Part) -> Part:
    shape = (1, 1, *latents.field.shape[2:])
    return Part(latents.dataset, NOT_STORED, Field("loss_mask", latents.field.dtype, shape, 0, 0))


def survey_fields(datasets: Sequence[Encoded]) -> dict[str, torch.dtype]:
    """The dtype that each field has in a batch. Refuses a field that only some samples have."""
    dtypes: dict[str, torch.dtype] = {}
    names_by_dataset = []
    for dataset in datasets:
        fields = [field for slot in dataset.slots for field in _survey_slot(dataset, slot)]
        names_by_dataset.append({field.name for field in fields})
        for field in fields:
            dtype = getattr(torch, field.dtype)
            dtypes[field.name] = torch.promote_types(dtypes.get(field.name, dtype), dtype)
    for dataset, names in zip(datasets, names_by_dataset, strict=True):
        if missing := sorted(dtypes.keys() - names - ({"loss_mask"} if dataset.spec else set())):
            raise _missing_field(missing[0], dataset, np.arange(len(dataset)))
    return dtypes


def _survey_slot(dataset: Encoded, name: str) -> set[Field]:
    slot = dataset.slots[name]
    if isinstance(dataset, SyntheticLatents):
        return set(dataset.fields(int(slot.entries[0])))

    # Entries with equal fields share a layout, so one entry of each speaks for the rest.
    layouts = dataset.arrays["entry_layout"][slot.entries]
    examples = np.full(layouts.max() + 1, -1)
    examples[layouts] = slot.entries
    fields = {layout: dataset.fields(entry) for layout, entry in enumerate(examples.tolist()) if entry >= 0}
    names = {layout: {field.name for field in each} for layout, each in fields.items()}
    for field_name in sorted(set().union(*names.values())):
        lacking = [layout for layout in names if field_name not in names[layout]]
        sample_ids = np.flatnonzero(np.isin(layouts, lacking)) if lacking else np.empty(0, np.int64)
        if slot.offsets is not None:
            owners = slot.offsets.searchsorted(sample_ids, side="right") - 1
            sample_ids = np.union1d(owners, np.flatnonzero(slot.offsets[1:] == slot.offsets[:-1]))
        if len(sample_ids):
            raise _missing_field(field_name, dataset, sample_ids)
    return {field for each in fields.values() for field in each}


def _missing_field(name: str, dataset: Encoded, sample_ids: NDArray[np.int64]) -> ReelfeedError:
    paths = ", ".join(sample["path"] for sample in dataset.describe(sample_ids[:_SAMPLES_NAMED]))
    more = f" and {len(sample_ids) - _SAMPLES_NAMED} more" if len(sample_ids) > _SAMPLES_NAMED else ""
    return ReelfeedError(
        f"Only some samples have the field {name!r}. In {dataset!r} it is missing from {paths}{more}. "
        "Encode all samples with the same model and options, or load them apart."
    )
