"""Checkpoints and final weights, which appear whole or not at all. Writing them is collective."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import json
import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from torch import Tensor

from reelfeed import storage
from reelfeed.errors import DamagedError, StorageError, require_known_version
from reelfeed.families import Model
from reelfeed.training.experts import TrainedDenoiser
from reelfeed.training.loras import diffusers_folder, keep_loras, save_lora
from reelfeed.training.options import Options
from reelfeed.training.parallel.shards import Shard, ShardReader
from reelfeed.workers import Ranks

_PARTIAL = ".partial"
_LAST_WRITE_SECONDS = 600


FORMAT_VERSION = 3
_STATE_FILE = "state.json"
_CHECKPOINT_NAME = re.compile(r"step-\d{9}")


class DamagedCheckpointError(DamagedError):
    def __init__(self, folder: Path, cause: object) -> None:
        earlier = [each for each in list_checkpoints(folder.parents[1]) if each < folder]
        way_on = (
            f"Remove that folder, and the run goes on from {earlier[-1].name}."
            if earlier
            else "The run has no earlier one. Restore a backup, or start again in another output folder."
        )
        super().__init__(f"The checkpoint {folder} is damaged: {cause}. {way_on}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunState:
    step: int  # optimizer steps done
    model: str
    family: str
    base_digests: dict[str, str]  # by expert: of the weights that training started from
    options: dict[str, Any]
    data: dict[str, Any]  # what finds the same samples again
    loader: dict[str, Any]
    grad_scaler: dict[str, Any]
    loss_before: float | None
    objective: str | None = None  # the name of the user's own

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        try:
            stored = json.loads((checkpoint / _STATE_FILE).read_bytes())
            version = stored.pop("version")
            require_known_version(f"The checkpoint {checkpoint}", version, FORMAT_VERSION, is_file=True)
            state = cls(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedCheckpointError(checkpoint, f"{_STATE_FILE} is unreadable ({error})") from error
        if version != 1 and not (checkpoint / storage.CHECKSUMS_FILE).exists():
            raise DamagedCheckpointError(checkpoint, f"{storage.CHECKSUMS_FILE} is missing")
        if damage := storage.find_damage(checkpoint, [checkpoint / _STATE_FILE]):
            raise DamagedCheckpointError(checkpoint, damage)
        return state

    def write(self, checkpoint: Path) -> Path:
        stored = {"version": FORMAT_VERSION, **dataclasses.asdict(self)}
        storage.write_bytes(str(checkpoint / _STATE_FILE), [json.dumps(stored, indent=1).encode()])
        return checkpoint / _STATE_FILE


def checkpoint_path(output: Path, step: int) -> Path:
    return output / "checkpoints" / f"step-{step:09}"


def step_of(path: Path) -> int:
    """Of a checkpoint or a sample."""
    return int(path.name.split("-")[1])


def list_checkpoints(output: Path) -> list[Path]:
    """The complete checkpoints of a run, oldest first."""
    return sorted(path for path in output.glob("checkpoints/*") if _CHECKPOINT_NAME.fullmatch(path.name))


class CheckpointWriter:
    """Writes checkpoints on a thread, one at a time. Training waits only for their copy to the host.

    `name` begins the names of the LoRAs that are kept. No checkpoint up to `branch_step` is pruned.
    """

    def __init__(
        self,
        output: Path,
        model: Model,
        experts: Sequence[TrainedDenoiser],
        ranks: Ranks,
        options: Options,
        name: str,
        branch_step: int,
    ) -> None:
        self._output, self._model, self._experts, self._options = output, model, experts, options
        self._name, self._branch_step = name, branch_step
        self._ranks = ranks.for_thread()
        self._pending: Future[None] | None = None

    def __enter__(self) -> None:
        """An earlier release left its LoRAs only in the checkpoints."""
        with _writing(self._output / "loras", self._ranks):
            for folder in () if self._ranks.rank else list_checkpoints(self._output):
                if not diffusers_folder(self._output, step_of(folder)).exists():
                    keep_loras(folder, self._output, self._name, self._model, step_of(folder))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A run that fails still gets the checkpoint that it had begun."""
        if self._pending and isinstance(error, Exception):
            concurrent.futures.wait([self._pending], _LAST_WRITE_SECONDS)

    def save(self, state: RunState) -> None:
        self.wait()
        rank, write = self._ranks.rank, Future[None]()
        shards = {each.name: Shard(each.optimizer.tensors(), rank) for each in self._experts}
        # A LoRA is small, and lets users try out earlier steps.
        loras = [(each, each.gather_weights(rank == 0)) for each in self._experts if each.is_lora]

        def run() -> None:
            try:
                self._write(state, shards, loras)
                write.set_result(None)
            except BaseException as error:
                write.set_exception(error)

        # A daemon, so that a second Ctrl-C need not wait for the disk, or for a rank that is gone.
        threading.Thread(target=run, name="reelfeed-checkpoint", daemon=True).start()
        self._pending = write

    @property
    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Returns when the last checkpoint is whole, or raises why it is not."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(
        self,
        state: RunState,
        shards: dict[str, Shard],
        loras: list[tuple[TrainedDenoiser, dict[str, Tensor]]],
    ) -> None:
        folder, ranks = checkpoint_path(self._output, state.step), self._ranks
        partial = folder.with_name(folder.name + _PARTIAL)
        with _writing(folder, ranks):
            if ranks.rank == 0:
                for leftover in folder.parent.glob(f"step-*{_PARTIAL}"):
                    shutil.rmtree(leftover)
                partial.mkdir(parents=True)
        with _writing(folder, ranks, partial):
            written = [shard.write(partial / "tensors" / name) for name, shard in shards.items()]
            for expert, weights in () if ranks.rank else loras:
                written += save_lora(
                    partial, self._model, expert, weights, self._options, state.step, state.data
                )
            if ranks.rank == 0:
                written.append(state.write(partial))
            own = storage.checksums_of(partial, filter(None, written))
        checksums = collections.ChainMap(*map(json.loads, ranks.gather(json.dumps(own).encode())))
        with _writing(folder, ranks, partial):
            if ranks.rank == 0:
                storage.write_checksums(partial, checksums)
                keep_loras(partial, self._output, self._name, self._model, state.step)
                partial.rename(folder)
                for old in list_checkpoints(self._output)[: -self._options.output.keep_checkpoints]:
                    if step_of(old) > self._branch_step:
                        _remove(old)


