"""Where a layer's rows go when a family renames, stacks, splits or reorders layers for another tool.

A family says that for a LoRA alone. Passing it one whose up matrix holds the rows' numbers says it for
anything else that has a value for each row.
"""

import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from reelfeed.families.spec import LoraLayers

Rename = Callable[[LoraLayers], LoraLayers]
# By new name: the layers that its rows come from, in order, each with the numbers of those rows.
Sources = dict[str, list[tuple[str | None, Tensor]]]


def trace_rows(num_rows: Mapping[str, int], rename: Rename) -> Sources:
    """Rows of a layer that is not in `num_rows` come from None."""
    names, span = [None, *num_rows], max(num_rows.values())
    numbered = {
        name: (torch.ones(1, 1).double(), (place * span + torch.arange(count)).double()[:, None])
        for place, (name, count) in enumerate(num_rows.items(), 1)
    }
    sources: Sources = {}
    for name, (_, up) in rename(numbered).items():
        runs = itertools.groupby(up.sum(1).long().tolist(), lambda number: number // span)
        sources[name] = [(names[place], torch.tensor(list(run)) % span) for place, run in runs]
    return sources


def gather_rows(values: Mapping[str, Tensor], rename: Rename) -> dict[str, Tensor]:
    """One value for each row of these layers, under the new names."""
    sources = trace_rows({name: len(each) for name, each in values.items()}, rename)
    gathered = {}
    for name, parts in sources.items():
        if any(source is None for source, _ in parts):
            given = next(source for source, _ in parts if source)
            raise ValueError(f"{given} is only a part of ComfyUI's layer {name}")
        gathered[name] = torch.cat([values[str(source)][rows] for source, rows in parts])
    return gathered
