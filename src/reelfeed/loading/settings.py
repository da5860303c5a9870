"""The loader's options that are not the schedule's. A saved state resumes under any values of these."""

import dataclasses

from reelfeed.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoaderSettings(Settings):
    num_threads: int | None = setting(
        None,
        "Threads that read samples side by side. 0 reads each batch on one thread. Default: by the data.",
        resume="launch",
        minimum=0,
    )
    prefetch: int | None = setting(
        None, "Batches read at once. Default: enough to keep the threads busy.", resume="launch", minimum=1
    )
    max_failures: int | None = setting(
        None,
        "Samples that may fail to load on one rank in one epoch. Default: 10, and 1% of those read.",
        resume="launch",
        minimum=0,
    )
    stats_dir: str | None = setting(
        None, "Folder in which each rank logs the loader's statistics.", resume="launch", is_path=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentSettings(Settings):
    caption_dropout: float = setting(
        0.0, "Share of visits that get the empty caption.", resume="free", minimum=0, maximum=1
    )
    pad_multiple: int = setting(
        1,
        "Pad a packed sequence to a multiple of this many tokens, with one filler.",
        resume="free",
        minimum=1,
    )
