"""Captions in a JSON object."""

from typing import Any

from reelfeed.datasets.source import Source
from reelfeed.datasets.tables.json_rows import as_text
from reelfeed.datasets.tables.records import CAPTION_KEYS
from reelfeed.datasets.tables.rows import column_key
from reelfeed.datasets.text import BadFile


def captions_of(source: Source, value: Any, name: str) -> list[str] | None:
    """The variants under the caption's key in the JSON file `name`; None if there are none."""
    if not isinstance(value, dict):
        raise BadFile(f'{name} holds no JSON object. Write it as {{"caption": "..."}}.')
    given = source.settings.caption_column
    by_key = {column_key(key): item for key, item in value.items()}
    keys = CAPTION_KEYS if given is None else [column_key(given)]
    return as_variants(next((by_key[key] for key in keys if key in by_key), None), name)


def as_variants(value: Any, name: str) -> list[str] | None:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise BadFile(f"{name}: a caption must be text or a list of texts, not {str(value)[:80]}.")
    return [caption for item in items if (caption := (as_text(item) or "").strip())] or None
