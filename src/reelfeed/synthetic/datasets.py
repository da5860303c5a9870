"""Synthetic datasets for language, multimodal and diffusion models, with VeOmni's keys and shapes."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from reelfeed.errors import SettingsError
from reelfeed.planning import BaseDataset
from reelfeed.settings import Settings, setting, suggest
from reelfeed.synthetic.kinds import (
    Draws,
    Omni,
    QwenImage,
    Text,
    UnderstandAndGenerate,
    VisionLanguage,
    WanVideo,
)

Item = dict[str, Tensor]

_KINDS: dict[str, Text | WanVideo | QwenImage] = {
    "text": Text(),
    "qwen2vl": VisionLanguage(patch_pixels=14),
    "qwen3vl": VisionLanguage(patch_pixels=16, frames_as_images=True),
    "qwen2omni": Omni(patch_pixels=14, tokens_per_second=25),
    "qwen3omni": Omni(patch_pixels=16, tokens_per_second=13),
    "ug": UnderstandAndGenerate(),
    "wan_t2v": WanVideo(),
    "qwen_image": QwenImage(rows=4, columns=4, text_length=8),
    "qwen_image_padding": QwenImage(rows=3, columns=5, text_length=7),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Request(Settings):
    kind: str = setting("text", "What the items hold.")
    size: int = setting(16, "Number of items.", minimum=1, maximum=2**31 - 1)
    seq_length: int = setting(4096, "Tokens in an item.", maximum=2**24)
    seed: int = setting(0, "Seed of every item.", minimum=0, maximum=2**63 - 1)
    media_first: bool = setting(False, "Put all media before the text.")


class SyntheticDataset(BaseDataset):
    """Items that are made when they are read."""

    def __init__(self, request: _Request) -> None:
        self.kind, self._request = request.kind, request
        self.spec = None
        # Without a model, the schedule counts each frame of one pixel as a token.
        self.buckets = np.array([[_KINDS[self.kind].num_tokens(request.seq_length), 1, 1]])
        self.bucket_ids = np.broadcast_to(np.int32(0), request.size)
        self.repeats = np.broadcast_to(np.int32(1), request.size)
        self.held_out = np.broadcast_to(np.False_, request.size)

    @property
    def has_tokens(self) -> bool:
        return isinstance(_KINDS[self.kind], Text)

    def __repr__(self) -> str:
        return f"SyntheticDataset({len(self)} items of {self.kind})"

    def __getitem__(self, index: int) -> Item:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no item {index} in a dataset of {len(self)}.")
        draws = Draws(self._request.seed, int(index) % len(self))
        return _KINDS[self.kind].item(draws, self._request.seq_length, self._request.media_first)

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    @property
    def fingerprint(self) -> str:
        return "-".join(map(str, dataclasses.astuple(self._request)))

    def describe(self, sample_ids: ArrayLike) -> list[dict[str, Any]]:
        return [
            {
                "path": f"synthetic:{self.kind}/{index}",
                "start_seconds": None,
                "end_seconds": None,
                "captions": [],
            }
            for index in np.ravel(sample_ids)
        ]


def dataset(
    kind: str, size: int = 16, seq_length: int = 4096, *, seed: int = 0, media_first: bool = False
) -> SyntheticDataset:
    """An indexable dataset whose items, dicts of tensors, are a pure function of `seed` and their index.

    Args:
        kind: One of text, qwen2vl, qwen3vl, qwen2omni, qwen3omni and ug, whose items have exactly
            `seq_length` tokens; or of wan_t2v, qwen_image and qwen_image_padding, whose items have one size.
        size: The number of items.
        seq_length: The number of tokens in an item.
        seed: The seed of every item.
        media_first: Put all media before the text, so that every encoder gets a gradient. By default they
            lie where VeOmni has them, mostly after the text, where a causal model's loss does not see them.
    """
    request = _Request(kind=kind, size=size, seq_length=seq_length, seed=seed, media_first=media_first)
    if kind not in _KINDS:
        raise SettingsError(f"There is no synthetic dataset of the kind {kind!r}. {suggest(kind, _KINDS)}")
    if seq_length < _KINDS[kind].min_length:
        raise SettingsError(
            f"`seq_length={seq_length}` is too short for {kind}, which needs room for its inputs and a "
            f"target. The minimum is {_KINDS[kind].min_length}."
        )
    return SyntheticDataset(request)


def collate(items: Sequence[Item]) -> Item:
    """Joins items of one kind as their models take them: a row of tokens each, and media end to end."""
    batch = {}
    for key, first in items[0].items():
        tensors = [item[key] for item in items]
        if _is_per_token(key, first):
            batch[key] = torch.stack(tensors, dim=-2)  # (B, L), or (3, B, L) for M-RoPE
        else:
            batch[key] = torch.cat(tensors)
    return batch


def pack(items: Sequence[Item]) -> Item:
    """Joins token items into one row. Plain text may stand beside items that have media."""
    richest, batch = max(items, key=len), {}
    for key, example in richest.items():
        if not _is_per_token(key, example):
            batch[key] = torch.cat([item[key] for item in items if key in item])
            continue
        tensors = [item.get(key, torch.zeros_like(item["input_ids"], dtype=torch.bool)) for item in items]
        tensors = [tensor.expand(*example.shape[:-1], -1) for tensor in tensors]
        batch[key] = torch.cat(tensors, dim=-1).unsqueeze(-2)  # (1, N), or (3, 1, N) for M-RoPE
    return batch


def _is_per_token(key: str, tensor: Tensor) -> bool:
    return key in ("input_ids", "attention_mask", "labels", "position_ids") or tensor.dtype == torch.bool
