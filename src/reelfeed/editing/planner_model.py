"""What the cache needs of a Qwen2.5-VL checkpoint: its tokenizer, its settings and its ViT."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.runtime.checkpoints import FolderCheckpoint
from reelfeed.families.runtime.hub import HubCheckpoint


class Planner:
    def __init__(self, name: str, needs_weights: bool) -> None:
        import transformers

        self._name, self._folder = name, Path(name).expanduser()
        if not self._folder.is_dir():
            if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
                raise SettingsError(
                    f"The planner {name!r} is not a folder or a hub id. Name a Qwen2.5-VL model."
                )
            patterns = ["*.json", "*.txt", *(["*.safetensors"] if needs_weights else [])]
            self._folder = HubCheckpoint(name).download(patterns)
        try:
            config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise self._unusable(str(error).partition("\n")[0]) from error
        if config.model_type != "qwen2_5_vl":
            raise self._unusable(f"its type is {config.model_type}")
        self.tokenizer = tokenizer.backend_tokenizer
        self.vision_config = config.vision_config
        self.tokens_per_second: float = config.vision_config.tokens_per_second

    def identity(self) -> str:
        return FolderCheckpoint(self._folder).identity(["."], "planner")

    def load_vit(self, device: torch.device, dtype: torch.dtype) -> Any:
        """Reads none of the language model's weights, which are most of the checkpoint."""
        from accelerate import init_empty_weights
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
            Qwen2_5_VisionTransformerPretrainedModel,
        )

        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            vit = Qwen2_5_VisionTransformerPretrainedModel._from_config(self.vision_config)
        weights: dict[str, torch.Tensor] = {}
        try:
            for path in sorted(self._folder.glob("*.safetensors")):
                with safe_open(path, "pt") as file:
                    names = [name for name in file.keys() if "visual." in name]  # noqa: SIM118
                    weights |= {
                        name.partition("visual.")[2]: file.get_tensor(name).to(dtype) for name in names
                    }
            vit.load_state_dict(weights, assign=True)
        except (SafetensorError, RuntimeError) as error:
            raise self._unusable("its safetensors files do not hold the whole ViT") from error
        return vit.to(device).eval()

    def _unusable(self, why: str) -> ReelfeedError:
        return ReelfeedError(
            f"The planner {self._name} cannot be used ({why}). Name the folder or hub id of a whole "
            "Qwen2.5-VL model, with its config.json, tokenizer and weights."
        )
