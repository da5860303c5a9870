"""A sample's messages as people write them in JSON: flat, in Bernini's spelling, or as a chat."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from reelfeed.datasets.captions import with_trigger
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, parse_json
from reelfeed.datasets.rows import whole_characters
from reelfeed.datasets.settings import ScanSettings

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
_ANCHORS = {"left": 0.0, "center": 0.5, "right": 1.0}
MAX_MEDIA = 64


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


def parse_files(dataset: RawDataset, cell: Any) -> list[Message]:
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
