"""The last steps for every caption: one from the file's name if there is none, and the trigger word."""

import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import MEDIA_ENDING
from reelfeed.datasets.records import IS_PRIOR, as_lists, map_captions, with_columns
from reelfeed.datasets.rows import whole_characters
from reelfeed.datasets.settings import ScanSettings
from reelfeed.tables import in_chunks, spill

_PLACEHOLDER = r"(?i)\[trigger\]"  # as ai-toolkit has it
_GAP = r"[^\w\p{Latin}\p{Greek}\p{Cyrillic}]"  # Scripts such as Chinese put no spaces around a word.


def finish_captions(dataset: RawDataset, records: pa.Table) -> pa.Table:
    records = spill(_finish(dataset.settings, chunk.combine_chunks()) for chunk in in_chunks(records))
    texts = (pc.list_flatten(chunk["captions"]) for chunk in in_chunks(records))
    if num_left := sum(pc.sum(pc.match_substring_regex(some, _PLACEHOLDER)).as_py() or 0 for some in texts):
        dataset.warn(
            f"Captions in which [trigger] trains as it stands: {num_left:,}. To replace it, pass your "
            "trigger word as `trigger`."
        )
    return records


def with_trigger(texts: pa.Array, settings: ScanSettings) -> pa.Array:
    """Applies `caption_prefix`, and then `trigger`."""
    prefix = whole_characters(settings.caption_prefix).strip()
    trigger = unicodedata.normalize("NFC", whole_characters(settings.trigger)).strip()
    if not (prefix or trigger):
        return texts
    has_place = pc.match_substring_regex(texts, _PLACEHOLDER)
    if prefix:
        texts = (
            _put_first(prefix, texts) if trigger else pc.if_else(has_place, texts, _put_first(prefix, texts))
        )
    texts = pc.replace_substring_regex(
        texts, _PLACEHOLDER, (trigger or prefix.rstrip(",")).replace("\\", r"\\")
    )
    if trigger:
        has_word = pc.match_substring_regex(texts, f"(^|{_GAP}){re.escape(trigger)}({_GAP}|$)")
        texts = pc.if_else(pc.or_(has_place, has_word), texts, _put_first(trigger, texts))
    return texts


def _put_first(word: str, texts: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.binary_join_element_wise(word, texts, " "))


def _without_placeholder(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, rf"^{_PLACEHOLDER},? *| ?{_PLACEHOLDER}", "")


def _finish(settings: ScanSettings, records: pa.Table) -> pa.Table:
    captions = records["captions"]
    has_caption = pc.coalesce(records["has_caption"], captions.is_valid())
    if captions.null_count:
        captions = pc.coalesce(captions, as_lists(_from_names(records["path"])))
    own = map_captions(captions, _tidy) if settings.trigger else captions  # so that the word is recognised
    captions = map_captions(own, lambda texts: with_trigger(texts, settings))
    if IS_PRIOR in records.column_names:
        is_prior, records = pc.fill_null(records[IS_PRIOR], False), records.drop_columns(IS_PRIOR)
        captions = pc.if_else(is_prior, map_captions(own, _without_placeholder), captions)
    captions = map_captions(captions, _tidy)
    if records["reason"].null_count < len(records):
        captions = pc.if_else(records["reason"].is_null(), captions, pa.scalar([], captions.type))
    return with_columns(records, captions=captions, has_caption=has_caption)


def _from_names(paths: pa.Array) -> pa.Array:
    """`clips/red_car.mp4` gives `red car`."""
    stems = pc.replace_substring_regex(
        pc.replace_substring_regex(paths, "(?s)^.*/", ""), MEDIA_ENDING + "$", ""
    )
    return pc.utf8_trim_whitespace(pc.replace_substring(stems, "_", " "))


def _tidy(texts: pa.Array) -> pa.Array:
    """Removes what an editor adds unseen, so that captions which look the same are the same."""
    is_odd = pc.match_substring_regex(texts, "[^ -~]")
    odd = pc.replace_substring(pc.utf8_normalize(texts.filter(is_odd), "NFC"), "\u00a0", " ")
    odd = pc.replace_substring_regex(odd, r"(?m)[ \t\r\x00]+$|\x{feff}", "")
    return pc.replace_with_mask(texts, is_odd, odd)
