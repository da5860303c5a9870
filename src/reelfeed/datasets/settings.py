"""The options of `scan`."""

import dataclasses
from typing import Any, Literal

import webencodings

from reelfeed.datasets.registry import find_formats
from reelfeed.datasets.rows import column_key
from reelfeed.errors import SettingsError
from reelfeed.scheduling import VISIT_KEYS
from reelfeed.settings import MOST_WORKERS, Need, Settings, setting

FOOTAGE = Need(lambda run: run.is_footage, "because the data is encoded already")
_OF_CACHES = ("where", "exclude")  # They give a view of it.
_FOOTAGE = FOOTAGE._replace(is_met=lambda s: s.is_footage or (s.option in _OF_CACHES and not s.is_synthetic))

CaptionLines = Literal["whole", "first", "variants"]


# Those that mean something to every loop, or to the trainer. A loader refuses its others when it meets them.
_BATCH_KEYS = VISIT_KEYS | {
    "pixels",
    "latents",
    "tokens",
    "text_embeds",
    "text_mask",
    "frame_mask",
    "loss_mask",
    "cu_seqlens",
}


def refuse_batch_key(name: str) -> SettingsError:
    return SettingsError(
        f"A batch has a {name!r} of its own, so no column can have that name. Give it another, as with "
        f"`columns='my_{name}={name}'`."
    )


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

    needs = (_FOOTAGE,)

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
        needs=[Need(lambda s: not s.regularization, "on regularisation images")],
    )
    default_caption: str | None = setting(
        None,
        "The caption of files that have none. Default: the `trigger` alone, or else the file's name.",
        resume="data",
    )
    regularization: bool = setting(
        False,
        "These are regularisation images: examples of the subject's class, which the model should keep apart "
        "from the subject. They get no `trigger` and no `caption_prefix`.",
        resume="data",
    )
    shuffle_tags: bool = setting(
        False,
        "Give each caption variants in which its tags, the parts between commas, are in other orders.",
        resume="data",
    )
    tag_dropout: float = setting(
        0.0, "The chance that a variant of a caption lacks each tag.", resume="data", minimum=0, maximum=1
    )
    keep_tags: int = setting(
        0,
        "So many tags at the start of a caption are never shuffled or dropped. Nor is the `trigger`.",
        resume="data",
        minimum=0,
        maximum=10**6,
    )
    tag_variants: int = setting(
        8,
        "How many variants `shuffle_tags` and `tag_dropout` give a caption, the written one included. Each "
        "is cached, and every visit draws one.",
        resume="data",
        minimum=2,
        maximum=64,
    )
    caption_prefix: str = setting(
        "",
        "Text to put before every caption, except those of regularisation images. A space is added. If there "
        "is no `trigger`, a caption with [trigger] gets the text there instead.",
        resume="data",
    )
    edits: str | None = setting(
        None,
        "A CSV table that gives files or clips other captions, or leaves them out. Its columns are path, "
        "start, end, caption and keep. The command caption writes one, and so does the report.",
        resume="data",
        is_path=True,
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
        "Keep only the files that pass this test, such as 'score > 5 and duration <= 10'. It may name a "
        "table's columns, the keys of a sample's JSON, and path, caption, label, kind, width, height, "
        "frames, fps, duration, size_bytes, has_audio, motion, sharpness and brightness. It may use "
        "comparisons, in, and, or, not and brackets. Text needs quotes.",
        resume="data",
    )
    exclude: tuple[str, ...] = setting(
        (),
        "Leave out the files whose paths fit this pattern, such as '*.gif' or 'old/**/draft_*'. A folder or "
        "a tar stands for all that it holds. It may be given several times.",
        resume="data",
    )
    columns: tuple[str, ...] = setting(
        (),
        "Values to carry into batches, each under its name: columns of a table, keys of a sample's JSON, or "
        "files such as NAME.pose.npy for 'pose'. 'new=old' gives one another name in the batch.",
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
        return bool(self.path_column or self.caption_column or self.trust_table)

    @property
    def column_sources(self) -> dict[str, str]:
        """For each name in a batch, the one in the dataset. An item may be several, between commas."""
        sources: dict[str, str] = {}
        for item in filter(str.strip, ",".join(self.columns).split(",")):
            name, source = (part.strip() for part in (item.split("=", 1) * 2)[:2])
            if not (name and source and item.isprintable()) or sources.setdefault(name, source) != source:
                raise SettingsError(
                    f"`columns` cannot have {item!r}. Give each name once, as 'pose' or as 'new=old'."
                )
            if name in _BATCH_KEYS:
                raise refuse_batch_key(name)
        return sources

    @property
    def column_keys(self) -> dict[str, str]:
        """The same, by `column_key`."""
        return {name: column_key(source) for name, source in self.column_sources.items()}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.column_sources  # noqa: B018 (It checks them.)
        if self.layout is not None and self.layout not in find_formats():
            choices = ", ".join(find_formats())
            raise SettingsError(f"`layout` cannot be {self.layout!r}. Choose from: {choices}.")
        if webencodings.lookup(self.encoding) is None:
            raise SettingsError(
                f"`encoding` cannot be {self.encoding!r}. Use a name that web browsers know, such as "
                "windows-1252, windows-1251, gbk, big5, shift_jis, euc-kr or utf-16le."
            )
