"""V-JEPA 2's entry points, and what their arguments mean to a scan, a plan and a loader."""

import contextlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow.compute as pc
import torch.distributed as dist
from torch.utils.data import default_collate

import reelfeed as rf
from reelfeed.compat.vjepa2.batches import BatchMaker, Hook
from reelfeed.compat.vjepa2.loader import Loader, Sampler
from reelfeed.errors import SettingsError
from reelfeed.loading.processes import WorkerSettings
from reelfeed.settings import warn_of_no_effect, warn_on_rank0, warning_only_of

Path = str | os.PathLike[str]

# V-JEPA 2 passes over all of these. Those that would change the data are refused, and the rest warned of.
_REFUSED_FOR_VIDEOS = ("image_folder", "subset_file")
_REFUSED_FOR_IMAGES = ("shared_transform", "datasets_weights", "num_clips")
_IDLE_FOR_IMAGES = (
    "clip_len",
    "dataset_fpcs",
    "frame_sample_rate",
    "duration",
    "fps",
    "random_clip_sampling",
    "allow_clip_overlap",
    "filter_short_videos",
    "filter_long_videos",
)
_NOT_ASKED_FOR = "^(Belongs to the|No row of|Left out, as|Not read, as)"  # Of another split, list or subset
_PACES = {"frame_sample_rate": "frame_step", "duration": "duration_seconds", "fps": "fps"}
_THEIR_NAMES = {ours: theirs for theirs, ours in _PACES.items()} | {
    "frames": "clip_len` or `dataset_fpcs",
    "max_file_bytes": "filter_long_videos",
    "clip_overlap": "allow_clip_overlap",
    "weights": "datasets_weights",
    "pin_memory": "pin_mem",
    "stats_dir": "log_dir",
}


def init_data(
    batch_size: int,
    transform: Hook | None = None,
    shared_transform: Hook | None = None,
    data: str = "ImageNet",
    collator: Hook | None = None,
    pin_mem: bool = True,
    num_workers: int = 8,
    world_size: int = 1,
    rank: int = 0,
    root_path: Path | Sequence[Path] | None = None,
    image_folder: Path | None = None,
    training: bool = True,
    drop_last: bool = True,
    subset_file: Path | None = None,
    clip_len: int | None = None,
    dataset_fpcs: Sequence[int] | None = None,
    frame_sample_rate: int | None = None,
    duration: float | None = None,
    fps: float | None = None,
    num_clips: int = 1,
    random_clip_sampling: bool = True,
    allow_clip_overlap: bool = False,
    filter_short_videos: bool = False,
    filter_long_videos: float = 10**9,
    datasets_weights: Sequence[float] | None = None,
    persistent_workers: bool = False,
    deterministic: bool = True,
    log_dir: Path | None = None,
) -> tuple[Loader, Sampler]:
    """V-JEPA 2's function of this name, for `data="ImageNet"` or `"VideoDataset"`.

    Returns:
        The loader, whose batches are what `collator` returns, and a sampler that has `set_epoch`.
    """
    given = dict(locals())
    kind = str(data).lower()
    if kind not in ("imagenet", "videodataset"):
        raise SettingsError(f"`data` must be 'ImageNet' or 'VideoDataset', not {data!r}.")
    if kind == "videodataset":
        return _open(given, None)
    if not isinstance(root_path, str | os.PathLike):
        raise SettingsError(f"For ImageNet, `root_path` must be one folder, not {root_path!r}.")
    return _open(given | {"root_path": os.path.join(root_path, image_folder or "")}, "imagenet")


def init_data_miniimagenet(
    batch_size: int, path_miniimagenet: Path, *arguments: Any, **options: Any
) -> tuple[Loader, Sampler]:
    """`init_data` for mini-ImageNet, whose further arguments it takes.

    `path_miniimagenet` holds `images/` with a `train.csv` and a `val.csv` of `filename,label`, or else class
    folders in `train/` and `val/`.
    """
    bound = inspect.signature(init_data).bind(batch_size, *arguments, **options)
    bound.apply_defaults()
    given = bound.arguments
    _refuse(given, ("root_path", "image_folder"), "beside `path_miniimagenet`")
    if "imagenet" not in str(given["data"]).lower():
        raise SettingsError(f"`data` cannot be {given['data']!r} for mini-ImageNet. Leave it out.")
    return _open(given | {"root_path": path_miniimagenet}, "mini-imagenet")


