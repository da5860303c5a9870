"""Tables whose rows hold a list of messages, or name several media in columns of their own."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.columns import PAIRED_SOURCE_WORDS, REFERENCE_WORDS, SOURCE_WORDS, TARGET_WORDS
from reelfeed.datasets.dataset import ParsedRows, RawDataset, RowParser
from reelfeed.datasets.files import MEDIA_ENDING
from reelfeed.datasets.listed import find_listed
from reelfeed.datasets.rows import Rows, combine_chunks, read_lists, trimmed
from reelfeed.datasets.tables import path_keys
from reelfeed.editing.datasets.messages import (
    EDITING,
    MESSAGE_TYPE,
    BadMessages,
    Message,
    Sample,
    check_media,
    parse_files,
    parse_messages,
    task_name,
)

_MESSAGE_KEYS = ("messages", "inputs", "conversations")
_TASK_KEYS = ("task", "task_name", "source_name")
_MEDIA_KEY = re.compile(r"(?!mask_|audio_)(.+_file_names?|control_path(_\d+)?|image_path_\d+)")
_TARGET_KEY = re.compile(rf"(.+_)?({TARGET_WORDS})s?\d*_.+|image_path_\d+")
_SOURCE_KEY = re.compile(rf"(.+_)?({SOURCE_WORDS})s?\d*_.+")
# LTX-Video's reference_path lines up with its target, so the files decide.
_REFERENCE_KEY = re.compile(rf"(?!reference_path$)(.+_)?({REFERENCE_WORDS})s?\d*_.+")
# These may hold anything, so their values must name media too.
_LOOSE_KEY = re.compile(
    rf"({TARGET_WORDS}|{PAIRED_SOURCE_WORDS})(_(media|image|img|video|file|path)s?)+(_\d+)?"
)
_ORIGIN_KEY = re.compile(r"(source|src|input|before|original)_.+")  # often what a clip was cut from
_ROWS_AT_ONCE = 8192


_Parse = Callable[[dict[str, Any]], Sample]


class EditingRows(RowParser):
    """Gives each row the record of its first target, with the whole sample in the column `editing`."""

    def knows_column(self, key: str) -> bool:
        return key == "messages" or key.endswith("_file_name") or bool(_LOOSE_KEY.fullmatch(key))

    def recognise(self, keys: Collection[str]) -> bool:
        has_targets = any(_MEDIA_KEY.fullmatch(key) and _TARGET_KEY.fullmatch(key) for key in keys)
        loose = [bool(_TARGET_KEY.fullmatch(key)) for key in keys if _LOOSE_KEY.fullmatch(key)]
        return has_targets or len(set(loose)) > 1 or "messages" in keys or "inputs" in keys

    def parse(self, dataset: RawDataset, rows: Rows, folder: str) -> ParsedRows | None:
        plain_keys = rows.present(path_keys(dataset))
        message_keys = [] if plain_keys else rows.present(_MESSAGE_KEYS)
        if message_keys:
            parse, used = _message_parser(dataset, message_keys[0]), [message_keys[0], "images", "videos"]
        elif roles := _roles_of_columns(dataset, rows, plain_keys):
            parse, used = _column_parser(dataset, roles), list(roles)
        else:
            return None

        used = rows.present(used) + rows.present(_TASK_KEYS)[:1]
        table = pa.table(
            {key: rows.column(key) if key in _MESSAGE_KEYS else read_lists(rows, key) for key in used}
        )
        parsed = pa.concat_tables(_parse_rows(table, parse))
        samples, missing = _find_media(dataset, rows, combine_chunks(parsed["sample"]), folder)
        reasons = pc.coalesce(rows.row_errors(parsed["problem"].is_valid(), parsed["problem"]), missing)
        paths = trimmed(parsed["first_target"])
        return ParsedRows(used, paths, parsed["caption"], reasons, {EDITING.name: samples})


def _roles_of_columns(dataset: RawDataset, rows: Rows, plain_keys: list[str]) -> dict[str, bool]:
    """Whether each column of media holds targets, sources first. Empty for a table of plain samples."""
    keys = [key for key in rows.table.column_names if _MEDIA_KEY.fullmatch(key) and key not in plain_keys]
    loose = [] if dataset.settings.path_column else _loose_keys(dataset, rows, keys, plain_keys)
    keys = [key for key in rows.table.column_names if key in keys or key in loose]
    targets = [] if dataset.settings.path_column else list(filter(_TARGET_KEY.fullmatch, keys))
    if targets:
        sources = [*plain_keys, *(key for key in keys if key not in targets)]
    else:
        targets = plain_keys
        sources = keys if dataset.settings.path_column else list(filter(_SOURCE_KEY.fullmatch, keys))
        if targets and (unread := [key for key in keys if key not in sources]):
            rows.used.add(unread[0])
            dataset.warn(
                f"The column {unread[0]!r} is not read. If it holds sources for editing, start "
                "its name with 'source_'."
            )
        if not targets or not sources:
            return {}
    # Numbered columns go by their numbers, and the others stay in the table's order.
    sources, targets = (sorted(each, key=_number_in) for each in (sources, targets))
    if loose:
        dataset.warn(
            f"The rows are read as editing samples that make {', '.join(map(repr, targets))} from "
            f"{', '.join(map(repr, sources))}. For plain samples, pass their column as `path_column`."
        )
    return dict.fromkeys(sources, False) | dict.fromkeys(targets, True)


def _loose_keys(dataset: RawDataset, rows: Rows, keys: list[str], plain_keys: list[str]) -> list[str]:
    """The loosely named columns that count. A target among them needs a source, and displaces no column."""
    loose = [
        key
        for key in rows.table.column_names
        if _LOOSE_KEY.fullmatch(key) and key not in keys and _names_media(rows, key)
    ]
    sources = [key for key in loose if not _TARGET_KEY.fullmatch(key)]
    if any(map(_TARGET_KEY.fullmatch, keys)):
        return sources
    if plain_keys:
        if targets := [key for key in loose if key not in sources]:
            rows.used.add(targets[0])  # This warning names it.
            dataset.warn(
                f"The rows are read as samples of {plain_keys[0]!r}, and not of {targets[0]!r}. If they are "
                "edits of the one into the other, rename the first column to 'source_file_name'."
            )
        return [key for key in sources if not _ORIGIN_KEY.fullmatch(key)]
    return loose if sources or any(map(_SOURCE_KEY.fullmatch, keys)) else []


def _names_media(rows: Rows, key: str) -> bool:
    cells = rows.table.column(rows.table.column_names.index(key)).drop_null()
    cells = cells.filter(pc.not_equal(cells, "")) if cells.type == pa.string() else cells
    return re.search(MEDIA_ENDING + r"\b", str(cells[:100].to_pylist())) is not None


def _number_in(key: str) -> int:
    return int(found[0]) if (found := re.search(r"(?<=_path_)\d+$", key)) else -1


def _column_parser(dataset: RawDataset, roles: dict[str, bool]) -> _Parse:
    pairing = {key: False if _REFERENCE_KEY.fullmatch(key) else None for key in roles}
    # Loose columns only add sources to rows that are samples without them.
    may_be_plain = all(
        is_target == (not _LOOSE_KEY.fullmatch(key) or bool(_MEDIA_KEY.fullmatch(key)))
        for key, is_target in roles.items()
    ) and (all(roles.values()) or not any(map(_TARGET_KEY.fullmatch, roles)))

    def parse(row: dict[str, Any]) -> Sample:
        media = [
            file._replace(is_target=is_target, is_paired=pairing[key])
            for key, is_target in roles.items()
            for file in parse_files(dataset, row[key])
        ]
        num_sources = sum(not each.is_target for each in media)
        if num_sources == len(media):
            raise BadMessages(f"the sample has no target. Name one in the column {list(roles)[-1]!r}.", media)
        if not (num_sources or may_be_plain or (_task(row) or "").startswith("t2")):
            raise BadMessages(
                f"its source is missing. Name a source in the column {next(iter(roles))!r}, or give the row "
                "the task t2i or t2v.",
                media,
            )
        return Sample(check_media([*media[:num_sources], Message(), *media[num_sources:]]))

    return parse


def _message_parser(dataset: RawDataset, key: str) -> _Parse:
    def parse(row: dict[str, Any]) -> Sample:
        files = {kind: parse_files(dataset, row.get(f"{kind}s")) for kind in ("image", "video")}
        return parse_messages(dataset, row[key], files)

    return parse


def _task(row: dict[str, Any]) -> str | None:
    return next((task_name(str(row[key])) for key in _TASK_KEYS if row.get(key) is not None), None)


def _parse_rows(table: pa.Table, parse: _Parse) -> Iterator[pa.Table]:
    schema = pa.schema(
        {
            "sample": EDITING.type,
            "first_target": pa.string(),
            "caption": pa.string(),
            "problem": pa.string(),
        }
    )

    def describe(row: dict[str, Any]) -> dict[str, Any]:
        try:
            parsed, problem = parse(row), None
        except BadMessages as error:
            parsed, problem = Sample(error.messages), str(error)
        return {
            "sample": {"task": _task(row), "messages": parsed.messages},
            "first_target": parsed.first_target,
            "caption": parsed.caption,
            "problem": problem,
        }

    for batch in table.to_batches(_ROWS_AT_ONCE):
        yield pa.Table.from_pylist(list(map(describe, batch.to_pylist())), schema)


def _find_media(dataset: RawDataset, rows: Rows, samples: pa.Array, folder: str) -> tuple[pa.Array, pa.Array]:
    """The samples with locations in place of paths, and why each row lacks a file, if it does."""
    lists = samples.field("messages")
    messages, owners = lists.flatten(), lists.value_parent_indices().to_numpy()
    is_media = messages.field("location").is_valid()
    owners = owners[is_media.to_numpy(zero_copy_only=False)]
    if not len(owners):
        return samples, pa.nulls(len(rows), pa.string())
    mentions = dataclasses.replace(rows, numbers=rows.numbers[owners])
    found = find_listed(dataset, mentions, messages.field("location").drop_null(), folder)

    reasons = combine_chunks(found.reason)
    failed_owners = pa.array(owners).filter(reasons.is_valid())
    missing = reasons.drop_null().take(pc.index_in(pa.array(np.arange(len(rows))), failed_owners))
    fields = dict(zip(MESSAGE_TYPE.names, messages.flatten(), strict=True))
    fields["location"] = pc.replace_with_mask(fields["location"], is_media, combine_chunks(found.location))
    lists = pa.ListArray.from_arrays(lists.offsets, pa.StructArray.from_arrays(fields.values(), fields))
    return pa.StructArray.from_arrays([samples.field("task"), lists], EDITING.type.names), missing
