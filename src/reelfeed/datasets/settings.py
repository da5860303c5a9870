"""The options of `scan`."""

import dataclasses
from typing import Any, Literal

import webencodings

from reelfeed.datasets.registry import find_formats
from reelfeed.errors import SettingsError
from reelfeed.settings import MOST_WORKERS, Need, Settings, setting

FOOTAGE = Need(lambda run: run.is_footage, "because the data is encoded already")

CaptionLines = Literal["whole", "first", "variants"]


class _LayoutMetadata(dict[str, Any]):
    """Completes the help when it is read: the formats import this module, so it cannot list them yet."""

    def __getitem__(self, key: str) -> Any:
        if key != "help":
            return super().__getitem__(key)
        listing = "; ".join(f"{name}, {each.SUMMARY}" for name, each in find_formats().items())
        return f"{super().__getitem__(key)} The formats are: {listing}."


_LAYOUT: Any = setting(
    None, "The format of the dataset. By default, the first one that fits is used.", resume="data"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScanSettings(Settings):
    """How a dataset is found, read and probed."""

    needs = (FOOTAGE,)

    layout: str | None = dataclasses.field(
        default=None, metadata=_LayoutMetadata(_LAYOUT.metadata, choices=find_formats)
    )
    encoding: str = setting(
        "utf-8",
        "The encoding of text files that have no byte-order mark, by a name that web browsers know, such as "
        "windows-1252.",
        resume="data",
    )
    split: str | None = setting(
        None,
        "The split to read: train, val, test, all, or another value of a table's split column. By default, "
        "a dataset with splits gives its train split, and a plain folder is read whole.",
        resume="data",
    )
    trigger: str = setting(
        "",
        "The trigger word. It replaces [trigger] in a caption, or else goes first unless the caption has it "
        "already. Regularisation images do not get it.",
        resume="data",
    )
    caption_prefix: str = setting(
        "",
        "Text to put before every caption, except those of regularisation images. A space is added. If there "
        "is no `trigger`, a caption with [trigger] gets the text there instead.",
        resume="data",
    )
    caption_extension: str | None = setting(
        None, "The extension of caption files. By default, .txt and .caption are both read.", resume="data"
    )
    caption_lines: CaptionLines | None = setting(
        None,
        "How to read a caption file of several lines: whole takes it as one caption, first takes only its "
        "first line, and variants draws one of its lines each time the sample is used. The default is first "
        "for kohya's folders, and whole otherwise.",
        resume="data",
    )
    caption_column: str | None = setting(
        None,
        "The table column or JSON key that holds the captions. By default, usual names such as caption, "
        "text and prompt are tried.",
        resume="data",
    )
    path_column: str | None = setting(
        None,
        "The table column that names the media files. By default, usual names such as file_name, path, "
        "video and image are tried.",
        resume="data",
    )
    where: str | None = setting(
        None,
        "Keep only the table rows that pass this test, such as 'score > 5 and seconds <= 10'. It may use "
        "comparisons, in, and, or, not and brackets. Text needs quotes. In tars, it tests a sample's JSON.",
        resume="data",
    )
    media_root: str | None = setting(
        None,
        "The folder from which the relative paths of a list or table start. By default, they start from the "
        "list's own folder.",
        resume="data",
        is_path=True,
    )
    subset_file: str | None = setting(
        None,
        "A text file with one file name or path on each line. Only those files are used.",
        resume="data",
        is_path=True,
    )
    frame_folders: bool = setting(
        False, "Read each folder of numbered images as one video at 30 frames a second.", resume="data"
    )
    masks: str | None = setting(
        None,
        "A folder of loss masks, each an image with the same name as its media file. The model trains on "
        "the white parts, and on the whole of a sample that has no mask.",
        resume="data",
        is_path=True,
    )
    control: str | None = setting(
        None,
        "A folder of source media for editing. The source of the target a.png is named a.png too, or "
        "a_0.png, a_1.png and so on if there are several.",
        resume="data",
        is_path=True,
    )
    trust_table: bool = setting(
        False,
        "Take each file's size, rate and length from the table's columns width, height, fps, num_frames and "
        "duration, and open no file. A file that turns out to disagree with its row fails when it is read.",
        resume="data",
    )
    verify: bool = setting(
        False,
        "Decode every frame, to find damage that a file's header does not show. This is slow.",
        resume="launch",
    )
    scan_workers: int | None = setting(
        None,
        "The number of processes that inspect files. By default, there is one for each core.",
        resume="launch",
        minimum=1,
        maximum=MOST_WORKERS,
    )
    time_limit_seconds: float = setting(
        120.0,
        "The time after which work on one file is given up, so that a decoder which hangs costs only that "
        "file. Large files get longer.",
        resume="launch",
        above=0,
    )

    @property
    def asks_for_columns(self) -> bool:
        return bool(self.where or self.path_column or self.caption_column or self.trust_table)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layout is not None and self.layout not in find_formats():
            choices = ", ".join(find_formats())
            raise SettingsError(f"`layout` cannot be {self.layout!r}. Choose from: {choices}.")
        if webencodings.lookup(self.encoding) is None:
            raise SettingsError(
                f"`encoding` cannot be {self.encoding!r}. Use a name that web browsers know, such as "
                "windows-1252, windows-1251, gbk, big5, shift_jis, euc-kr or utf-16le."
            )
