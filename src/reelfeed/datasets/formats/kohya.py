"""kohya's sd-scripts: `10_ohwx man/*.jpg` is shown ten times an epoch, as "ohwx man" if it has no caption."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.records import join_records, skip_where, with_columns
from reelfeed.datasets.sidecars import list_items, read_sidecars
from reelfeed.datasets.source import Source
from reelfeed.datasets.text import BadFile, fold
from reelfeed.datasets.tree import Folder

_CONCEPT = re.compile(r"0*([1-9]\d{0,5})_(.*)", re.DOTALL)
_DATED_OR_ORDERED = re.compile(r"(0\d+|\d{4,})_")  # `2024_trip` and `01_intro` count no repeats.
_REGULARISATION = {"reg", "regs", "regularization", "regularisation", "reg_images"}


def recognise(source: Source) -> bool:
    if not source.is_folder:
        return False
    filled = [folder for folder in source.folders if folder.media]
    concepts = [folder for folder in _concept_folders(source) if folder.location != source.root]
    if any(_DATED_OR_ORDERED.match(folder.name) for folder in filled if folder.location != source.root):
        return False
    # One such name in a large tree is chance.
    return bool(concepts) and 4 * _count(concepts) >= _count(filled)


def warn_of_unread_concepts(source: Source) -> None:
    """For a dataset that is read as a plain folder."""
    for folder in source.folders:
        if folder.media and _CONCEPT.fullmatch(folder.name) and not _DATED_OR_ORDERED.match(folder.name):
            source.warn(
                f"The folder name {folder.name!r} gives no repeats or caption here. "
                "If it is kohya's, pass the folder that holds it, with --layout kohya."
            )
            return


def read(source: Source) -> pa.Table:
    concepts = _concept_folders(source) if source.is_folder else []
    if len(concepts) > 1:
        concepts = [folder for folder in concepts if folder.location != source.root]
    if not concepts:
        raise BadFile(f"{source.location} holds no folder named as '10_name' with media in it.")
    source.unused_media_reason = (
        "kohya reads only folders named as '10_name', with a count above 0. Move the file into one, or "
        "pass --layout folder to read every file."
    )
    is_prior = [
        fold(source.show(folder.location).partition("/")[0]) in _REGULARISATION for folder in concepts
    ]
    samples, priors = (
        join_records(
            _read_concept(source, folder)
            for folder, prior in zip(concepts, is_prior, strict=True)
            if prior == kind
        )
        for kind in (False, True)
    )
    return join_records([samples, _balance(priors, samples) if len(samples) and len(priors) else priors])


def _concept_folders(source: Source) -> list[Folder]:
    """At the root, or one level down: kohya's GUI makes `img/10_name` and `reg/1_class`."""
    return [
        folder
        for folder in source.folders
        if folder.media and _CONCEPT.fullmatch(folder.name) and source.show(folder.location).count("/") < 2
    ]


def _count(folders: list[Folder]) -> int:
    return sum(len(folder.media) for folder in folders)


def _read_concept(source: Source, folder: Folder) -> pa.Table:
    repeats, _, name = folder.name.partition("_")
    records = read_sidecars(source, list_items(source, [folder]), (".caption", ".txt"), lines="first")
    captions = records["captions"]
    return with_columns(
        records,
        captions=pc.coalesce(captions, pa.scalar([name.strip()], captions.type)),
        has_caption=captions.is_valid(),
        repeats=int(repeats),
    )


def _balance(priors: pa.Table, samples: pa.Table) -> pa.Table:
    """kohya shows as many regularisation images as training images: it repeats them, or leaves some out."""
    num_wanted = pc.sum(samples["repeats"].filter(samples["reason"].is_null()), min_count=0).as_py()
    usable = priors["reason"].is_null().to_numpy()
    repeats = priors["repeats"].to_numpy() * usable
    is_surplus = np.cumsum(repeats) - repeats >= num_wanted
    if usable.any() and (shortfall := num_wanted - int(repeats.sum())) > 0:
        each, extra = divmod(shortfall, int(usable.sum()))
        repeats[usable] += each + (np.arange(usable.sum()) < extra)
    return skip_where(
        with_columns(priors, repeats=pa.array(np.maximum(repeats, 1))),
        pa.array(is_surplus),
        "kohya uses no more regularisation images than training images. Nothing needs doing.",
    )
