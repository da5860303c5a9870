"""What the converters of names share. They work on the numbers of a tensor's rows, not on its values.

Families import this, so it imports torch only inside functions.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Rows = dict[str, "Tensor"]
Rules = Mapping[str, str | Callable[[re.Match[str]], str]]
Converter = Callable[[Rows, Any], Rows]  # It also gets the module's config.

_STOCK_WIDTH = 3072


def numbered(counts: Mapping[str, int]) -> Rows:
    """The high bits say which tensor a row is of."""
    import torch

    return {name: torch.arange(count) + (place << 32) for place, (name, count) in enumerate(counts.items())}


def origins(converted: Rows, names: Iterable[str]) -> dict[str, tuple[str, Tensor]]:
    """By new name: which of the `numbered` tensors it comes from, and which of that one's rows."""
    names = list(names)
    flat = {name: each.flatten() for name, each in converted.items()}
    return {name: (names[int(each[0]) >> 32], each % 2**32) for name, each in flat.items()}


def by_diffusers(class_name: str, rows: Rows, config: Any) -> Rows:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if not (loadable := SINGLE_FILE_LOADABLE_CLASSES.get(class_name)):
        return rows
    converted = loadable["checkpoint_mapping_fn"](checkpoint=rows, config=config)
    return {name: each.unique_consecutive() for name, each in converted.items() if each is not None}


def at_stock_width(class_name: str, rows: Rows, config: Any) -> Rows:
    """The converters of FLUX.1 and HunyuanVideo split `linear1` as if every model had their width."""
    for name in [name for name in rows if re.match(r"single_blocks\.\d+\.linear1\.", name)]:
        width = config.num_attention_heads * config.attention_head_dim
        rows[name] = rows[name].repeat_interleave(_STOCK_WIDTH // width)
    return by_diffusers(class_name, rows, config)


def renamed(rows: Rows, rules: Rules) -> Rows:
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules.items()]

    def rename(name: str) -> str:
        for pattern, replacement in compiled:
            name = pattern.sub(replacement, name) if pattern.search(name) else name
        return name

    return {rename(name): each for name, each in rows.items()}
