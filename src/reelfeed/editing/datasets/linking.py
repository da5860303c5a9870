"""The last step for any format: a record for every source, and one table of all messages.

Sources that lie in a control folder are first paired with their targets by name.
"""

import dataclasses
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.dataset import RawDataset, absolute
from reelfeed.datasets.files import extension, fold, is_media, stem
from reelfeed.datasets.listed import show_all
from reelfeed.datasets.probes import PROBE_SCHEMA
from reelfeed.datasets.records import (
    SOURCE_OF,
    Listing,
    as_lists,
    join_records,
    make_records,
    skip_where,
    with_columns,
)
from reelfeed.datasets.rows import combine_chunks
from reelfeed.datasets.sidecars import list_items
from reelfeed.editing.datasets.messages import EDITING, MESSAGE_TYPE, BadMessages, Message, check_media
from reelfeed.errors import SettingsError

_ORPHANED = "Every sample that it belongs to is skipped. Mend those, and it is used."

_NUMBERED = re.compile(r"(.+)_([0-9]{1,9})", re.DOTALL)
_UNPAIRED = (
    "A control file that fits no target. Name it as its target: a.png, or a_0.png, a_1.png for several."
)


def link_sources(dataset: RawDataset, listing: Listing) -> tuple[Listing, pa.Table | None]:
    """The listing with records for the source media, and a table of messages if any sample has sources.

    That table has a row for each message, sample after sample: `primary`, the record of the sample's first
    target; `task`; `row`, a media item's record; and the other fields of `Message`. A message with neither
    `row` nor `text` stands for that target's caption. The records must keep their order from here on.
    """
    records, folders, searched = listing.records, listing.control_folders, list(listing.searched)
    if dataset.settings.control is not None:
        folders = dict.fromkeys(range(len(listing.groups)), absolute(dataset.settings.control))
    named = records.slice(0, 0)
    if SOURCE_OF.name in records.column_names:
        records, named = _take_sources(records)
    if EDITING.name not in records.column_names:
        if not folders:
            return listing, None
        records = records.append_column(EDITING, pa.nulls(len(records), EDITING.type))
    for group, folder in folders.items():
        # A size of their own, as musubi's control_resolution gives, makes them references.
        is_paired = False if "reference_resolution" in listing.groups[group] else None
        records = _pair_controls(dataset, records, group, folder, is_paired)
        searched += dataset.tree.walk(folder)
    messages = None
    if records[EDITING.name].null_count < len(records):
        records, messages = _list_messages(dataset, records, named)
    return dataclasses.replace(
        listing, records=records.drop_columns(EDITING.name), searched=searched
    ), messages


