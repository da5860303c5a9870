"""NeMo Automodel's names for tensors, and batches as its image and video loaders give them."""

from typing import Any

import numpy as np
import torch

from reelfeed.errors import SettingsError
from reelfeed.loading.latents import LatentReader
from reelfeed.loading.mixing import Mix, describe_rows
from reelfeed.loading.reader import Batch, Reader, choose_captions

# NeMo's name -> ours, and the number of axes without the batch's.
LATENT_FIELDS = {
    "latent": ("latents", 3),
    "video_latents": ("latents", 4),
    "image_embeds": ("image_embeds", 2),
    "audio_latents": ("audio_latents", 3),
}
TEXT_FIELDS = {
    "prompt_embeds": ("text_embeds", 2),
    "text_embeddings": ("text_embeds", 2),
    "text_mask": ("text_mask", 1),
    "text_embeddings_2": ("text_embeds_2", 2),
    "text_mask_2": ("text_mask_2", 1),
    "pooled_prompt_embeds": ("pooled_embeds", 1),
    "clip_hidden": ("clip_hidden", 2),
    "audio_text_embeddings": ("audio_text_embeddings", 2),
}
# HunyuanVideo 1.5's second text, as its family names it.
GLYPH_FIELDS = {"text_embeds_2": "glyph_embeds", "text_mask_2": "glyph_mask"}
# A batch has the last name of each text field above. Every other key, such as weight, keeps its own.
_BATCH_NAMES = {ours: theirs for theirs, (ours, _) in TEXT_FIELDS.items()}
_IMAGE_TEXT_MULTIPLE = 8


class NemoCollate:
    """Gives the image keys for a family that knows only images, and the video keys for any other."""

    def __init__(self, reader: Reader) -> None:
        if not isinstance(reader, LatentReader) or reader.pack or not (spec := reader.datasets[0].spec):
            raise SettingsError(
                "`collate='nemo'` renames stacked latents. Load a cache that a model encoded, without `pack`."
            )
        self._spec = spec
        self._datasets, self._caption_dropout = reader.datasets, reader.settings.caption_dropout
        if spec.fps is None:  # Padding afterwards would copy the whole batch.
            reader.text_multiples["text_embeds"] = _IMAGE_TEXT_MULTIPLE

    def __call__(self, batch: Batch) -> Batch:
        renamed = {_BATCH_NAMES.get(key, key): value for key, value in batch.items()}
        renamed |= {
            _BATCH_NAMES[name]: batch[glyphs] for name, glyphs in GLYPH_FIELDS.items() if glyphs in batch
        }
        latents = renamed.pop("latents")
        if self._spec.fps is not None:
            return {"video_latents": latents, "data_type": "video", **renamed}
        for key in renamed.keys() & {"text_embeddings", "text_mask"}:
            text = renamed[key]
            if extra := -text.shape[1] % _IMAGE_TEXT_MULTIPLE:  # It is stored at a fixed length.
                renamed[key] = torch.cat([text, text.new_zeros(len(text), extra, *text.shape[2:])], dim=1)
        metadata = self._metadata(batch)
        return {"image_latents": latents[:, :, 0], "data_type": "image", "metadata": metadata, **renamed}

    def _metadata(self, batch: Batch) -> dict[str, Any]:
        """Sizes are width and height, and offsets left and top."""
        rows, seeds = describe_rows(Mix(tuple(self._datasets)), batch), batch["seed"].numpy()
        captions = [row["captions"] or [""] for row in rows]

        dataset = self._datasets[batch["dataset_id"].tolist()[0]]
        height, width = (side * self._spec.space_ratio for side in batch["latents"].shape[-2:])
        bucket_id = int((dataset.buckets == (1, height, width)).all(axis=1).argmax())
        crop = np.array([[width, height]] * len(rows))
        original = np.array([[row.get("width") or width, row.get("height") or height] for row in rows])
        covering = (original * (crop / original).max(axis=1, keepdims=True)).astype(np.int64)
        offsets = (np.maximum(covering - crop, 0) // 2).tolist()

        def stored(name: str, otherwise: list[Any]) -> list[Any]:
            """A cache that was imported has NeMo's own values."""
            return [
                other if row.get(name) is None else row[name]
                for row, other in zip(rows, otherwise, strict=True)
            ]

        return {
            "prompts": choose_captions(captions, seeds, self._caption_dropout),
            "image_paths": [row["path"] or "" for row in rows],
            "bucket_ids": stored("bucket_id", [bucket_id] * len(rows)),
            "aspect_ratios": stored("aspect_ratio", [width / height] * len(rows)),
            "crop_resolution": torch.from_numpy(crop),
            "original_resolution": torch.from_numpy(original),
            "crop_offset": torch.from_numpy(np.array(stored("crop_offset", offsets))),
        }
