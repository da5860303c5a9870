"""Tables whose rows hold a list of messages, or name several media in columns of their own."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.listed import find_listed
from reelfeed.datasets.records import CONVERSATION_TYPE, MESSAGE_TYPE
from reelfeed.datasets.source import Source
from reelfeed.datasets.tables.files import path_keys
from reelfeed.datasets.tables.rows import Rows, column_key, whole
from reelfeed.datasets.tables.values import read_captions
from reelfeed.editing.datasets.messages import (
    BadMessages,
    Conversation,
    Message,
    check_media,
    parse_messages,
    task_name,
)

# No header gives these keys, which have spaces.
CONVERSATION_KEY = "linked conversation"
REASON_KEY = "linked reason"

_MESSAGE_KEYS = ("messages", "inputs", "conversations")
_TASK_KEYS = ("task", "task_name", "source_name")
_MEDIA_KEY = re.compile(r"(?!mask_|audio_)(.+_file_names?|control_path(_\d+)?|image_path_\d+)")
_TARGET_KEY = re.compile(r"(.+_)?(target|tgt|edited|output|after|result)s?\d*_.+|image_path_\d+")
_SOURCE_KEY = re.compile(r"(.+_)?(source|src|input|control|condition|conditioning|reference|ref)s?\d*_.+")
_REFERENCE_KEY = re.compile(r"(.+_)?(reference|ref)s?\d*_.+")
_ROWS_AT_ONCE = 8192

_Parse = Callable[[dict[str, Any]], Conversation]


def names_conversations(keys: Sequence[str]) -> bool:
    """Whether a table with these columns holds samples of several media, whatever else it has."""
    targets = [key for key in keys if _MEDIA_KEY.fullmatch(key) and _TARGET_KEY.fullmatch(key)]
    return "messages" in keys or "inputs" in keys or bool(targets)


def with_conversations(source: Source, rows: Rows, folder: str, caption_keys: Sequence[str]) -> Rows:
    """The table as if each row named only its first target, with two more columns for the rest.

    A table of plain samples comes back as it is.
    """
    plain_keys = rows.present(path_keys(source))
    message_keys = [] if plain_keys else rows.present(_MESSAGE_KEYS)
    if message_keys:
        parse, used = _message_parser(source, message_keys[0]), [message_keys[0], "images", "videos"]
    elif roles := _roles_of_columns(source, rows, plain_keys):
        parse, used = _column_parser(roles), list(roles)
    else:
        return rows

    used += rows.present(_TASK_KEYS)[:1]
    parsed = pa.concat_tables(_parse_rows(rows.table.select(rows.present(used)), parse))
    conversation, missing = _find_media(source, rows, whole(parsed["conversation"]), folder)
    columns = {
        path_keys(source)[0]: parsed["first_target"],
        CONVERSATION_KEY: conversation,
        REASON_KEY: pc.coalesce(rows.row_errors(parsed["problem"].is_valid(), parsed["problem"]), missing),
    }
    if parsed["captions"].null_count < len(rows):
        given = source.settings.caption_column
        keys = caption_keys if given is None else [column_key(given)]
        fallbacks = [read_captions(rows, key) for key in rows.present(keys)[:1]]
        columns[keys[0]] = pc.coalesce(parsed["captions"], *fallbacks)
        used += keys
    table = rows.table.drop_columns(rows.present(list({*used, *plain_keys, *columns})))
    for key, column in columns.items():
        table = table.append_column(key, column)
    return dataclasses.replace(rows, table=table)


def _roles_of_columns(source: Source, rows: Rows, plain_keys: list[str]) -> dict[str, bool]:
    """Whether each column of media holds targets, sources first. Empty for a table of plain samples."""
    keys = [key for key in rows.table.column_names if _MEDIA_KEY.fullmatch(key) and key not in plain_keys]
    targets = [] if source.settings.path_column else list(filter(_TARGET_KEY.fullmatch, keys))
    if targets:
        sources = [*plain_keys, *(key for key in keys if key not in targets)]
    else:
        targets = plain_keys
        sources = keys if source.settings.path_column else list(filter(_SOURCE_KEY.fullmatch, keys))
        if targets and (unread := [key for key in keys if key not in sources]):
            source.warn(
                f"{rows.name}: the column {unread[0]!r} is not read. If it holds sources for editing, start "
                "its name with 'source_'."
            )
        if not targets or not sources:
            return {}
    # Numbered columns go by their numbers, and the others stay in the table's order.
    sources, targets = (sorted(each, key=_number_in) for each in (sources, targets))
    return dict.fromkeys(sources, False) | dict.fromkeys(targets, True)


def _number_in(key: str) -> int:
    return int(found[0]) if (found := re.search(r"(?<=_path_)\d+$", key)) else -1


def _column_parser(roles: dict[str, bool]) -> _Parse:
    pairing = {key: False if _REFERENCE_KEY.fullmatch(key) else None for key in roles}

    def parse(row: dict[str, Any]) -> Conversation:
        media = [
            Message(None, path, is_target, pairing[key])
            for key, is_target in roles.items()
            for path in _paths(row[key])
        ]
        num_sources = sum(not medium.is_target for medium in media)
        if num_sources == len(media):
            raise BadMessages(f"the sample has no target. Name one in the column {list(roles)[-1]!r}.", media)
        if not (num_sources or all(roles.values()) or (_task(row) or "").startswith("t2")):
            raise BadMessages(
                f"its partner is missing. Name a source in the column {next(iter(roles))!r}, or give the row "
                "the task t2i or t2v.",
                media,
            )
        return Conversation(check_media([*media[:num_sources], Message(), *media[num_sources:]]))

    return parse


def _message_parser(source: Source, key: str) -> _Parse:
    def parse(row: dict[str, Any]) -> Conversation:
        files = {kind: _paths(row.get(f"{kind}s")) for kind in ("image", "video")}
        return parse_messages(row[key], files, source.settings.caption_prefix)

    return parse


def _paths(cell: Any) -> list[str]:
    """A cell holds a path, a list of paths, or, as in Bernini's lists, objects with a path in them."""
    items = cell if isinstance(cell, list) else [cell]
    paths = [
        next((item[key] for key in item if key.endswith("path")), None) if isinstance(item, dict) else item
        for item in items
    ]
    return [text for path in paths if path is not None and (text := str(path).strip())]


