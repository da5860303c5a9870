"""From what the user names as the dataset to its listing, in which every file has a status."""

import dataclasses
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.datasets.captions import finish_captions
from reelfeed.datasets.choosing import choose_by_values, warn_of_untested_captions
from reelfeed.datasets.dataset import Notes, RawDataset, RowParser, absolute
from reelfeed.datasets.edited import apply_edits, set_edits_aside
from reelfeed.datasets.excluding import match_any, why_excluded
from reelfeed.datasets.files import SPECIAL_FILE, BadFile, extension, is_media, is_special, stem
from reelfeed.datasets.listed import FOLDERS, fold_all, text_column, without
from reelfeed.datasets.lookups import is_in
from reelfeed.datasets.records import (
    Contents,
    Listing,
    join_records,
    make_records,
    skip_where,
)
from reelfeed.datasets.registry import find_formats
from reelfeed.datasets.rows import split_lines
from reelfeed.datasets.settings import ScanSettings
from reelfeed.datasets.sidecars import (
    attach_all_masks,
    caption_extensions,
    find_mask_folder,
    skip_masks_beside,
    unlisted_masks,
    without_extension,
)
from reelfeed.datasets.splits import warn_of_own_classes
from reelfeed.datasets.tables import TABLE_EXTENSIONS, column_keys, path_keys
from reelfeed.datasets.tar_lists import common_folder, expand_all, read_tar_list, without_repeats
from reelfeed.datasets.trusting import warn_if_absent
from reelfeed.datasets.usage import list_some
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.workers import Ranks

_log = logging.getLogger(__name__)

_FORMAT_OPTIONS = ("path_column", "caption_column", "split", "frame_folders", "trust_table")
# These have an effect, or are refused, whatever the dataset holds.
_GENERAL_OPTIONS = (
    *("layout", "caption_prefix", "trigger", "subset_file", "masks", "control"),
    *("regularization", "default_caption", "shuffle_tags", "tag_dropout", "edits"),
    *("where", "exclude", "columns", "verify", "scan_workers", "time_limit_seconds"),
)
_TARS = "webdataset"
_NO_PATTERN = " A pattern can only name tars, and with braces, as shard-{000..099}.tar does."
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_EXTENSIONS = (*TABLE_EXTENSIONS, ".txt", ".toml", ".tar", ".npy")

_DESCRIPTIONS = (".csv", ".tsv", ".jsonl", ".parquet", ".toml")
_DATASET_FILES = (*_DESCRIPTIONS, ".npy", ".tar")
_ARCHIVES = (".zip", ".7z", ".rar", ".gz", ".tgz", ".bz2", ".xz", ".zst")


def open_dataset(
    data: str, settings: ScanSettings, row_parser: RowParser, ranks: Ranks | None = None
) -> RawDataset:
    """Finds a folder, a file, a pattern of tars, a URL of any of these, or a hub dataset."""
    if storage.is_pattern(data) and not os.path.isdir(data):
        tars = expand_all([data] if os.path.exists(data) else storage.split_patterns(data))
        dataset = RawDataset(storage.abridged(data), "", settings, row_parser)
    else:
        dataset = _find(data, settings, row_parser)
        tars = read_tar_list(dataset) if settings.layout in (None, _TARS) else []
    if tars:
        dataset = dataclasses.replace(dataset, root=common_folder(tars))
        dataset = dataclasses.replace(dataset, tars=without_repeats(dataset, tars))
    companions = (find_mask_folder(dataset), settings.control and absolute(settings.control))
    return dataclasses.replace(dataset, ranks=ranks, companions=tuple(filter(None, companions)))


def _find(data: str, settings: ScanSettings, row_parser: RowParser) -> RawDataset:
    # Where the folder `owner` exists, `owner/name` is more likely a mistyped path.
    is_hub_id = _may_be_hub_id(data) and not os.path.exists(data.partition("/")[0])
    location = absolute(_download(data) if is_hub_id else data)
    is_folder = bool(data) and storage.is_folder(location)
    if not (is_folder or (data and storage.exists(location))):
        hub = f" If it is a Hugging Face dataset, pass hf://datasets/{data}." if _may_be_hub_id(data) else ""
        pattern = _NO_PATTERN * any(mark in data for mark in ("{", "*", "pipe:"))
        raise ReelfeedError(f"There is no file or folder {data!r}. Check the path.{hub}{pattern}")
    if is_special(location):
        raise ReelfeedError(f"{data}: {SPECIAL_FILE}")
    root = location if is_folder else location.rpartition("/")[0]
    dataset = RawDataset(location, root, settings, row_parser, is_confined=_is_from_hub(location + "/"))
    set_edits_aside(dataset)
    return dataset


