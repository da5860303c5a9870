"""NeMo Automodel's two builders of multiresolution loaders."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any, Literal, ParamSpec, Self, cast

import reelfeed as rf  # The loader lies above this package, since it knows NeMo's keys.
from reelfeed.compat.nemo.cache import open_either
from reelfeed.compat.nemo.keys import GLYPH_FIELDS
from reelfeed.errors import SettingsError
from reelfeed.loading import state as states
from reelfeed.scheduling import VISIT_KEYS
from reelfeed.settings import MOST_WORKERS, Settings, setting, warn_on_rank0

Parameters = ParamSpec("Parameters")

_NOT_IN_NEMO = VISIT_KEYS.union(GLYPH_FIELDS.values())
_SET_BY_RECIPE = ("batch_size", "dp_rank", "dp_world_size")
_FAILURES_NAMED = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Arguments(Settings):
    """Checks the arguments under NeMo's names."""

    device: str = setting("cpu", "")
    batch_size: int = setting(1, "", minimum=1)
    dp_rank: int = setting(0, "", minimum=0)
    dp_world_size: int = setting(1, "", minimum=1)
    base_resolution: tuple[int, ...] = setting((512, 512), "", minimum=1)
    drop_last: bool = setting(True, "")
    shuffle: bool = setting(True, "")
    dynamic_batch_size: bool = setting(False, "")
    num_workers: int = setting(2, "", minimum=0, maximum=MOST_WORKERS)
    pin_memory: bool = setting(True, "")
    prefetch_factor: int | None = setting(2, "", minimum=1)


class DataLoader(rf.Loader):
    """A `Loader` for NeMo's loop, which knows no `weight` and counts epochs in its own way."""

    def __init__(self, cache: rf.Cache, given: _Arguments) -> None:
        super().__init__(
            cache,
            given.batch_size,
            rank=given.dp_rank,
            world_size=given.dp_world_size,
            batches_per_step=given.dp_world_size,
            device=given.device,
            shuffle=given.shuffle,
            drop_last=given.drop_last,
            # One rank needs no fillers, and its short batches are as welcome as NeMo's own.
            full_batches=given.drop_last or given.dp_world_size > 1,
            collate="nemo",
            pin_memory=given.pin_memory,
            base_resolution=given.base_resolution if given.dynamic_batch_size else None,
            prefetch=max(1, given.num_workers * (given.prefetch_factor or 2)),
        )
        self.dataset, self.batch_sampler = cache, Sampler(self, given.dp_rank, given.dp_world_size)
        self._finished_epoch: int | None = None
        self._is_over = False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        is_over, self._is_over, self._finished_epoch = self._is_over, False, None
        if not is_over:
            with closing(cast(Any, super().__iter__())) as batches:
                for batch in batches:
                    yield {key: value for key, value in batch.items() if key not in _NOT_IN_NEMO}

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        if isinstance(state, Mapping) and state.keys() & {
            "batches_yielded",
            "_sampler_iter_state",
            "_snapshot",
        }:
            raise SettingsError(
                "This state is of NeMo's own loader, whose order differs. Start an epoch with set_epoch."
            )
        states.read(state)
        states.has_changed(state, self._identity, allow_changes)
        # That has refused any other change. On other ranks, the state's own steps would leave some idle.
        is_resized = state["batches_per_step"] != self.batch_sampler.num_replicas
        super().load_state_dict(state, allow_changes=allow_changes or is_resized)
        self._finished_epoch = None if self._position.step_in_epoch else self._position.epoch - 1
        self._is_over = False

    def set_epoch(self, epoch: int) -> None:
        """After an epoch's last step, NeMo resumes in that epoch, and expects nothing to be left of it."""
        self._is_over = epoch == self._finished_epoch != -1
        if not self._is_over:
            super().set_epoch(epoch)


class Sampler:
    """Another handle on the loader's place. NeMo saves and loads both, in either order."""

    def __init__(self, loader: DataLoader, rank: int, num_replicas: int) -> None:
        self._loader, self.rank, self.num_replicas = loader, rank, num_replicas

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        """The sample ids of this rank's batches that are left, without repeats. The loader does not move."""
        for step in () if self._loader._is_over else self._loader.preview():
            yield from (ids.tolist() for ids in step[self.rank :: self.num_replicas])

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state_dict)


