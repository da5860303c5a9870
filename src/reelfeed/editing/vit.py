"""The field of features: what the planner's ViT makes of every distinct clip, with no need of torchvision."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from reelfeed import media
from reelfeed.cache.keys import Keys
from reelfeed.devices import release_memory
from reelfeed.encoding import EncodeSettings
from reelfeed.encoding.decoding import PixelField
from reelfeed.encoding.stage import Places, Results, Session
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.runtime.checkpoints import FolderCheckpoint
from reelfeed.families.runtime.hub import HubCheckpoint
from reelfeed.planning import ClipTable, Plan

_MIN_PIXELS = 56 * 56


class Planner:
    """What the cache needs of a Qwen2.5-VL checkpoint: its tokenizer, its settings and its ViT."""

    def __init__(self, name: str, needs_weights: bool) -> None:
        import transformers

        self._name, self._folder = name, Path(name).expanduser()
        if not self._folder.is_dir():
            if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
                raise SettingsError(
                    f"`planner` {name!r} is not a folder or a hub id. Name a Qwen2.5-VL model."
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


class Features(PixelField):
    """`features`, (t, h / 2, w / 2, D)."""

    slot = "features"
    per = "media"
    not_finite = "Its ViT features are not finite. Check the planner's weights and `cache_dtype`."

    def __init__(self, session: Session, plan: Plan, planner: Planner) -> None:
        super().__init__(session, plan)
        self.table, self._planner = _thinned(self.table, session.settings), planner

    def keys(self) -> Keys:
        table, clips = self.table, self.table.clips
        shared = {
            "entry": "features",
            "encoder": self._planner.identity(),
            "resolution": self.session.settings.vit_resolution,
            "decode_version": media.DECODE_VERSION,
            "background": table.settings.background,
            "clock": [table.clock.counts_frames, table.clock.ticks_per_unit],
        }
        return self.file_keys(shared, table.buckets[table.bucket_ids], clips.start_ticks, clips.step_ticks)

    def read(self, places: Places) -> Results:
        device, resolution = self.session.device, self.session.settings.vit_resolution
        self.precision = dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        vit = self._planner.load_vit(device, dtype)
        with self.decoded() as decoded:
            for place, pixels, reason in decoded:
                yield place, reason if pixels is None else {"features": _run(vit, pixels, resolution)}
        del vit
        release_memory(device)


def _thinned(table: ClipTable, settings: EncodeSettings) -> ClipTable:
    """The same crops, with an even number of frames that run from each clip's first to its last."""
    clips = table.clips
    files = table.files(np.arange(len(clips.row)), "rate_num", "rate_den")
    seconds = clips.frames * clips.step_ticks / table.clock.ticks_per_second(files)
    pairs = np.clip(seconds * settings.vit_fps // 2, 1, settings.vit_frames // 2).astype(np.int64)
    frames = np.where(clips.frames > 1, 2 * np.minimum(pairs, clips.frames // 2), 1)
    steps = (clips.frames - 1) * clips.step_ticks // np.maximum(1, frames - 1)
    clips = clips._replace(frames=frames, valid_frames=frames, step_ticks=steps)
    sizes = table.buckets[table.bucket_ids, 1:]
    return ClipTable.of(table.catalog, table.settings, clips, sizes)


@torch.no_grad()
def _run(vit: Any, pixels: Tensor, resolution: int) -> Tensor:
    """Prepares uint8 (T, 3, H, W) as Qwen2.5-VL's own processor does."""
    from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    side, merge, depth = vit.config.patch_size, vit.config.spatial_merge_size, vit.config.temporal_patch_size
    size = smart_resize(*pixels.shape[2:], side * merge, _MIN_PIXELS, resolution**2)
    resized = torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True).to(vit.device)
    mean, std = (
        torch.tensor(each, device=vit.device).view(3, 1, 1) for each in (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
    )
    frames = ((resized / 255 - mean) / std).expand(max(depth, len(pixels)), -1, -1, -1)

    t, h, w = len(frames) // depth, size[0] // (side * merge), size[1] // (side * merge)
    patches = frames.reshape(t, depth, 3, h, merge, side, w, merge, side).permute(0, 3, 6, 4, 7, 2, 1, 5, 8)
    grid = torch.tensor([[t, h * merge, w * merge]], device=vit.device)
    features: Tensor = vit(patches.flatten(0, 4).flatten(1).to(vit.dtype), grid_thw=grid).pooler_output
    return features.view(t, h, w, -1)
