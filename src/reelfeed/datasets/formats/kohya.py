"""kohya's sd-scripts: `10_ohwx man/*.jpg` is shown ten times an epoch, as "ohwx man" if it has no caption."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, Folder, fold
from reelfeed.datasets.records import IS_PRIOR, MAX_REPEATS, Contents, join_records, skip_where, with_columns
from reelfeed.datasets.sidecars import list_items, read_sidecars, skip_masks_beside
from reelfeed.datasets.usage import list_some

NAME = "kohya"
SUMMARY = "folders named as 10_name, whose files repeat ten times"
ORDER = 60
OPTIONS = ()

EXTENSIONS = (".caption", ".txt")

_CONCEPT = re.compile(r"0*([1-9]\d{0,5})_(.*)", re.DOTALL)
_DATED_OR_ORDERED = re.compile(r"(0\d+|\d{4,})_")  # `2024_trip` and `01_intro` count no repeats.
_REGULARISATION = {"reg", "regs", "regularization", "regularisation", "reg_images"}


def recognise(dataset: RawDataset) -> bool:
    if not dataset.is_folder:
        return False
    filled = [folder for folder in dataset.folders if folder.media]
    concepts = [folder for folder in _concept_folders(dataset) if folder.location != dataset.root]
    if any(_DATED_OR_ORDERED.match(folder.name) for folder in filled if folder.location != dataset.root):
        return False
    # One such name in a large tree is chance.
    return bool(concepts) and 4 * _count(concepts) >= _count(filled)


def warn_of_unread_concepts(dataset: RawDataset) -> None:
    """For a dataset that is read as a plain folder."""
    for folder in dataset.folders:
        if folder.media and _CONCEPT.fullmatch(folder.name) and not _DATED_OR_ORDERED.match(folder.name):
            dataset.warn(
                f"The folder name {folder.name!r} gives no repeats or caption here. "
                "If it is kohya's, pass the folder that holds it, with `layout='kohya'`."
            )
            return


def read(dataset: RawDataset) -> Contents:
    concepts = _concept_folders(dataset) if dataset.is_folder else []
    if len(concepts) > 1:
        concepts = [folder for folder in concepts if folder.location != dataset.root]
    if not concepts:
        raise BadFile(f"{dataset.location} holds no folder named as '10_name' with media in it.")
    unused = (
        "kohya reads only folders named as '10_name', with a count above 0. Move the file into one, or "
        "pass `layout='folder'` to read every file."
    )
    is_prior = [_is_prior(dataset.show(folder.location)) for folder in concepts]
    samples, priors = (
        join_records(
            _read_concept(dataset, folder)
            for folder, prior in zip(concepts, is_prior, strict=True)
            if prior == kind
        )
        for kind in (False, True)
    )
    if dataset.settings.layout is None:
        _warn_of_numbered_classes(dataset)
    return Contents(with_priors(samples, priors), unused_media_reason=unused)


def _warn_of_numbered_classes(dataset: RawDataset) -> None:
    """Repeats are chosen freely, while the numbers of classes differ and run on."""
    paths = [dataset.show(folder.location) for folder in dataset.folders[1:] if folder.media]
    names = sorted({path.rpartition("/")[2] for path in paths if not _is_prior(path)})
    numbers = [int(match[1]) for name in names if (match := re.match(r"(\d+)_", name))]
    if 1 < len(numbers) == len(set(numbers)) and (
        max(numbers) - min(numbers) < 2 * len(numbers) or {1, 2} <= set(numbers)
    ):
        dataset.warn(
            f"The folders {list_some(names)} are read as kohya's, so each number is a count of repeats. If "
            "they are numbered classes, pass `layout='folder'` to get labels. "
            "`layout='kohya'` ends this warning."
        )


def _is_prior(path: str) -> bool:
    return fold(path.partition("/")[0]) in _REGULARISATION


def _concept_folders(dataset: RawDataset) -> list[Folder]:
    """At the root, or one level down: kohya's GUI makes `img/10_name` and `reg/1_class`."""
    return [
        folder
        for folder in dataset.folders
        if folder.media and _CONCEPT.fullmatch(folder.name) and dataset.show(folder.location).count("/") < 2
    ]


def _count(folders: list[Folder]) -> int:
    return sum(len(folder.media) for folder in folders)


def _read_concept(dataset: RawDataset, folder: Folder) -> pa.Table:
    repeats, _, name = folder.name.partition("_")
    return read_concept(dataset, folder, int(repeats), name)


def read_concept(
    dataset: RawDataset, folder: Folder, repeats: int, name: str, extensions: Sequence[str] = EXTENSIONS
) -> pa.Table:
    """`name` is the caption of the files that have none."""
    records = read_sidecars(dataset, list_items(dataset, [folder]), extensions, lines="first")
    captions = records["captions"]
    return with_columns(
        records,
        captions=pc.coalesce(captions, pa.scalar([name.strip()], captions.type)),
        has_caption=captions.is_valid(),
        repeats=repeats,
    )


def with_priors(samples: pa.Table, priors: pa.Table) -> pa.Table:
    """The training images, and then the regularisation images."""
    if not len(priors):
        return samples
    priors = _balance(skip_masks_beside(priors), skip_masks_beside(samples)) if len(samples) else priors
    return join_records([samples, with_columns(priors, **{IS_PRIOR: True})])


def _balance(priors: pa.Table, samples: pa.Table) -> pa.Table:
    """kohya shows as many regularisation images as training images: it repeats them, or leaves some out."""
    num_wanted = pc.sum(samples["repeats"].filter(samples["reason"].is_null()), min_count=0).as_py()
    usable = priors["reason"].is_null().to_numpy()
    repeats = priors["repeats"].to_numpy().astype(np.int64) * usable
    is_surplus = np.cumsum(repeats) - repeats >= num_wanted
    if usable.any() and (shortfall := num_wanted - int(repeats.sum())) > 0:
        each, extra = divmod(shortfall, int(usable.sum()))
        repeats[usable] += each + (np.arange(usable.sum()) < extra)
    return skip_where(
        with_columns(priors, repeats=pa.array(np.clip(repeats, 1, MAX_REPEATS))),
        pa.array(is_surplus),
        "kohya uses no more regularisation images than training images. Nothing needs doing.",
    )
