"""Batches with the keys of NeMo Automodel's text-to-image and text-to-video loaders."""

from typing import Any

import numpy as np
import torch

from reelfeed.errors import SettingsError
from reelfeed.loading.describing import describe_rows
from reelfeed.loading.entries import choose_variants, is_dropped
from reelfeed.loading.latents import LatentReader
from reelfeed.loading.reader import Batch, Reader

# Every other key, such as text_mask, image_embeds, clip_hidden or weight, keeps its name.
_NAMES = {
    "text_embeds": "text_embeddings",
    "text_embeds_2": "text_embeddings_2",
    "pooled_embeds": "pooled_prompt_embeds",
}
_IMAGE_TEXT_MULTIPLE = 8


class NemoCollate:
    """Gives the image keys for a family that knows only images, and the video keys for any other."""

    def __init__(self, reader: Reader) -> None:
        if not isinstance(reader, LatentReader) or reader.pack:
            raise SettingsError("collate='nemo' renames stacked latents. Load a cache, without pack.")
        self._datasets, self._caption_dropout = reader.datasets, reader.settings.caption_dropout

    def __call__(self, batch: Batch) -> Batch:
        renamed = {_NAMES.get(key, key): value for key, value in batch.items()}
        latents = renamed.pop("latents")
        if self._datasets[0].spec.fps is not None:
            return {"video_latents": latents, "data_type": "video", **renamed}
        if extra := -renamed["text_embeddings"].shape[1] % _IMAGE_TEXT_MULTIPLE:
            for key in renamed.keys() & {"text_embeddings", "text_mask"}:
                text = renamed[key]
                renamed[key] = torch.cat([text, text.new_zeros(len(text), extra, *text.shape[2:])], dim=1)
        metadata = self._metadata(batch)
        return {"image_latents": latents[:, :, 0], "data_type": "image", "metadata": metadata, **renamed}

    def _metadata(self, batch: Batch) -> dict[str, Any]:
        """Sizes are width and height, and offsets left and top."""
        rows, seeds = describe_rows(self._datasets, batch), batch["seed"].numpy()
        captions = [row["captions"] or [""] for row in rows]
        variants = choose_variants(seeds, np.array([len(each) for each in captions]))
        dropped = is_dropped(seeds, self._caption_dropout)

        dataset = self._datasets[batch["dataset_id"][0]]
        height, width = (side * dataset.spec.space_ratio for side in batch["latents"].shape[-2:])
        bucket_id = int((dataset.buckets == (1, height, width)).all(axis=1).argmax())
        crop = torch.tensor([[width, height]] * len(rows))
        original = torch.tensor([[row.get("width") or width, row.get("height") or height] for row in rows])
        covering = (original * (crop.double() / original).amax(dim=1, keepdim=True)).floor().long()
        return {
            "prompts": ["" if dropped[row] else each[variants[row]] for row, each in enumerate(captions)],
            "image_paths": [row["path"] or "" for row in rows],
            "bucket_ids": [bucket_id] * len(rows),
            "aspect_ratios": [width / height] * len(rows),
            "crop_resolution": crop,
            "original_resolution": original,
            "crop_offset": (covering - crop).clamp(min=0) // 2,
        }
