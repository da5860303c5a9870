"""Going on from an earlier checkpoint. What the run had done since then moves to `branches/N/`."""

import dataclasses
import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from reelfeed import storage
from reelfeed.errors import DamagedError, SettingsError, require_known_version
from reelfeed.families import Model
from reelfeed.training.checkpoints import checkpoint_path, list_checkpoints, step_of
from reelfeed.training.history import HISTORY_FILE, History, list_branches
from reelfeed.training.loras import diffusers_folder, kept_loras
from reelfeed.training.metrics import METRICS_FILE, WANDB_FILE
from reelfeed.training.options import RESUME_RULES
from reelfeed.training.outliers import VISITS_FILE, Visits
from reelfeed.training.recording import write_page

_VERSION = 1
_BRANCH_FILE = "branch.json"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Branch:
    """Where a run left its earlier course, and with which options."""

    step: int
    options: dict[str, Any]

    @classmethod
    def asked_for(cls, step: int, given: Mapping[str, Any]) -> Self:
        """A command that differs only in its machine or its length asks for the same branch."""
        of_machine = {name for name, rule in RESUME_RULES.items() if rule == "launch"} - {"new_data"}
        passed_over = of_machine | {"steps", "epochs"}
        options = {
            name: value for name, value in given.items() if name not in passed_over and value is not None
        }
        return cls(step, json.loads(json.dumps(options, default=str)))

    @classmethod
    def current(cls, output: Path) -> Self | None:
        """The one that the run is on."""
        if not (folders := list_branches(output)) or not (path := folders[-1] / _BRANCH_FILE).exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            require_known_version(str(path), stored["version"], _VERSION, is_file=True)
            return cls(int(stored["step"]), stored["options"])
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(
                f"{path} is unreadable ({error}). Delete it; the run can do without."
            ) from None

    def find_checkpoint(self, output: Path) -> Path:
        checkpoints = list_checkpoints(output)
        if (wanted := checkpoint_path(output, self.step)) in checkpoints:
            return wanted
        if not checkpoints:
            raise SettingsError(f"`resume_from` needs a run, and {output} holds no checkpoint.")
        choices = f"The run can go on from step {' or '.join(str(step_of(each)) for each in checkpoints)}."
        if not (folder := diffusers_folder(output, self.step)).is_dir():
            raise SettingsError(
                f"{output} has no checkpoint of step {self.step} for `resume_from`. {choices}"
            )
        raise SettingsError(
            f"The LoRA of step {self.step} is there, but the state to resume it from was "
            f"pruned, since only the newest `keep_checkpoints` stay. {choices} To train that LoRA further "
            f"with a new optimizer, choose another output folder, and give `init_lora` the folder {folder}"
        )

    def begin(self, output: Path, model: Model) -> None:
        """Leaves the folder as it was at the step. If this is cut short, calling it again finishes it."""
        earlier = list_branches(output)
        folder = output / "branches" / str(int(earlier[-1].name) + 1 if earlier else 1)
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        samples = {path: step_of(path) for path in output.glob("samples/step-" + "[0-9]" * 9 + "-*")}
        shared = [output / name for name in (METRICS_FILE, HISTORY_FILE, VISITS_FILE)]
        shared += [*output.glob("tensorboard/*"), *(path for path in samples if samples[path] <= self.step)]
        finals = ("comfyui", "pytorch_lora_weights.safetensors", *model.experts, storage.CHECKSUMS_FILE)
        later = [
            *(output / name for name in (*finals, WANDB_FILE, "wandb")),
            *(path for path in samples if samples[path] > self.step),
            *(path for step, paths in kept_loras(output).items() if step > self.step for path in paths),
            *(path for path in list_checkpoints(output) if step_of(path) > self.step),
        ]
        for path in (*filter(Path.is_file, shared), *filter(Path.exists, later)):
            (target := partial / path.relative_to(output)).parent.mkdir(parents=True, exist_ok=True)
            if path in shared:
                shutil.copyfile(path, target)
            else:
                path.rename(target)
        record = {"version": _VERSION, **dataclasses.asdict(self)}
        storage.write_bytes(str(partial / _BRANCH_FILE), [json.dumps(record, indent=1).encode()])
        partial.rename(folder)
        status = f"Set aside when the run went back to step {self.step:,}"
        write_page(folder, History(folder), Visits(folder), model.name, status)
        _log.info("The run branches at step %d. What it had done since then is now in %s.", self.step, folder)
