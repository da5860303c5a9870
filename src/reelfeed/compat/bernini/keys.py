"""The same tensors under the names, and in the shapes, that Bernini's own code reads."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from reelfeed.cache import Cache
from reelfeed.editing import build_sequence, draw_sigma
from reelfeed.editing.planner import planner_attention_mask
from reelfeed.editing.reader import EditingReader, Sample, concatenate
from reelfeed.editing.settings import EditingSettings, StreamSettings
from reelfeed.errors import SettingsError
from reelfeed.families.wan.rotary import rotary_phases
from reelfeed.loading.reader import Batch, Request, Split
from reelfeed.loading.settings import LatentSettings
from reelfeed.scheduling import derive_seeds
from reelfeed.settings import Settings, setting

_TIMESTEPS = 1000
_PLANNER_NAMES = {
    "input_ids": "planner_ids",
    "labels": "planner_labels",
    "position_ids": "planner_positions",
    "visual_embeds": "planner_features",
    "visual_input_token_mask": "planner_is_source",
    "visual_output_token_mask": "planner_is_target",
}


def bernini_keys(
    built: Mapping[str, Tensor], *, patch: tuple[int, int, int] = (1, 2, 2), head_dim: int = 128
) -> dict[str, Tensor]:
    """Gives one sample's tensors the names and shapes that Bernini's own code reads.

    Args:
        built: What `build_sequence` returned, alone or joined by `|` with the planner stream.
        patch: The patch size with which the sequence was built.
        head_dim: The width of the denoiser's attention heads.

    Returns:
        The tensors under Bernini's keys. `input_vae_rope` is the sequence's `rotary` if it has one, or else
        complex128 (N, 1, head_dim / 2).
    """
    lengths = built["segment_grids"].prod(1)
    shared = {
        "input_vae_shape": built["segment_grids"] * torch.tensor(patch),
        "vae_latents_mask": built["is_target"],
        "vae_seqlen": lengths.sum(0, keepdim=True),
        "target_lens": lengths[built["segment_is_target"]],
    }
    if len(lengths):
        shared["input_vae_rope"] = built["rotary"] if "rotary" in built else _rope(built, head_dim)

    keys: dict[str, Tensor] = {}
    for suffix in ("", "_low") if "sigma_low" in built else ("",):
        copy = {**shared, "timesteps": built[f"sigma{suffix}"] * _TIMESTEPS}
        for name, ours in (("input_vae_latents", "noisy_tokens"), ("target_velocity", "velocity")):
            if len(tokens := built[ours + suffix]):
                copy[name] = tokens.view(len(tokens), -1, *patch)
        keys |= {name + suffix: value for name, value in copy.items()}
    if "planner_ids" in built:
        keys |= _planner_keys(built)
    return keys | {"num_tokens": keys["vae_seqlen"] + keys.get("mllm_seqlen", 0)}


def _rope(sequence: Mapping[str, Tensor], head_dim: int) -> Tensor:
    phases = rotary_phases(sequence["positions"], sequence["source_ids"], head_dim)[:, None]
    return torch.complex(phases.cos(), phases.sin())


def _planner_keys(stream: Mapping[str, Tensor]) -> dict[str, Tensor]:
    ids = stream["planner_ids"]
    return {
        **{name: stream[ours] for name, ours in _PLANNER_NAMES.items()},
        "attention_mask": torch.ones_like(ids),
        "attention_mask_4d": torch.where(planner_attention_mask(stream), 0.0, -math.inf)[None],
        "tgt_vit_mask": stream["planner_is_masked"][stream["planner_is_target"]].float(),
        "mllm_seqlen": torch.tensor([len(ids)]),
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class BerniniSettings(Settings):
    keys: Literal["reelfeed", "bernini"] = setting(
        "reelfeed",
        'Editing: the names in a batch. "reelfeed" gives clean tokens. "bernini" gives the keys that the '
        "training code of Bernini, an editing model, reads, with the targets noised already.",
    )
    expert_boundary: float | None = setting(
        None,
        "With Bernini's keys, for a model with two experts: draw each noise level above this one, and add a "
        "second copy that is noised below it, under keys that end in _low.",
        above=0,
        maximum=1,
    )
    head_dim: int = setting(
        128,
        "With Bernini's keys: the width of the denoiser's attention heads, for the rotary angles.",
        minimum=6,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expert_boundary is not None and self.keys != "bernini":
            raise SettingsError(
                "`expert_boundary` needs `keys='bernini'`. Other batches are clean: noise them twice."
            )


class BerniniReader(EditingReader):
    """Noises each sample's targets, as Bernini's own loader does, and gives the batch its keys."""

    def __init__(
        self,
        datasets: Sequence[Cache],
        split: Split,
        settings: LatentSettings,
        editing: EditingSettings,
        stream: StreamSettings,
        bernini: BerniniSettings,
    ) -> None:
        super().__init__(datasets, split, settings, editing, stream)
        self._bernini = bernini
        if unplaced := self._packed_fields.intersection(self._dtypes) - {
            "latents",
            *self._spec.condition_shapes,
        }:
            raise SettingsError(
                f"Bernini's keys have no place for {min(unplaced)}. Encode the data without it."
            )

    def _join_samples(self, request: Request, samples: list[Sample]) -> Batch:
        converted, boundary = [], self._bernini.expert_boundary
        for sample in samples:
            is_video = any(item.is_target and item.kind == "video" for item in sample.media)
            draw = functools.partial(draw_sigma, task=sample.task, is_video=is_video)
            sigma = draw(sample.seed, low=boundary or 0)
            sigma_low = boundary and draw(int(derive_seeds(sample.seed, "low")), high=boundary)
            sequence = build_sequence(
                sample.media, sigma, seed=sample.seed, sigma_low=sigma_low, **vars(self._packer)
            )
            converted.append(
                bernini_keys(
                    sequence | sample.stream, patch=self._spec.patch, head_dim=self._bernini.head_dim
                )
            )
        # Joined, the masks would grow with the square of the whole pack.
        masks = [keys.pop("attention_mask_4d") for keys in converted if self.has_planner]
        batch = concatenate(converted) | {"task_name": [sample.task for sample in samples]}
        return batch | ({"attention_mask_4d": masks} if masks else {})