def _take_sources(records: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Turns the records that are another's source into its messages. Returns the rest, and those."""
    targets = pc.struct_field(records[SOURCE_OF.name], "target")
    is_taken = pc.is_in(targets, records["path"].filter(records["reason"].is_null()))
    taken = records.filter(is_taken)
    sources = defaultdict(list)
    for location, link in zip(taken["location"].to_pylist(), taken[SOURCE_OF.name].to_pylist(), strict=True):
        sources[link["target"]].append(
            Message(None, location, False, False if link["is_reference"] else None)
        )
    records = skip_where(records, targets.is_valid(), _ORPHANED).filter(pc.invert(is_taken))
    records = records.drop_columns(SOURCE_OF.name).append_column(
        EDITING, pa.nulls(len(records), EDITING.type)
    )
    has_sources = combine_chunks(pc.is_in(records["path"], pa.array(sources.keys(), pa.string())))
    return _add_sources(records, has_sources, sources.__getitem__), taken


def _list_messages(dataset: RawDataset, records: pa.Table, named: pa.Table) -> tuple[pa.Table, pa.Table]:
    """`named` has the paths and probes of the sources that are members of a tar."""
    is_usable = records["reason"].is_null()
    skipped = pc.struct_field(records[EDITING.name].filter(pc.invert(is_usable)), "messages")
    orphans = pc.unique(pc.struct_field(pc.list_flatten(skipped), "location")).drop_null()
    dataset.explain_unused(orphans.to_pylist(), _ORPHANED)

    primaries = combine_chunks(pc.indices_nonzero(is_usable)).cast(pa.int64())
    primary_locations = combine_chunks(records["location"].take(primaries))
    samples = combine_chunks(pc.coalesce(records[EDITING.name].take(primaries), _alone(primary_locations)))
    lists = samples.field("messages")
    messages, owners = lists.flatten(), lists.value_parent_indices()
    locations = messages.field("location")
    sources = pc.unique(locations).drop_null()
    sources = sources.filter(pc.invert(pc.is_in(sources, primary_locations)))

    known_rows = pa.concat_arrays([primaries, pa.array(len(records) + np.arange(len(sources)))])
    places = pc.index_in(locations, pa.concat_arrays([primary_locations, sources]), skip_nulls=True)
    table = pa.table(
        {
            "primary": primaries.take(owners),
            "task": samples.field("task").dictionary_encode().take(owners),
            "row": known_rows.take(places),
            **{
                name: messages.field(name) for name in ("text", "is_target", "is_paired", "seconds", "anchor")
            },
        }
    )
    no_caption = as_lists(pa.repeat("", len(sources)))
    named = named.take(pc.index_in(sources, named["location"]))
    probed = {name: named[name] for name in named.column_names if name in PROBE_SCHEMA.names}
    columns = probed | {"location": sources, "captions": no_caption, "reason": None}
    added = make_records(pc.coalesce(named["path"], show_all(dataset, sources)), **columns)
    return join_records([records, added]), table


def _alone(locations: pa.Array) -> pa.Array:
    """For each location, the messages of a plain sample: its caption, and then itself."""
    is_target = pa.array(np.tile([False, True], len(locations)))
    doubled = pc.if_else(is_target, locations.take(np.arange(len(is_target)) // 2), None)
    fields = {field.name: pa.nulls(len(doubled), field.type) for field in MESSAGE_TYPE}
    fields |= {"location": doubled, "is_target": is_target}
    messages = pa.StructArray.from_arrays(fields.values(), fields)
    lists = pa.ListArray.from_arrays(np.arange(0, len(doubled) + 1, 2, dtype=np.int32), messages)
    return pa.StructArray.from_arrays([pa.nulls(len(lists), pa.string()), lists], EDITING.type.names)


def _pair_controls(
    dataset: RawDataset, records: pa.Table, group: int, folder: str, is_paired: bool | None
) -> pa.Table:
    """Gives each usable record of a group its sources, or the reason why it has none."""
    if dataset.tree.folder(folder).error:
        raise SettingsError(f"`control`: there is no folder {folder!r}. Check the path.")
    if dataset.is_folder and f"{dataset.root}/".startswith(f"{folder}/"):
        raise SettingsError(
            f"The control folder {folder} holds the targets too. Keep sources in a folder of their own."
        )
    locations = [item.location for item in list_items(dataset, dataset.tree.walk(folder))]
    dataset.explain_unused(locations, _UNPAIRED)

    is_in_group = pc.equal(records["group"], group)
    is_chosen = combine_chunks(pc.and_(is_in_group, records["reason"].is_null()))
    is_outside = pc.invert(pc.starts_with(records["location"], f"{folder}/"))
    skipped = records["path"].filter(pc.and_not(pc.and_(is_in_group, is_outside), is_chosen)).to_pylist()
    targets = records.select(["path", "location", EDITING.name]).filter(is_chosen)
    if targets[EDITING.name].null_count < len(targets):
        raise SettingsError("This dataset names its own sources. Leave `control` out.")
    controls = _Controls(dataset, folder, locations, targets["path"].to_pylist(), skipped)
    dataset.explain_unused(controls.of_skipped(), _ORPHANED)
    return _add_sources(
        records, is_chosen, lambda path: [Message(None, each, False, is_paired) for each in controls.of(path)]
    )


def _add_sources(
    records: pa.Table, is_chosen: pa.Array, sources_of: Callable[[str], list[Message]]
) -> pa.Table:
    """Makes each chosen record the target of the sources for its path."""
    samples, problems = [], []
    for path, location in zip(
        *(records[name].filter(is_chosen).to_pylist() for name in ("path", "location")), strict=True
    ):
        try:
            messages, problem = (
                check_media([*sources_of(path), Message(), Message(None, location, True)]),
                None,
            )
        except BadMessages as error:
            messages, problem = [], str(error)
        samples.append({"messages": messages})
        problems.append(problem)

    places = pa.array(is_chosen.to_numpy(zero_copy_only=False).cumsum() - 1)
    places = pc.if_else(is_chosen, places, None)
    paired = pa.array(samples, EDITING.type).take(places)
    reasons = pa.array(problems, pa.string()).take(places)
    records = with_columns(records, editing=pc.coalesce(paired, records[EDITING.name]))
    return skip_where(records, reasons.is_valid(), reasons)


class _Controls:
    """The files of a control folder, by the name of the target that each belongs to."""

    def __init__(
        self,
        dataset: RawDataset,
        folder: str,
        locations: Sequence[str],
        targets: Sequence[str],
        skipped: Sequence[str],
    ) -> None:
        """A target that is `skipped` keeps its files, so that leaving it out changes no other sample."""
        self._dataset, self._folder = dataset, dataset.show(folder)
        self._claims = Counter(tail for name in set(map(_name, targets)) for tail in _tails(name))
        self._skipped = {tail for path in skipped for tail in _tails(_name(path))}
        # A folder that is left out whole may hold no targets at all, but other controls.
        folders = {posixpath.dirname(path) for path in targets}
        beside = (path for path in skipped if posixpath.dirname(path) in folders)
        taken = {*self._claims, *(tail for path in beside for tail in _tails(_name(path)))}
        self._files: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for location in locations:
            name = _name(location[len(folder) + 1 :])
            # a_0.png is the one source of a target a_0.png, if there is one, and not the first of a.png.
            numbered = None if name in taken else _NUMBERED.fullmatch(name)
            owner, number = (numbered[1], int(numbered[2])) if numbered else (name, -1)
            self._files[owner][number].append(location)

    def of(self, path: str) -> list[str]:
        """`images/x/a.jpg` takes those of the first of `images/x/a`, `x/a` and `a` that has any."""
        tail = next((tail for tail in _tails(_name(path)) if tail in self._files), None)
        if tail is None:
            name = stem(path.rpartition("/")[2])
            raise BadMessages(f"Its source is missing: add {name} or {name}_0 to {self._folder}.")
        if self._claims[tail] > 1 and tail != _name(path):
            raise BadMessages(
                f"Targets in several folders have its name, so its source in {self._folder} is in doubt. "
                "Give the control folder the same subfolders."
            )
        numbers = sorted(self._files[tail])
        counted = [number for number in numbers if number >= 0]
        if counted and counted[-1] - counted[0] >= len(counted):
            self._dataset.warn(
                f"Some numbered sources in {self._folder} skip a number. Check for lost files."
            )
        return [self._choose(self._files[tail][number], path) for number in numbers]

    def of_skipped(self) -> list[str]:
        names = self._skipped.intersection(self._files).difference(self._claims)
        return [location for name in names for rivals in self._files[name].values() for location in rivals]

    def _choose(self, rivals: list[str], path: str) -> str:
        fitting = [each for each in rivals if len(rivals) == 1 or extension(each) == extension(path)]
        if len(fitting) != 1:
            names = " and ".join(map(self._dataset.show, rivals))
            raise BadMessages(f"{names} both fit it as a source. Remove or rename one.")
        return fitting[0]


def _name(path: str) -> str:
    return fold(stem(path) if is_media(path) else path)


def _tails(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
