"""What can be said of a dataset's batches before any is read, and even before it is encoded."""

import pyarrow.compute as pc

from reelfeed.cache import Cache
from reelfeed.editing.cache import EditingIndex
from reelfeed.planning import BaseDataset, Plan
from reelfeed.scheduling import Mixture, Schedule, ScheduleSettings
from reelfeed.synthetic.latent_samples import TEXT_TOKENS

_BYTES_PER_TOKEN = 3  # Few tokenizers do worse, in any language.
_MOST_TEXT_TOKENS = 512


def schedule_of(dataset: BaseDataset, settings: ScheduleSettings, max_latent_frames: int | None) -> Schedule:
    """Samples with sources count with all of them, though dropout leaves some out."""
    if isinstance(dataset, Cache) and dataset.is_editing:
        workload = EditingIndex(dataset).workload("train", (0, 0, 0), max_latent_frames, has_planner=False)
    else:
        workload = dataset.workload()
    return Schedule(Mixture([workload]), settings, world_size=1)


def longest_text_tokens(dataset: BaseDataset) -> int:
    if isinstance(dataset, Plan):
        longest_bytes = pc.max(pc.binary_length(pc.list_flatten(dataset.catalog.table["captions"]))).as_py()
        return min(int(longest_bytes or 0) // _BYTES_PER_TOKEN + 2, _MOST_TEXT_TOKENS)
    if isinstance(dataset, Cache):
        texts = [field for field in dataset.distinct_fields() if field.name in dataset.spec.text_padding]
        return max([1, *(field.shape[0] for field in texts)])
    return TEXT_TOKENS[-1]