def _open(given: Mapping[str, Any], image_layout: str | None) -> tuple[Loader, Sampler]:
    for name in ("transform", "shared_transform", "collator"):
        if given[name] is not None and not callable(given[name]):
            raise SettingsError(f"`{name}` must be a function, not {given[name]!r}.")
    num_workers = WorkerSettings(num_workers=given["num_workers"]).num_workers
    hooks = given["shared_transform"], given["transform"], given["collator"] or default_collate
    with _in_their_words():
        plans = [_plan_images(given, image_layout)] if image_layout else _plan_videos(given)
        loader = Loader(
            rf.mix(plans, given["datasets_weights"]),
            BatchMaker(image_layout is not None, *hooks),
            num_workers,
            given["persistent_workers"],
            batch_size=given["batch_size"],
            rank=given["rank"],
            world_size=given["world_size"],
            drop_last=given["drop_last"],
            pin_memory=given["pin_mem"],
            stats_dir=given["log_dir"],
        )
    return loader, Sampler(loader)


def _plan_images(given: Mapping[str, Any], layout: str) -> rf.Plan:
    _refuse(given, _REFUSED_FOR_IMAGES, "to images")
    warn_of_no_effect(_changed(given, _IDLE_FOR_IMAGES), "on images")
    split = "train" if given["training"] else "val"
    catalog = _scan(given, given["root_path"], layout=layout, split=split, subset_file=given["subset_file"])
    return _plan(catalog, frames=1)


def _plan_videos(given: Mapping[str, Any]) -> list[rf.Plan]:
    _refuse(given, _REFUSED_FOR_VIDEOS, "to a VideoDataset")
    lists = [given["root_path"]] if isinstance(given["root_path"], str | os.PathLike) else given["root_path"]
    if not lists or None in lists:
        raise SettingsError(f"`root_path` must name the lists of videos, not {lists!r}.")
    lengths = given["dataset_fpcs"] or [given["clip_len"]] * len(lists)
    if len(lengths) != len(lists) or None in lengths:
        raise SettingsError(f"Give `clip_len`, or a length in `dataset_fpcs` for each of {len(lists)} lists.")
    if given["datasets_weights"] is not None and len(given["datasets_weights"]) != len(lists):
        raise SettingsError(f"`datasets_weights` needs one number for each of {len(lists)} lists.")
    if given["dataset_fpcs"]:
        warn_of_no_effect(_changed(given, ["clip_len"]), "beside `dataset_fpcs`")
    if len(_changed(given, list(_PACES))) != 1:
        raise SettingsError("Give exactly one of `frame_sample_rate`, `duration` and `fps`.")
    options = {ours: given[theirs] for theirs, ours in _PACES.items()} | {
        "spacing": "vjepa2",
        "num_clips": given["num_clips"],
        "clips": "random" if given["random_clip_sampling"] else "head",
        "clip_overlap": given["allow_clip_overlap"],
        "short": "skip" if given["filter_short_videos"] else "pad",
        "max_file_bytes": int(min(given["filter_long_videos"], 2**62)),
        "stills_as_clips": True,
    }
    return [
        _plan(_scan(given, path), frames=frames, **options)
        for path, frames in zip(lists, lengths, strict=True)
    ]


def _scan(given: Mapping[str, Any], path: Path, **options: Any) -> rf.Catalog:
    """All ranks of V-JEPA 2 make this call, so they share the probing."""
    is_shared = dist.is_initialized() and dist.get_world_size() == given["world_size"]
    return rf.scan(path, distributed=is_shared, **options)


def _plan(catalog: rf.Catalog, **options: Any) -> rf.Plan:
    with warning_only_of([]):  # Most of these are our own choices.
        plan = rf.plan(catalog, short_side=0, **options)
    for warning in catalog.warnings:
        warn_on_rank0(warning)
    skipped = plan.skipped.filter(~pc.match_substring_regex(pc.field("reason"), _NOT_ASKED_FOR))
    if len(skipped):
        examples = " ".join(f"{row['path']}: {row['reason']}" for row in skipped[:3].to_pylist())
        warn_on_rank0(_translated(f"Files of {catalog.data} that are left out: {len(skipped):,}. {examples}"))
    return plan


def _changed(given: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    parameters = inspect.signature(init_data).parameters
    return [name for name in names if given[name] is not None and given[name] != parameters[name].default]


def _refuse(given: Mapping[str, Any], names: Sequence[str], where: str) -> None:
    for name in _changed(given, names):
        raise SettingsError(f"`{name}` does not apply {where}. Leave it out.")


def _translated(message: str) -> str:
    message = message.replace("`short='pad'`", "`filter_short_videos=False`")
    return re.sub(r"(?<=`)\w+", lambda name: _THEIR_NAMES.get(name[0], name[0]), message)


@contextlib.contextmanager
def _in_their_words() -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise SettingsError(_translated(str(error))) from error