def read_dataset(dataset: RawDataset) -> Listing:
    """The records that the dataset's format gives, with the subset, the edits and the masks applied."""
    settings = dataset.settings
    if dataset.tars and settings.layout not in (None, _TARS):
        raise SettingsError(f"{dataset.location} names tars, whose format is {_TARS}. Leave `layout` out.")
    try:
        name = _TARS if dataset.tars else settings.layout or _recognise(dataset.peek)
        _require_options(name, settings)
        contents: Contents = find_formats()[name].read(dataset)
    except BadFile as error:
        if dataset.is_folder and settings.layout is None:
            plain = "kohya" if find_formats()["kohya"].recognise(dataset) else "folder"
            raise BadFile(f"{error} To read the folder without it, pass `layout='{plain}'`.") from error
        raise
    records = contents.records
    passed_over = (
        (folder, *entry) for folder in dataset.tree.listed() for entry in folder.passed_over.items()
    )
    # A table may name a pipe.
    if special := [folder.locate(name) for folder, name, reason in passed_over if reason == SPECIAL_FILE]:
        records = skip_where(records, pc.is_in(records["location"], pa.array(special)), SPECIAL_FILE)
    records = skip_masks_beside(join_records([records, unlisted_masks(dataset, records)]))
    warn_of_own_classes(dataset, contents.label_names)
    if settings.trust_table:
        warn_if_absent(dataset, records)
    if settings.subset_file is not None:
        records = _keep_subset(dataset, records, settings.subset_file)
    edited = apply_edits(dataset, records)
    warn_of_untested_captions(settings.where, records, edited)
    records = choose_by_values(dataset, attach_all_masks(dataset, edited))
    contents = dataclasses.replace(contents, records=records, label_names=tuple(contents.label_names))
    return Listing(**vars(contents), layout=name, root=dataset.root)


def finish_listing(dataset: RawDataset, listing: Listing) -> Listing:
    """Adds a record for each file that was not used, completes the captions, and collects the warnings."""
    records = join_records([listing.records, _list_unused(dataset, listing)])
    if patterns := dataset.settings.exclude:
        records = _exclude(dataset, records, patterns)
    return dataclasses.replace(
        listing,
        records=finish_captions(dataset, records),
        warnings=(*dataset.notes.warnings, *dataset.notes.usage.warnings(), *_idle_options(dataset)),
    )


def _exclude(dataset: RawDataset, records: pa.Table, patterns: Sequence[str]) -> pa.Table:
    for pattern in patterns:
        is_named, unmatched = match_any(records["path"], [pattern], dataset.root)
        records = skip_where(records, pa.array(is_named), why_excluded(pattern))
        if unmatched:
            dataset.warn(
                f"No path fits the pattern {pattern!r} of `exclude`. Paths start from {dataset.root or '/'}."
            )
    return records


def _idle_options(dataset: RawDataset) -> list[str]:
    idle = [
        f"`{field.name}`"
        for field in dataclasses.fields(dataset.settings)
        if getattr(dataset.settings, field.name) != field.default
        and field.name not in {*_GENERAL_OPTIONS, *dataset.notes.honoured_options}
    ]
    return [f"These options find nothing to act on in this dataset: {', '.join(idle)}."] if idle else []


def _recognise(dataset: RawDataset) -> str:
    for name, candidate in find_formats().items():
        if candidate.recognise(dataset):
            return name
    if extension(dataset.location) == ".toml":
        raise BadFile(
            f"{dataset.location} has neither [[datasets]] (musubi-tuner) nor [[directory]] (diffusion-pipe). "
            "Pass the dataset's TOML, not the training's."
        )
    raise BadFile(
        f"{dataset.location} is no kind of dataset that reelfeed reads. Pass a folder, an image or video, or "
        "a .csv, .tsv, .jsonl, .json, .parquet, .txt, .npy, .toml or .tar file. Unpack a compressed archive "
        "first, and save a spreadsheet as CSV."
    )


def _require_options(name: str, settings: ScanSettings) -> None:
    """An option that only some formats honour is refused by the others, which would ignore it."""
    formats = find_formats()
    for option in _FORMAT_OPTIONS:
        if getattr(settings, option) and option not in formats[name].OPTIONS:
            able = ", ".join(other for other, each in formats.items() if option in each.OPTIONS)
            raise SettingsError(
                f"`{option}` has no meaning in this dataset's format, {name}. Leave it out, or set `layout` "
                f"to one of: {able}."
            )


def _may_be_hub_id(data: str) -> bool:
    return bool(_HUB_ID.fullmatch(data)) and not is_media(data) and extension(data) not in _FILE_EXTENSIONS


def _is_from_hub(location: str) -> bool:
    """Whether a location is on the hub, or in the folder that the hub's client downloads to."""
    return location.startswith("hf://") or re.search(r"/datasets--[^/]+/snapshots/", location) is not None


def _download(dataset_id: str) -> str:
    """The local folder of a dataset. What is there already is not fetched again."""
    import huggingface_hub

    _log.warning("There is no file or folder %r, so it is taken for a Hugging Face dataset.", dataset_id)
    try:
        return str(huggingface_hub.snapshot_download(dataset_id, repo_type="dataset"))
    except Exception as error:  # The client's errors, and its HTTP library's, share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise ReelfeedError(
            f"There is no file or folder {dataset_id!r}, and the Hugging Face hub gave no dataset of that "
            f"name ({cause}). Check the spelling and the network; a private or gated dataset needs "
            "`hf auth login`."
        ) from error


