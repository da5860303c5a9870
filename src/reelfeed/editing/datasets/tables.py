"""Tables whose rows hold a list of messages, or name several media in columns of their own.

Messages are read as people write them in JSON: flat, in Bernini's spelling, or as the turns of a chat.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.captions import with_trigger
from reelfeed.datasets.columns import PAIRED_SOURCE_WORDS, REFERENCE_WORDS, SOURCE_WORDS, TARGET_WORDS
from reelfeed.datasets.dataset import ParsedRows, RawDataset, RowParser
from reelfeed.datasets.files import MEDIA_ENDING, BadFile, parse_json
from reelfeed.datasets.listed import find_listed
from reelfeed.datasets.rows import Rows, combine_chunks, read_lists, trimmed, whole_characters
from reelfeed.datasets.settings import ScanSettings
from reelfeed.datasets.tables import path_keys

MESSAGE_TYPE = pa.struct(
    {"text": pa.string(), "location": pa.string(), "is_target": pa.bool_(), "is_paired": pa.bool_()}
    | {"seconds": pa.float64(), "anchor": pa.float64()}
)
EDITING = pa.field("editing", pa.struct({"task": pa.string(), "messages": pa.list_(MESSAGE_TYPE)}))

_PATH_KEYS = ("path", "image", "video", "file_name", "image_path", "video_path", "url")
# The list in which a media item that names no file finds one.
_LISTS = {
    "image": "image",
    "image_gen": "image",
    "video": "video",
    "video_gen": "video",
    "frame_gen": "video",
}
_ROLES = {"user": False, "source": False, "reference": False, "assistant": True, "target": True}
_FLAGS = {"0": False, "false": False, "1": True, "true": True}
MAX_MEDIA = 64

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
_ANCHORS = {"left": 0.0, "center": 0.5, "right": 1.0}
_ROWS_AT_ONCE = 8192


class BadMessages(ValueError):
    """One sample cannot be read. The text gives the cause and the remedy, and the caller adds the place."""

    def __init__(self, text: str, messages: Sequence["Message"] = ()) -> None:
        super().__init__(text)
        self.messages = list(messages)  # If they could be read, their files share the sample's status.


class Message(NamedTuple):
    """A text, an image or video, or, with neither, the place of the sample's caption."""

    text: str | None = None
    location: str | None = None
    is_target: bool = False
    is_paired: bool | None = None  # None: if it has the first target's kind and aspect
    seconds: float | None = None  # how much of a video is used, if not all
    anchor: float | None = None  # where that part lies: 0 at the video's start, and 1 at its end


class Sample(NamedTuple):
    messages: list[Message]
    caption: str | None = None

    @property
    def first_target(self) -> str | None:
        return next((each.location for each in self.messages if each.is_target and each.location), None)


def parse_messages(
    dataset: RawDataset, written: Any, files: Mapping[str, Sequence[Message]], read_paths: bool = True
) -> Sample:
    """`files` has the "image" and "video" lists, from which media that name no file take theirs in order."""
    messages: list[Message] = []
    prompts: list[int] = []
    num_taken = dict.fromkeys(files, 0)
    for fields in _flatten(written):
        item = dataset.fields(fields, "A message")
        kind = _type_of(item)
        is_target = _is_target(item, kind)
        if kind in _LISTS:
            path = next((item[key] for key in _PATH_KEYS if key in item and read_paths), None)
            if path is None:
                listed, place = files[_LISTS[kind]], num_taken[_LISTS[kind]]
                file = listed[place] if place < len(listed) else Message(None, "?")
                num_taken[_LISTS[kind]] += 1
            else:
                file = _file(_text(path, "a path"), item)
            is_paired = False if item.get("role") == "reference" else _flag(item, "paired")
            messages.append(file._replace(is_target=is_target, is_paired=is_paired))
        elif kind != "special_token":
            if kind == "text" and not is_target:
                prompts.append(len(messages))
            messages.append(Message(_text(item.get("text"), "'text'"), None, is_target and kind == "text"))

    for kind, count in num_taken.items():
        if count != len(files[kind]) and any(num_taken.values()):
            raise BadMessages(
                f"its counts do not match: the messages need {count} of the row's {kind}s, and it has "
                f"{len(files[kind])}. {'Give each message a path' if read_paths else 'Encode the row again'}."
            )
    return _with_caption(check_media(messages), prompts, dataset.settings)


def check_media(messages: list[Message]) -> list[Message]:
    media = [message for message in messages if message.location is not None]
    if not all(message.location for message in media):
        raise BadMessages("the path of an image or video is blank. Fill it in, or remove the message.")
    if not any(message.is_target for message in media):
        raise BadMessages(
            'the sample has no target. Mark the image or video to be made with "role": "target".', messages
        )
    if len(media) > MAX_MEDIA:
        raise BadMessages(f"the sample has {len(media)} media, and the limit is {MAX_MEDIA}. Split it up.")
    return messages


def task_name(written: str | None) -> str | None:
    """Bernini names a sample's origin `task$dataset`."""
    return (written or "").partition("$")[0].strip().lower() or None


