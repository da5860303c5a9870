"""finetrainers and CogVideoX: line n of `prompts.txt` is the caption of line n of `videos.txt`."""

import numpy as np
import pyarrow as pa

from reelfeed.datasets.columns import TableReader
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, numbered_lines
from reelfeed.datasets.records import Contents
from reelfeed.datasets.rows import Rows
from reelfeed.datasets.sidecars import caption_extensions, find_sidecars, list_items

NAME = "finetrainers"
SUMMARY = "a videos.txt beside a prompts.txt"
ORDER = 50
OPTIONS = ("frame_folders",)

_PATH_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
_PROMPT_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")


def recognise(dataset: RawDataset) -> bool:
    if not dataset.is_folder:
        return dataset.show(dataset.location).lower() in _PATH_LISTS and bool(
            dataset.top.find(*_PROMPT_LISTS)
        )
    paths = dataset.top.find(*_PATH_LISTS)
    if paths is None or dataset.top.find(*_PROMPT_LISTS) is None:
        return False
    # `video.txt` may be the caption of `video.mp4`.
    return paths not in find_sidecars(list_items(dataset, [dataset.top]), caption_extensions(dataset))


def read(dataset: RawDataset) -> Contents:
    paths_file = dataset.top.find(*_PATH_LISTS) if dataset.is_folder else dataset.location
    prompts_file = dataset.top.find(*_PROMPT_LISTS)
    if paths_file is None or prompts_file is None:
        raise BadFile(f"{dataset.root} needs both a videos.txt and a prompts.txt.")
    name, prompts_name = dataset.show(paths_file), dataset.show(prompts_file)
    paths = dict(numbered_lines(dataset.read_text(paths_file)))
    prompts = dict(numbered_lines(dataset.read_text(prompts_file)))

    if len(prompts) == len(paths):
        # Blank lines may space a whole list out. One among the prompts alone may also stand for a prompt.
        if len(set(np.diff(list(prompts)))) > 1 and np.ptp(np.subtract(list(prompts), list(paths))):
            dataset.warn(
                f"{prompts_name} has blank lines where {name} has none. They are passed over, so check that "
                "each prompt still belongs to its file."
            )
        captions: list[str | None] = list(prompts.values())
    elif prompts and prompts.keys() < paths.keys() and max(prompts) == max(paths):
        captions = [prompts.get(line) for line in paths]  # A blank line holds the place of a prompt.
    else:
        raise BadFile(
            f"{name} lists {len(paths)} files, but {prompts_name} has {len(prompts)} prompts, so they "
            "cannot be paired. Give each file exactly one line; a prompt cannot span lines."
        )
    unused = f"{name} does not list it. Add it there, with a line in {prompts_name}."
    table = pa.table(
        {"path": pa.array(paths.values(), pa.string()), "caption": pa.array(captions, pa.string())}
    )
    reader = TableReader(dataset)
    reader.add(Rows(name, table, np.array(list(paths), np.int64)), dataset.root)
    return reader.contents(unused_media_reason=unused)