def _keep_subset(dataset: RawDataset, records: pa.Table, subset_file: str) -> pa.Table:
    """Keeps the files that a list names, each by its name or its path in the dataset."""
    location = absolute(subset_file)
    name = dataset.show(location)
    lines, blank = split_lines(dataset.read_text(location))
    lines = pc.replace_substring(pc.utf8_trim_whitespace(lines.cast(pa.string())), "\\", "/")
    wanted = fold_all(lines)
    paths = fold_all(records["path"])
    names = without(FOLDERS, paths)

    left_out = pc.invert(pc.or_(is_in(names, wanted), is_in(paths, wanted)))
    absent = pc.indices_nonzero(pc.invert(pc.or_(pc.or_(is_in(wanted, names), is_in(wanted, paths)), blank)))
    reasons = [
        f"{name}, line {index + 1}: the dataset has no such file. Mend the name, or check `split`."
        for index in absent.to_pylist()
    ]
    missing = make_records(lines.take(absent), location=lines.take(absent), reason=reasons)
    return join_records([skip_where(records, left_out, f"Left out, as {name} does not name it."), missing])


def _list_unused(dataset: RawDataset, listing: Listing) -> pa.Table:
    records = listing.records
    searched = [*(dataset.tree.walk(dataset.root) if dataset.is_folder else []), *listing.searched]
    folders = list({folder.location: folder for folder in searched}.values())
    taken = pa.chunked_array(
        [*records["location"].chunks, *records["mask_location"].chunks, list(dataset.notes.used)], pa.string()
    )
    is_taken = is_in(pa.array([folder.location for folder in folders], pa.string()), taken).to_pylist()
    folders = [folder for folder, whole in zip(folders, is_taken, strict=True) if not whole]
    files = text_column(folder.locate(name) for folder in folders for name in folder.files)

    unused = files.filter(pc.invert(is_in(files, taken))).to_pylist()
    _warn_of_other_readings(dataset, listing, unused)
    reasons = {location: _why_unused(dataset, listing, location) for location in unused}
    for folder in folders:
        reasons.update({folder.locate(name): reason for name, reason in folder.passed_over.items()})
        if folder.error:
            reasons[folder.location] = folder.error
    named = is_in(pa.array(list(reasons), pa.string()), records["location"]).to_pylist()
    locations = sorted(
        location for location, has_record in zip(reasons, named, strict=True) if not has_record
    )
    return dataset.records(locations, reason=[reasons[location] for location in locations])


def _warn_of_other_readings(dataset: RawDataset, listing: Listing, unused: list[str]) -> None:
    """A table, config or caption file that is left over means that another format might fit too."""
    if dataset.settings.layout is not None:
        return
    unused = [location for location in unused if location not in dataset.notes.reasons]
    rivals = [each for each in unused if extension(each) in _DESCRIPTIONS and _lists_media(dataset, each)]
    endings = caption_extensions(dataset)
    if texts := [location for location in unused if extension(location) in (*endings, ".json")]:
        media = without_extension(listing.records["location"].filter(listing.records["reason"].is_null()))
        rivals += pa.array(texts).filter(is_in(without_extension(pa.array(texts)), media)).to_pylist()
    by_remedy = defaultdict(list)
    for each in rivals:
        is_second = extension(each) in endings and any(
            stem(each) + end in dataset.notes.used for end in endings
        )
        by_remedy["caption_extension" if is_second else "layout"].append(dataset.show(each))
    for option, names in by_remedy.items():
        dataset.warn(
            f"The dataset is read in the format {listing.layout}, so captions or settings in these files are "
            f"not: {list_some(names, 3)}. To use them, set `{option}`."
        )


def _lists_media(dataset: RawDataset, location: str) -> bool:
    """Whether a table or TOML file describes a dataset, as a log of losses does not."""
    alone = dataclasses.replace(dataset, location=location, notes=Notes())
    try:
        if extension(location) == ".toml":
            return bool(_recognise(alone))
        keys = column_keys(alone, location)
    except BadFile:
        return False
    return any(key in keys for key in path_keys(dataset)) or dataset.row_parser.recognise(keys)


def _why_unused(dataset: RawDataset, listing: Listing, location: str) -> str:
    ending = extension(location)
    if location in dataset.notes.reasons:
        return dataset.notes.reasons[location]
    if is_media(location):
        return listing.unused_media_reason
    if ending in caption_extensions(dataset):
        return (
            "A text file that no media file takes its caption from. If it is a caption, name it as its "
            "media; if a table or metadata file gives the captions instead, `layout='folder'` reads it."
        )
    if ending in _DATASET_FILES:
        return "Not read, as the dataset has another format. To read what this file holds, pass it as DATA."
    if ending == ".json":
        return "Not read. If it holds a caption, pass `layout='nemo'`, and its key as `caption_column`."
    if ending in _ARCHIVES:
        return "A compressed archive. Unpack it to use the media inside."
    kind = f"{ending} is not" if ending else "A file with no extension is not"
    return f"{kind} a type of image or video that reelfeed reads. If it is one, convert or rename it."