def require_intact(folder: Path, loras: Sequence[Path], ranks: Ranks) -> None:
    """Checks every byte of the tensors, and of these LoRA files. Collective: the ranks share the files."""
    files = [*sorted(folder.glob("tensors/*/rank-*.safetensors")), *loras]
    damage = storage.find_damage(folder, files[ranks.rank :: ranks.world_size]) or ""
    if damage := max(ranks.gather(damage.encode(errors="replace"))).decode():
        raise DamagedCheckpointError(folder, damage)


def load_checkpoint(folder: Path, experts: Sequence[TrainedDenoiser]) -> None:
    for expert in experts:
        with reading_tensors(folder, expert.name) as stored:
            expert.optimizer.load(stored)


@contextlib.contextmanager
def reading_tensors(folder: Path, expert: str) -> Iterator[ShardReader]:
    try:
        stored = ShardReader(folder / "tensors" / expert)
        if not stored.shapes:
            raise ValueError("it holds no tensors")
        yield stored
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise DamagedCheckpointError(folder, f"tensors/{expert} is unreadable ({error})") from error


def save_weights(
    folder: Path,
    model: Model,
    experts: Sequence[TrainedDenoiser],
    ranks: Ranks,
    options: Options,
    state: RunState,
) -> None:
    """Writes each expert as diffusers reads it, and a LoRA for ComfyUI too."""
    written: list[Path] = []
    for expert in experts:
        weights = expert.gather_weights(ranks.rank == 0)
        partial = folder / f"{expert.name}.new{_PARTIAL}"
        with _writing(folder, ranks, partial):
            if ranks.rank:
                continue
            (folder / storage.CHECKSUMS_FILE).unlink(missing_ok=True)  # It lists the earlier weights.
            if expert.is_lora:
                written += save_lora(folder, model, expert, weights, options, state.step, state.data)
            else:
                plain: Any = model.load_denoiser(expert.name, device="meta")
                plain.load_state_dict(weights, assign=True)
                plain.save_pretrained(partial)
                _remove(folder / expert.name)
                written.append(partial.rename(folder / expert.name))
    with _writing(folder, ranks):
        if ranks.rank == 0:
            storage.write_checksums(folder, storage.checksums_of(folder, written))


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
