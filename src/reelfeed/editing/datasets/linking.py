"""The last step for any layout: a record for every source, and one table of all messages."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.captions import as_lists
from reelfeed.datasets.listed import show_all
from reelfeed.datasets.records import CONVERSATION_TYPE, join_records, make_records, with_columns
from reelfeed.datasets.source import Source, absolute
from reelfeed.datasets.tables.rows import whole
from reelfeed.editing.datasets.controls import pair_controls

_ORPHANED = "Every sample that it belongs to is skipped. Mend those, and it is used."


def link_conversations(source: Source, records: pa.Table) -> pa.Table:
    """Sets `source.conversations` if any sample has several media. The records must keep their order.

    That table has a row for each message, sample after sample: `lead`, the record of the sample's first
    target; `task`; `row`, a medium's record; `text`; `is_target` and `is_paired`. A message with neither
    `row` nor `text` stands for the lead's caption.
    """
    folders = source.control_folders
    if source.settings.control is not None:
        folders = dict.fromkeys(range(len(source.groups) or 1), absolute(source.settings.control))
    for group, folder in folders.items():
        records = pair_controls(source, records, group, folder)
    if records["conversation"].null_count == len(records):
        return records

    is_usable = records["reason"].is_null()
    skipped = pc.struct_field(records["conversation"].filter(pc.invert(is_usable)), "messages")
    orphans = pc.unique(pc.struct_field(pc.list_flatten(skipped), "location")).drop_null()
    source.unused_reasons.update(dict.fromkeys(orphans.to_pylist(), _ORPHANED))

    leads = whole(pc.indices_nonzero(is_usable)).cast(pa.int64())
    lead_locations = whole(records["location"].take(leads))
    conversations = whole(pc.coalesce(records["conversation"].take(leads), _alone(lead_locations)))
    lists = conversations.field("messages")
    messages, owners = lists.flatten(), lists.value_parent_indices()
    locations = messages.field("location")
    partners = pc.unique(locations).drop_null()
    partners = partners.filter(pc.invert(pc.is_in(partners, lead_locations)))

    known_rows = pa.concat_arrays([leads, pa.array(len(records) + np.arange(len(partners)))])
    places = pc.index_in(locations, pa.concat_arrays([lead_locations, partners]), skip_nulls=True)
    source.conversations = pa.table(
        {
            "lead": leads.take(owners),
            "task": conversations.field("task").dictionary_encode().take(owners),
            "row": known_rows.take(places),
            **{name: messages.field(name) for name in ("text", "is_target", "is_paired")},
        }
    )
    no_caption = as_lists(pa.repeat("", len(partners)))
    added = make_records(show_all(source, partners), location=partners, captions=no_caption)
    return join_records([with_columns(records, conversation=None), added])


def _alone(locations: pa.Array) -> pa.Array:
    """For each location, the conversation of a plain sample: its caption, and then itself."""
    is_target = pa.array(np.tile([False, True], len(locations)))
    doubled = pc.if_else(is_target, locations.take(np.arange(len(is_target)) // 2), None)
    messages = pa.StructArray.from_arrays(
        [pa.nulls(len(doubled), pa.string()), doubled, is_target, pa.nulls(len(doubled), pa.bool_())],
        ["text", "location", "is_target", "is_paired"],
    )
    lists = pa.ListArray.from_arrays(np.arange(0, len(doubled) + 1, 2, dtype=np.int32), messages)
    return pa.StructArray.from_arrays([pa.nulls(len(lists), pa.string()), lists], CONVERSATION_TYPE.names)
