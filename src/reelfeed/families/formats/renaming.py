"""What the converters of names share. They work on the numbers of a tensor's rows, not on its values."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor

Rows = dict[str, Tensor]
Rules = Mapping[str, str | Callable[[re.Match[str]], str]]
Converter = Callable[[Rows, Any], Rows]  # It also gets the module's config.


def numbered(counts: Mapping[str, int]) -> Rows:
    """The high bits say which tensor a row is of."""
    return {name: torch.arange(count) + (place << 32) for place, (name, count) in enumerate(counts.items())}


def origins(converted: Rows, names: Iterable[str]) -> dict[str, tuple[str, Tensor]]:
    """By new name: which of the `numbered` tensors it comes from, and which of that one's rows."""
    names = list(names)
    flat = {name: each.flatten() for name, each in converted.items()}
    return {name: (names[int(each[0]) >> 32], each % 2**32) for name, each in flat.items()}


def by_diffusers(class_name: str, rows: Rows, config: Any) -> Rows:
    if not (loadable := SINGLE_FILE_LOADABLE_CLASSES.get(class_name)):
        return rows
    converted = loadable["checkpoint_mapping_fn"](checkpoint=rows, config=config)
    return {name: each.unique_consecutive() for name, each in converted.items() if each is not None}


def renamed(rows: Rows, rules: Rules) -> Rows:
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules.items()]

    def rename(name: str) -> str:
        for pattern, replacement in compiled:
            name = pattern.sub(replacement, name) if pattern.search(name) else name
        return name

    return {rename(name): each for name, each in rows.items()}
