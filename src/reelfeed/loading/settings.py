"""The loader's options that are not the schedule's. A saved state resumes under any values of these."""

import dataclasses

from reelfeed.settings import MOST_WORKERS, Need, Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoaderSettings(Settings):
    num_threads: int | None = setting(
        None,
        "Threads that read a batch's samples side by side; 0 reads each batch on one thread. Raise it on a "
        "network file system. Default: 0 for a local cache, 32 for a remote one, and one per core, up to "
        "64, for decoding pixels.",
        resume="launch",
        minimum=0,
        maximum=MOST_WORKERS,
    )
    prefetch: int | None = setting(
        None,
        "How many batches are read at once. Default: enough to keep the threads busy.",
        resume="launch",
        minimum=1,
        maximum=4096,
    )
    shuffle_buffer_bytes: int = setting(
        2**31,
        "With `shuffle='shards'`: the memory in which each rank holds samples that it has fetched, until "
        "they are due. More mixes better.",
        resume="launch",
        minimum=2**20,
        maximum=2**44,
        needs=[Need(lambda s: s.shuffle == "shards", "without `shuffle='shards'`")],
    )
    max_failures: int | None = setting(
        None,
        "How many samples may fail to load on one rank in one epoch before the run stops. Each is logged, "
        "and has no weight in the loss. Default: 10, and 1% of those read.",
        resume="launch",
        minimum=0,
    )
    stats_dir: str | None = setting(
        None, "Folder in which each rank logs the loader's statistics.", resume="launch", is_path=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentSettings(Settings):
    caption_dropout: float = setting(
        0.0,
        "The share of visits that get the empty caption, which classifier-free guidance needs.",
        resume="free",
        minimum=0,
        maximum=1,
    )
    pad_multiple: int = setting(
        1,
        "With `pack`: pad each sequence to a multiple of this many tokens, by adding one row that has no "
        "weight.",
        resume="free",
        minimum=1,
        maximum=2**20,
        needs=[Need(lambda s: not s.from_pixels, "with `from_pixels`, which packs nothing")],
    )
