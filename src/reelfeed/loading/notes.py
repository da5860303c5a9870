"""Short notes from which a dataset can be had again, and which of today's datasets an earlier one became."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from reelfeed.cache import Cache
from reelfeed.cache.dataset import find_twin
from reelfeed.errors import ReelfeedError
from reelfeed.loading.dataset import Dataset
from reelfeed.loading.state import digest_order
from reelfeed.planning import BaseDataset, Plan
from reelfeed.planning.changing import saved_location
from reelfeed.planning.clock import Ints
from reelfeed.planning.views import Selectable
from reelfeed.scheduling import Storage, count_seeds
from reelfeed.synthetic.latent_samples import SyntheticLatents

Note = dict[str, Any]
"""`fingerprint`, `count` and `cycle_length`, and whichever of these apply: the `order` in storage; a
`location` and `name`; an rf.Dataset's `arguments`; a view's `whole` digest, `filters` and `stretches`."""

_MOST_STRETCHES = 2**16  # Each takes about a byte, and a lone excluded sample makes two.


def whole_of(dataset: BaseDataset) -> BaseDataset:
    return dataset if dataset.parent is None else dataset.parent


def write_note(dataset: BaseDataset, cycle_length: int, storage: Storage | None) -> Note:
    whole = whole_of(dataset)
    note: Note = {"fingerprint": dataset.fingerprint, "count": len(whole), "cycle_length": cycle_length}
    if storage:
        note["order"] = digest_order(storage)
    if isinstance(whole, Cache):
        note |= {"location": whole.location, "name": whole.name}
    elif isinstance(whole, Plan) and (location := saved_location(whole)):
        note["location"] = location
    elif isinstance(whole, Dataset):
        note["arguments"] = {"version": whole.version, "holdout": whole._holdout}
    if isinstance(dataset, Selectable) and dataset.parent_ids is not None:
        note |= {"whole": whole.fingerprint, "filters": list(dataset._filters)}
        is_kept = np.zeros(len(whole), bool)
        is_kept[dataset.parent_ids] = True
        if (passing := _filtered(whole, dataset._filters).parent_ids) is not None:
            is_kept = is_kept[passing]
        # How many are kept, then left out, then kept, and so on.
        edges = np.flatnonzero(np.diff(is_kept, prepend=True))
        if len(edges) <= _MOST_STRETCHES:
            note["stretches"] = np.diff(edges, prepend=0).tolist()
    return note


def reopen(note: Note, at_hand: Sequence[BaseDataset]) -> BaseDataset | None:
    """The very dataset of a note, or None if it is gone."""
    views = (_narrowed(whole, note) for whole in _find_wholes(note, at_hand))
    for dataset in itertools.chain(at_hand, views):
        if dataset is None or dataset.fingerprint != note["fingerprint"]:
            continue
        if "order" not in note or digest_order(dataset.describe_storage()) == note["order"]:
            return dataset
    return None


def name_of(note: Note) -> str:
    """For messages."""
    if "name" in note:
        name = f"the manifest {note['name']} of {note['location']}"
    else:
        name = f"the plan {note['location']}" if "location" in note else f"data of {note['count']:,} samples"
    if "whole" not in note:
        return name
    return f"a view of {name}" + " that leaves out too many samples to list" * ("stretches" not in note)


def match(earlier: Sequence[BaseDataset | None], datasets: Sequence[BaseDataset]) -> list[int | None]:
    """For each dataset, the number of the earlier one that it goes on from."""
    numbered = all(not isinstance(each, Selectable) for each in datasets)
    if numbered and len(earlier) == len(datasets) and all(map(_has_grown_from, datasets, earlier)):
        return list(range(len(datasets)))  # One may have grown to look just like another.

    sources: list[int | None] = [None] * len(datasets)
    free = {number: dataset for number, dataset in enumerate(earlier) if dataset is not None}
    for measure in (_is_same, _measure_kinship):
        pairs = [
            (measure(dataset, old), -abs(number - source), -number, source)
            for number, dataset in enumerate(datasets)
            if sources[number] is None
            for source, old in free.items()
        ]
        for kinship, _, negated, source in sorted(pairs, reverse=True):
            if kinship and source in free and sources[-negated] is None:
                sources[-negated] = source
                del free[source]
    for number, dataset in enumerate(datasets):
        for other, origin in zip(datasets, list(sources), strict=True):
            if sources[number] is None and origin is not None and _is_split(earlier[origin], dataset, other):
                sources[number] = origin
    return sources


def pair_samples(old: BaseDataset, new: BaseDataset) -> tuple[Ints, Ints]:
    """The numbers that the samples of both have in each.

    A clip at several resolutions has one key, so samples of equal shape are paired first, and then the rest.
    """
    if not isinstance(old, Selectable):
        return (ids := np.arange(min(len(old), len(new)))), ids
    keys = np.asarray(old.sample_keys), np.asarray(new.sample_keys)
    old_ids, new_ids = _pair(*map(_with_shapes, keys, (old, new)))
    old_rest, new_rest = np.delete(np.arange(len(old)), old_ids), np.delete(np.arange(len(new)), new_ids)
    old_more, new_more = _pair(keys[0][old_rest], keys[1][new_rest])
    return np.append(old_ids, old_rest[old_more]), np.append(new_ids, new_rest[new_more])


def _with_shapes(keys: Ints, dataset: BaseDataset) -> Ints:
    shapes = functools.reduce(count_seeds, dataset.buckets.T)
    return count_seeds(keys, shapes[dataset.bucket_ids])


def _pair(old_keys: Ints, new_keys: Ints) -> tuple[Ints, Ints]:
    """The places of equal keys. Those that occur several times are paired in order."""
    if not len(old_keys):
        return (ids := np.empty(0, np.int64)), ids
    old_ids, new_ids = np.argsort(old_keys, kind="stable"), np.argsort(new_keys, kind="stable")
    old_keys, new_keys = old_keys[old_ids], new_keys[new_ids]
    places = old_keys.searchsorted(new_keys) + np.arange(len(new_keys)) - new_keys.searchsorted(new_keys)
    is_found = (places < len(old_keys)) & (old_keys.take(places, mode="clip") == new_keys)
    return old_ids[places[is_found]], new_ids[is_found]


def _is_same(new: BaseDataset, old: BaseDataset) -> bool:
    return new.fingerprint == old.fingerprint


def _measure_kinship(new: BaseDataset, old: BaseDataset) -> float:
    """0 for strangers. Two folders may hold files of the same names, so the location counts first."""
    if not (isinstance(new, Selectable) and isinstance(old, Selectable)):
        return _has_grown_from(new, old)
    wholes = whole_of(new), whole_of(old)
    keys = np.asarray(old.sample_keys), np.asarray(new.sample_keys)
    num_pairs = len(_pair(*keys)[0]) + len(_pair(*map(_with_shapes, keys, (old, new)))[0])
    shared = num_pairs / (2 * (len(old) + len(new)))
    places = [
        each.catalog.data if isinstance(each, Plan) else getattr(each, "location", 0) for each in wholes
    ]
    return shared + (places[0] == places[1] or _is_same(*wholes))


def _is_split(old: BaseDataset | None, new: BaseDataset, other: BaseDataset) -> bool:
    """Whether `new` has some of `old`, and is a view of the same whole as `other` with other samples."""
    if old is None or new.parent_ids is None or other.parent_ids is None:
        return False
    is_apart = (
        _is_same(whole_of(new), whole_of(other)) and not np.isin(new.parent_ids, other.parent_ids).any()
    )
    return is_apart and bool(len(pair_samples(old, new)[0]))


def _has_grown_from(new: BaseDataset, old: BaseDataset | None) -> bool:
    return old is not None and _head(new, len(old)).fingerprint == old.fingerprint


def _head(dataset: BaseDataset, count: int) -> BaseDataset:
    """A dataset without files, as it was before it grew at its end."""
    if count < len(dataset) and isinstance(dataset, Dataset | SyntheticLatents):
        shapes = dataset.buckets[dataset.bucket_ids[:count]]
        if isinstance(dataset, SyntheticLatents):
            return SyntheticLatents(shapes, dataset.spec, dataset._seed)
        return Dataset(
            range(count),
            lengths=None if dataset.lengths is None or dataset.has_shapes else dataset.lengths[:count],
            shapes=shapes if dataset.has_shapes else None,
            cost=None if dataset.cost is None else dataset.cost[:count],
            version=dataset.version,
            holdout=dataset._holdout,
        )
    return dataset


def _find_wholes(note: Note, at_hand: Sequence[BaseDataset]) -> Iterator[BaseDataset]:
    """Datasets that may be the note's, the cheapest first."""
    wholes = list(map(whole_of, at_hand))
    yield from (_head(whole, note["count"]) for whole in wholes)
    if "arguments" in note:  # That is all there is to one without sizes.
        yield Dataset(range(note["count"]), **note["arguments"])
    elif "name" in note:  # The cache may have moved.
        locations = [whole.location for whole in wholes if isinstance(whole, Cache)]
        for location in dict.fromkeys([note["location"], *locations]):
            with contextlib.suppress(ReelfeedError):
                yield Cache(location, note["name"])
            with contextlib.suppress(ReelfeedError):
                if twin := find_twin(location, note.get("whole") or note["fingerprint"]):
                    yield Cache(location, twin)
    elif "location" in note:
        with contextlib.suppress(ReelfeedError):
            yield Plan.open(note["location"])


def _narrowed(whole: BaseDataset, note: Note) -> BaseDataset | None:
    if "whole" not in note:
        return whole
    if "stretches" in note and whole.fingerprint == note["whole"]:
        with contextlib.suppress(ReelfeedError):  # Its columns may have been edited since.
            passing, stretches = _filtered(whole, note["filters"]), note["stretches"]
            if (rest := len(passing) - sum(stretches)) > 0:
                is_kept = np.repeat(np.arange(len(stretches) + 1) % 2 == 0, [*stretches, rest])
                return passing._keeping(is_kept, "exclude")
    return None


def _filtered(whole: BaseDataset, filters: Sequence[str]) -> Selectable:
    assert isinstance(whole, Selectable)
    for expression in filters:
        whole = whole.filter(expression)
    return whole