class Built(tuple[DataLoader, Sampler]):
    """The pair that a builder returns. NeMo's recipe takes it for a config, and calls `build`."""

    dataloader: DataLoader
    sampler: Sampler
    _given: _Arguments

    def __new__(cls, cache: rf.Cache, given: _Arguments) -> Self:
        loader = DataLoader(cache, given)
        built = super().__new__(cls, (loader, loader.batch_sampler))
        built.dataloader, built.sampler, built._given = loader, loader.batch_sampler, given
        return built

    def build(self, *, dp_rank: int, dp_world_size: int, batch_size: int) -> "Built":
        given = self._given.replace(dp_rank=dp_rank, dp_world_size=dp_world_size, batch_size=batch_size)
        return Built(self.dataloader.dataset, given)


def _yaml_target(builder: Callable[Parameters, Built]) -> Callable[Parameters, Built]:
    """NeMo's recipe calls no function but its own. It takes any dataclass that has a `build`, though.

    So the builder becomes an instance of one. Its fields are the keys that the YAML may have.
    """

    names = [name for name in inspect.signature(builder).parameters if name not in _SET_BY_RECIPE]
    members = {"__call__": staticmethod(builder), "build": staticmethod(builder)}
    kind = dataclasses.make_dataclass("Builder", names, namespace=members, init=False, repr=False, eq=False)
    return cast(Callable[Parameters, Built], functools.update_wrapper(kind(), builder))


@_yaml_target
def build_video_multiresolution_dataloader(
    *,
    cache_dir: str | os.PathLike[str] | rf.Cache,
    model_type: str = "wan",
    device: str = "cpu",
    batch_size: int = 1,
    dp_rank: int = 0,
    dp_world_size: int = 1,
    base_resolution: tuple[int, int] = (512, 512),
    drop_last: bool = True,
    shuffle: bool = True,
    dynamic_batch_size: bool = False,
    num_workers: int = 2,
    pin_memory: bool = True,
    prefetch_factor: int = 2,
) -> Built:
    """Takes the place of NeMo Automodel's function of this name, with the same arguments.

    Args:
        cache_dir: NeMo's cache or reelfeed's. NeMo's is copied to your cache folder, unless it is there.
        model_type: It changes nothing, as in NeMo: batches have whatever the cache holds.

    Returns:
        The loader and its sampler. A batch has `video_latents`, `text_embeddings` and `data_type`.
    """
    return _build("video", **locals())


@_yaml_target
def build_text_to_image_multiresolution_dataloader(
    *,
    cache_dir: str | os.PathLike[str] | rf.Cache,
    train_text_encoder: bool = False,
    batch_size: int = 1,
    dp_rank: int = 0,
    dp_world_size: int = 1,
    base_resolution: tuple[int, int] = (256, 256),
    drop_last: bool = True,
    shuffle: bool = True,
    dynamic_batch_size: bool = False,
    num_workers: int = 4,
    pin_memory: bool = True,
    prefetch_factor: int = 2,
) -> Built:
    """Takes the place of NeMo Automodel's function of this name, with the same arguments.

    Args:
        cache_dir: NeMo's cache or reelfeed's. NeMo's is copied to your cache folder, unless it is there.
        train_text_encoder: True is refused.

    Returns:
        The loader and its sampler. A batch has `image_latents`, `text_embeddings`, `data_type`, `metadata`.
    """
    return _build("image", **locals())


def _build(
    kind: Literal["image", "video"],
    cache_dir: object,
    model_type: str = "",
    train_text_encoder: bool = False,
    **arguments: Any,
) -> Built:
    if train_text_encoder:
        raise SettingsError("`train_text_encoder` cannot be on, since batches hold embeddings and no tokens.")
    given = _Arguments.from_options(arguments | {"device": str(arguments.get("device", "cpu"))})
    if given.dp_rank >= given.dp_world_size:
        raise SettingsError(f"`dp_rank={given.dp_rank}` must be below `dp_world_size={given.dp_world_size}`.")
    if not isinstance(cache_dir, str | os.PathLike | rf.Cache):
        raise SettingsError(f"`cache_dir` must be a cache's folder, not {cache_dir!r}.")
    cache = cache_dir if isinstance(cache_dir, rf.Cache) else open_either(cache_dir)
    if cache.spec is None or cache.is_editing:
        raise SettingsError(
            f"`cache_dir` {cache_dir} holds no plain latents and texts. Read it with rf.Loader."
        )
    if (cache.spec.fps is None) != (kind == "image"):
        held, other = ("videos", "video") if kind == "image" else ("images", "text_to_image")
        raise SettingsError(
            f"`cache_dir` {cache_dir} is for a model of {held}. Use build_{other}_multiresolution_dataloader."
        )
    if cache.failed:
        named = " ".join(f"{each['path']}: {each['reason']}" for each in cache.failed[:_FAILURES_NAMED])
        warn_on_rank0(
            f"Files of {cache_dir} are left out ({len(cache.failed):,}); see `dataloader.dataset.failed`. "
            + named
        )
    return Built(cache, given)
