"""The options of `scan`."""

import dataclasses
from typing import Literal

import webencodings

from reelfeed.errors import SettingsError
from reelfeed.settings import Settings, setting

LayoutName = Literal[
    "folder",
    "huggingface",
    "table",
    "label-list",
    "imagenet",
    "mini-imagenet",
    "kohya",
    "musubi",
    "diffusion-pipe",
    "finetrainers",
    "nemo",
    "webdataset",
    "bernini",
]
CaptionLines = Literal["whole", "first", "variants"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScanSettings(Settings):
    """How a dataset is found, read and probed."""

    layout: LayoutName | None = setting(
        None, "How the dataset is laid out. Default: recognise it.", resume="data"
    )
    encoding: str = setting("utf-8", "Encoding of text files that have no byte-order mark.", resume="data")
    split: str | None = setting(
        None, "The split to read, or 'all'. Default: train, if there are splits.", resume="data"
    )
    caption_prefix: str = setting("", "Text put before every caption, such as a trigger word.", resume="data")
    caption_extension: str | None = setting(
        None, "Extension of caption files. Default: .txt or .caption.", resume="data"
    )
    caption_lines: CaptionLines | None = setting(
        None,
        "What a caption file of several lines means: one caption, its first line only, or one variant "
        "per line. Default: what the layout's own tool does.",
        resume="data",
    )
    caption_column: str | None = setting(
        None, "The table column or JSON key that holds captions.", resume="data"
    )
    path_column: str | None = setting(None, "The table column that names the media files.", resume="data")
    where: str | None = setting(
        None, "Keep the table rows that pass this test, such as 'score > 5'.", resume="data"
    )
    media_root: str | None = setting(
        None, "Folder that listed paths start from. Default: the list's own.", resume="data", is_path=True
    )
    subset_file: str | None = setting(
        None, "A list of the file names to keep, one per line.", resume="data", is_path=True
    )
    frame_folders: bool = setting(False, "Read each folder of numbered images as one video.", resume="data")
    masks: str | None = setting(
        None, "Folder of loss masks, named as their media. White trains.", resume="data", is_path=True
    )
    control: str | None = setting(
        None, "Folder of source media for editing, named as their targets.", resume="data", is_path=True
    )
    verify: bool = setting(
        False, "Decode every frame, to find damage that a probe cannot see.", resume="launch"
    )
    scan_workers: int | None = setting(
        None, "Processes that probe files. Default: one per core.", resume="launch", minimum=1
    )
    time_limit_seconds: float = setting(
        120.0, "Time after which work on one file is given up.", resume="launch", above=0
    )

    @property
    def asks_for_columns(self) -> bool:
        return bool(self.where or self.path_column or self.caption_column)

    def __post_init__(self) -> None:
        super().__post_init__()
        if webencodings.lookup(self.encoding) is None:
            raise SettingsError(
                f"encoding cannot be {self.encoding!r}. Use a name that web browsers know, such as "
                "windows-1252, windows-1251, gbk, big5, shift_jis, euc-kr or utf-16le."
            )
