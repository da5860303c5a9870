"""Checkpoints and final weights, which appear whole or not at all. Every function here is collective."""

import contextlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from reelfeed.errors import ReelfeedError, StorageError
from reelfeed.families import Model
from reelfeed.training.denoisers import lora_path
from reelfeed.training.experts import Expert
from reelfeed.training.shards import ShardReader, write_shard
from reelfeed.training.state import DamagedCheckpointError, RunState, checkpoint_path, list_checkpoints
from reelfeed.workers import Ranks

_PARTIAL = ".partial"
_log = logging.getLogger(__name__)


def save_checkpoint(
    output: Path, state: RunState, model: Model, experts: Sequence[Expert], ranks: Ranks, keep: int
) -> None:
    folder = checkpoint_path(output, state.step)
    partial = folder.with_name(folder.name + _PARTIAL)
    with _writing(folder, ranks):
        if ranks.rank == 0:
            for leftover in folder.parent.glob(f"step-*{_PARTIAL}"):
                shutil.rmtree(leftover)
            partial.mkdir(parents=True)
    with _writing(folder, ranks, partial):
        for expert in experts:
            write_shard(partial / "tensors" / expert.name, expert.optimizer.tensors(), ranks.rank)
    if experts[0].is_lora:  # Small, and lets users try out earlier steps.
        save_weights(partial, model, experts, ranks)
    with _writing(folder, ranks, partial):
        if ranks.rank == 0:
            state.write(partial)
            partial.rename(folder)
            for old in list_checkpoints(output)[:-keep]:
                _remove(old)


def load_checkpoint(folder: Path, experts: Sequence[Expert]) -> None:
    try:
        for expert in experts:
            stored = ShardReader(folder / "tensors" / expert.name)
            expert.optimizer.allocate_state(stored.shapes)
            for name, tensor in expert.optimizer.tensors().items():
                stored.read_into(name, tensor)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise DamagedCheckpointError(folder, error) from error


def save_weights(folder: Path, model: Model, experts: Sequence[Expert], ranks: Ranks) -> None:
    """Writes each expert as diffusers reads it, and a LoRA for ComfyUI too."""
    for expert in experts:
        weights = expert.gather_weights(ranks.rank == 0)
        partial = folder / f"{expert.name}.new{_PARTIAL}"
        with _writing(folder, ranks, partial):
            if ranks.rank:
                continue
            if expert.is_lora:
                _save_lora(folder, model, expert, weights)
            else:
                plain: Any = model.load_denoiser(expert.name, device="meta")
                plain.load_state_dict(weights, assign=True)
                plain.save_pretrained(partial)
                _remove(folder / expert.name)
                partial.rename(folder / expert.name)


def _save_lora(folder: Path, model: Model, expert: Expert, weights: dict[str, Tensor]) -> None:
    model.save_lora(expert.denoiser, lora_path(folder, model, expert.name), weights=weights)
    for_comfyui = folder / "comfyui" / f"{expert.name}.safetensors"
    try:
        model.save_lora(expert.denoiser, for_comfyui, names="comfyui", weights=weights)
    except StorageError:
        raise
    except ReelfeedError as error:  # Some layers have no name there, which is no reason to lose a run.
        _log.warning("The LoRA has no copy for ComfyUI: %s", error)


@contextlib.contextmanager
def _writing(folder: Path, ranks: Ranks, partial: Path | None = None) -> Iterator[None]:
    """Waits for all ranks. If one could not write, `partial` is removed and all of them raise."""
    cause = ""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = str(error)
    except StorageError as error:
        cause = str(error.__cause__ or error)
    if failure := max(ranks.gather(cause.encode(errors="replace"))):
        if partial:
            shutil.rmtree(partial, ignore_errors=True)
        raise StorageError(
            f"Cannot write {folder}: {failure.decode()}. Earlier checkpoints are intact. "
            "Free some space, and run the same command to go on from the newest."
        )


def _remove(folder: Path) -> None:
    """Renames first, so that an interruption leaves no half of a folder under its own name."""
    doomed = folder.with_name(folder.name + _PARTIAL)
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))
