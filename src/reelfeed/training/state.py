"""A run's folder, and the record that each checkpoint in it keeps beside its tensors."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any, Self

from reelfeed import storage
from reelfeed.errors import ReelfeedError, require_known_version

FORMAT_VERSION = 1
_STATE_FILE = "state.json"
_CHECKPOINT_NAME = re.compile(r"step-\d{9}")


class DamagedCheckpointError(ReelfeedError):
    def __init__(self, folder: Path, cause: Exception) -> None:
        super().__init__(
            f"The checkpoint {folder} is damaged: {cause}. Remove that folder to go on from the one before."
        )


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

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        try:
            stored = json.loads((checkpoint / _STATE_FILE).read_bytes())
            require_known_version(f"The checkpoint {checkpoint}", stored.pop("version"), FORMAT_VERSION)
            return cls(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(checkpoint, error) from error

    def write(self, checkpoint: Path) -> None:
        stored = {"version": FORMAT_VERSION, **dataclasses.asdict(self)}
        storage.write_bytes(str(checkpoint / _STATE_FILE), [json.dumps(stored, indent=1).encode()])


def checkpoint_path(output: Path, step: int) -> Path:
    return output / "checkpoints" / f"step-{step:09}"


def list_checkpoints(output: Path) -> list[Path]:
    """The complete checkpoints of a run, oldest first."""
    return sorted(path for path in output.glob("checkpoints/*") if _CHECKPOINT_NAME.fullmatch(path.name))
