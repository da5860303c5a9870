"""VeOmni's entry point for dummy data."""

import re

import torch
from torch.utils.data import Dataset

from reelfeed.errors import SettingsError
from reelfeed.synthetic.datasets import Item, SyntheticDataset, dataset

__all__ = ["build_dummy_dataset"]

_THEIR_NAMES = {"kind": "task_type", "seq_length": "max_seq_len"}
_OF_ONE_SIZE = ("wan_t2v", "qwen_image", "qwen_image_padding")


class _DummyDataset(Dataset[list[Item]]):
    def __init__(self, items: SyntheticDataset) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> list[Item]:
        item = self._items[index]
        # VeOmni's collator starts a sequence wherever the first row is 0, as it is all over a leading image.
        if (
            (positions := item.get("position_ids")) is not None
            and positions.ndim == 2
            and positions[0, 1] == 0
        ):
            item["position_ids"] = torch.arange(positions.shape[1]).repeat(3, 1)
        return [item]


def build_dummy_dataset(task_type: str, size: int, max_seq_len: int) -> Dataset[list[Item]]:
    """Takes the place of VeOmni's function of this name.

    Args:
        task_type: A kind of `rf.synthetic.dataset`, such as text, qwen2vl or wan_t2v.
        size: The number of items.
        max_seq_len: The tokens in an item. The diffusion kinds have one size, and pass it over.

    Returns:
        A torch dataset, whose every item is a list of one dict of tensors.
    """
    try:
        is_fixed = task_type in _OF_ONE_SIZE
        return _DummyDataset(dataset(task_type, size) if is_fixed else dataset(task_type, size, max_seq_len))
    except SettingsError as error:
        message = re.sub("(?<=`)(kind|seq_length)", lambda name: _THEIR_NAMES[name[0]], str(error))
        raise SettingsError(message.replace("of the kind", "for the `task_type`")) from None
