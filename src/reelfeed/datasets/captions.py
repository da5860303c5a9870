"""The last steps for every caption: a stand-in if there is none, variants of its tags, and the trigger."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import MEDIA_ENDING
from reelfeed.datasets.records import (
    CLIP_EDITS,
    IS_PRIOR,
    RECORD_SCHEMA,
    as_lists,
    map_captions,
    with_columns,
)
from reelfeed.datasets.rows import combine_chunks, whole_characters
from reelfeed.datasets.settings import ScanSettings
from reelfeed.datasets.tags import TAG_OPTIONS, varies_tags, with_tag_variants
from reelfeed.tables import in_chunks, spill

_PLACEHOLDER = r"(?i)\[trigger\]"  # as ai-toolkit has it
_GAP = r"[^\w\p{Latin}\p{Greek}\p{Cyrillic}]"  # Scripts such as Chinese put no spaces around a word.


def finish_captions(dataset: RawDataset, records: pa.Table) -> pa.Table:
    if varies_tags(records, dataset.settings):
        dataset.notes.honoured_options.update(("keep_tags", "tag_variants"))
    records = spill(_finish(dataset.settings, chunk.combine_chunks()) for chunk in in_chunks(records))
    texts = (pc.list_flatten(own) for chunk in in_chunks(records) for own in _all_captions(chunk))
    if num_left := sum(pc.sum(pc.match_substring_regex(some, _PLACEHOLDER)).as_py() or 0 for some in texts):
        dataset.warn(
            f"Captions in which [trigger] trains as it stands: {num_left:,}. To replace it, pass your "
            "trigger word as `trigger`."
        )
    return records


def with_trigger(texts: pa.Array, settings: ScanSettings) -> pa.Array:
    """Applies `caption_prefix`, and then `trigger`."""
    prefix = whole_characters(settings.caption_prefix).strip()
    trigger = _trigger_of(settings)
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
        texts = pc.if_else(pc.or_(has_place, _has_word(texts, trigger)), texts, _put_first(trigger, texts))
    return texts


def _trigger_of(settings: ScanSettings) -> str:
    return unicodedata.normalize("NFC", whole_characters(settings.trigger)).strip()


def _word_pattern(word: str) -> str:
    return f"(^|{_GAP}){re.escape(word)}({_GAP}|$)"


def _has_word(texts: pa.Array, word: str) -> pa.Array:
    return pc.match_substring_regex(texts, _word_pattern(word))


def _holds_trigger(settings: ScanSettings, tags: pa.Array) -> pa.Array:
    """A trigger may itself be several tags."""
    found = pc.match_substring_regex(tags, _PLACEHOLDER)
    for word in filter(None, map(str.strip, _trigger_of(settings).split(","))):
        found = pc.or_(found, _has_word(tags, word))
    return found


def _put_first(word: str, texts: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.binary_join_element_wise(word, texts, " "))


def _without_placeholder(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, rf"^{_PLACEHOLDER},? *| ?{_PLACEHOLDER}", "")


def _all_captions(records: pa.Table) -> Iterator[pa.ChunkedArray]:
    yield records["captions"]
    if CLIP_EDITS.name in records.column_names:
        yield pc.struct_field(pc.list_flatten(records[CLIP_EDITS.name]), "captions")


def _finish_clip_edits(settings: ScanSettings, records: pa.Table) -> pa.Array:
    """The caption of a clip is treated as its file's would be."""
    lists = combine_chunks(records[CLIP_EDITS.name])
    edits = pa.Table.from_struct_array(lists.flatten())
    names = [name for name in (*RECORD_SCHEMA.names, IS_PRIOR, *TAG_OPTIONS) if name in records.column_names]
    owners = with_columns(
        records.select(names).take(lists.value_parent_indices()), captions=edits["captions"]
    )
    captions = pc.if_else(edits["captions"].is_valid(), _finish(settings, owners)["captions"], None)
    edits = edits.set_column(edits.column_names.index("captions"), "captions", captions)
    offsets = pc.subtract(lists.offsets, lists.offsets[0])
    return pa.ListArray.from_arrays(offsets, combine_chunks(edits.to_struct_array()), mask=lists.is_null())


def _finish(settings: ScanSettings, records: pa.Table) -> pa.Table:
    if CLIP_EDITS.name in records.column_names and records[CLIP_EDITS.name].null_count < len(records):
        records = with_columns(records, clip_edits=_finish_clip_edits(settings, records))
    captions = records["captions"]
    has_caption = pc.coalesce(records["has_caption"], captions.is_valid())
    is_prior = pa.repeat(settings.regularization, len(records))
    if IS_PRIOR in records.column_names:
        is_prior = pc.or_(is_prior, pc.fill_null(records[IS_PRIOR], False))
    if settings.default_caption is not None:  # It also replaces a folder's name, unless that names a class.
        is_class = records[IS_PRIOR].fill_null(False) if IS_PRIOR in records.column_names else False
        captions = pc.if_else(pc.or_(has_caption, is_class), captions, pa.scalar(None, captions.type))
    if captions.null_count:
        captions = pc.coalesce(captions, as_lists(_stand_ins(settings, records["path"], is_prior)))
    own = map_captions(captions, _tidy) if settings.trigger else captions  # so that the word is recognised
    if varies_tags(records, settings) and len(records):
        own = with_tag_variants(own.combine_chunks(), records, settings, partial(_holds_trigger, settings))
    records = records.drop_columns(
        [name for name in (IS_PRIOR, *TAG_OPTIONS) if name in records.column_names]
    )
    captions = map_captions(own, lambda texts: with_trigger(texts, settings))
    if pc.any(is_prior).as_py():
        captions = pc.if_else(is_prior, map_captions(own, _without_placeholder), captions)
    captions = map_captions(captions, _tidy)
    if records["reason"].null_count < len(records):
        captions = pc.if_else(records["reason"].is_null(), captions, pa.scalar([], captions.type))
    return with_columns(records, captions=captions, has_caption=has_caption)


def _stand_ins(settings: ScanSettings, paths: pa.Array, is_prior: pa.Array) -> pa.Array:
    """The captions of files that have none. An empty one later becomes the trigger alone."""
    if settings.default_caption is not None:
        return pc.if_else(is_prior, default_caption(settings, True), default_caption(settings, False))
    return pc.if_else(is_prior, _from_names(paths), "") if _trigger_of(settings) else _from_names(paths)


def default_caption(settings: ScanSettings, is_prior: bool) -> str:
    """One such as "ohwx woman" may serve all datasets, so regularisation images lose its trigger."""
    texts = pa.array([whole_characters(settings.default_caption or "").strip()])
    if is_prior and (trigger := _trigger_of(settings)):
        marked = pc.replace_substring_regex(_tidy(texts), _word_pattern(trigger), r"\1[trigger]\2")
        texts = _without_placeholder(marked)
    return str(texts[0].as_py())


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