def _task(row: dict[str, Any]) -> str | None:
    return next((task_name(str(row[key])) for key in _TASK_KEYS if row.get(key) is not None), None)


def _parse_rows(table: pa.Table, parse: _Parse) -> Iterator[pa.Table]:
    schema = pa.schema(
        {
            "conversation": CONVERSATION_TYPE,
            "first_target": pa.string(),
            "captions": pa.list_(pa.string()),
            "problem": pa.string(),
        }
    )

    def describe(row: dict[str, Any]) -> dict[str, Any]:
        try:
            parsed, problem = parse(row), None
        except BadMessages as error:
            parsed, problem = Conversation(error.messages), str(error)
        return {
            "conversation": {"task": _task(row), "messages": parsed.messages},
            "first_target": parsed.first_target,
            "captions": parsed.caption and [parsed.caption],
            "problem": problem,
        }

    for batch in table.to_batches(_ROWS_AT_ONCE):
        yield pa.Table.from_pylist(list(map(describe, batch.to_pylist())), schema)


def _find_media(
    source: Source, rows: Rows, conversations: pa.Array, folder: str
) -> tuple[pa.Array, pa.Array]:
    """The conversations with locations in place of paths, and why each row lacks a file, if it does."""
    lists = conversations.field("messages")
    messages, owners = lists.flatten(), lists.value_parent_indices().to_numpy()
    is_medium = messages.field("location").is_valid()
    owners = owners[is_medium.to_numpy(zero_copy_only=False)]
    if not len(owners):
        return conversations, pa.nulls(len(rows), pa.string())
    mentions = dataclasses.replace(rows, numbers=rows.numbers[owners])
    found = find_listed(source, mentions, messages.field("location").drop_null(), folder)

    reasons = whole(found.reason)
    failed_owners = pa.array(owners).filter(reasons.is_valid())
    missing = reasons.drop_null().take(pc.index_in(pa.array(np.arange(len(rows))), failed_owners))
    fields = dict(zip(MESSAGE_TYPE.names, messages.flatten(), strict=True))
    fields["location"] = pc.replace_with_mask(fields["location"], is_medium, whole(found.location))
    lists = pa.ListArray.from_arrays(lists.offsets, pa.StructArray.from_arrays(fields.values(), fields))
    return pa.StructArray.from_arrays([conversations.field("task"), lists], CONVERSATION_TYPE.names), missing