def _with_caption(messages: list[Message], prompts: list[int], settings: ScanSettings) -> Sample:
    """The denoiser's caption joins the prompts. A lone prompt gives way to it, prefix and all."""
    caption = " ".join(str(messages[place].text).strip() for place in prompts).strip()
    if not prompts:
        messages.insert(next(place for place, each in enumerate(messages) if each.is_target), Message())
    elif len(prompts) == 1:
        messages[prompts[0]] = Message()
    elif settings.caption_prefix or settings.trigger:
        # The prompts count as one caption, so they are joined by a character that no text holds.
        joined = "".join(str(messages[place].text).replace("\0", "") + "\0" for place in prompts)
        texts = with_trigger(pa.array([joined]), settings)[0].as_py().split("\0")
        for place, text in zip(prompts, texts, strict=False):
            messages[place] = Message(text)
    return Sample(messages, caption or None)


def _flatten(written: Any) -> Iterator[dict[str, Any]]:
    """Each message, without the keys that are null. The parts of a turn inherit its role."""
    items = _parsed(written)
    if not isinstance(items, list):
        raise BadMessages('its messages are not a list. Write them as [{"type": "text", "text": ...}, ...].')
    for item in map(_fields, items):
        content = item.pop("content", None)
        if content is None:
            yield item
            continue
        for part in content if isinstance(content, list) else [content]:
            yield item | ({"text": part} if isinstance(part, str) else _fields(part))


def _fields(item: Any) -> dict[str, Any]:
    item = _parsed(item)
    if not isinstance(item, dict):
        raise BadMessages(f'the message {item!r:.60} is not an object such as {{"type": "text", ...}}.')
    fields = {key.strip().lower(): value for key, value in item.items() if value is not None}
    return fields | {key: str(fields[key]).strip().lower() for key in ("type", "role") if key in fields}


def _parsed(value: Any) -> Any:
    """Tables hold lists of unlike objects as JSON text."""
    try:
        return parse_json(value, "") if isinstance(value, str) else value
    except BadFile:
        raise BadMessages(f"{value!r:.60} is not JSON. Write each message as an object.") from None


def _type_of(item: Mapping[str, Any]) -> str:
    implied = "text" if "text" in item else "image" if any(key in item for key in _PATH_KEYS) else None
    kind = item.get("type", implied)
    if kind not in (*_LISTS, "text", "cot_text", "special_token"):
        raise BadMessages(f"a message has the type {kind!r}. Choose from: text, image, video.")
    return str(kind)


def _is_target(item: Mapping[str, Any], kind: str) -> bool:
    if item.get("role", "user") not in _ROLES:
        raise BadMessages(f"a message has the role {item['role']!r}. Choose from: {', '.join(_ROLES)}.")
    marks = (_flag(item, "has_loss"), _flag(item, "target"), _ROLES.get(item.get("role", "")))
    return next((mark for mark in marks if mark is not None), kind.endswith("_gen"))


def _flag(item: Mapping[str, Any], key: str) -> bool | None:
    if key not in item:
        return None
    if (flag := _FLAGS.get(str(item[key]).strip().lower().removesuffix(".0"))) is None:
        raise BadMessages(f"{key!r} is {item[key]!r:.60} in a message. Write true or false.")
    return flag


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadMessages(f"a message has {value!r:.60} as {what}. Write text in quotes there.")
    return whole_characters(value)


def _file(path: str, item: Mapping[str, Any]) -> Message:
    """Bernini uses `duration` seconds of a video, from where `crop_method` says."""
    method = str(item.get("crop_method", "left")).strip().lower()
    if "duration" not in item:
        return Message(None, path.strip())
    try:
        seconds = float(item["duration"])
    except (TypeError, ValueError, OverflowError):
        seconds = 0
    if seconds <= 0 or method not in _ANCHORS:
        raise BadMessages(
            f"{path} has the duration {item['duration']!r:.60} and the crop_method {method!r:.60}. "
            f"Give seconds above 0, and one of: {', '.join(_ANCHORS)}."
        )
    # pandas writes a missing number as NaN.
    return Message(
        None, path.strip(), seconds=None if math.isnan(seconds) else seconds, anchor=_ANCHORS[method]
    )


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
            for file in _files(dataset, row[key])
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
        files = {kind: _files(dataset, row.get(f"{kind}s")) for kind in ("image", "video")}
        return parse_messages(dataset, row[key], files)

    return parse


def _files(dataset: RawDataset, cell: Any) -> list[Message]:
    """A cell holds a path, a list of paths, or, as in Bernini's lists, objects with a path in them."""
    files = []
    for item in cell if isinstance(cell, list) else [cell]:
        fields: Mapping[str, Any] = {"path": item}
        # A table holds unlike objects as JSON text.
        if isinstance(item, dict) or str(item).startswith('{"'):
            fields = dataset.fields(_fields(item), "A file")
        path = next((fields[key] for key in fields if key.endswith("path")), None)
        if path is not None and str(path).strip():
            files.append(_file(whole_characters(str(path)), fields))
    return files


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
