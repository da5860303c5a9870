"""The mask stage: each loss mask at the size of its sample's latents."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from reelfeed import media
from reelfeed.cache.keys import Keys, make_keys
from reelfeed.catalog.probing import require_unchanged
from reelfeed.encoding.latents import Failures
from reelfeed.encoding.session import Session
from reelfeed.errors import MediaError
from reelfeed.planning import Plan
from reelfeed.tables import byte_rows
from reelfeed.workers import SupervisedPool, map_ahead, usable_cores


def encode_masks(session: Session, plan: Plan) -> tuple[Keys, Failures]:
    """Stores a mask for every sample, all ones where the file has none."""
    import torch

    sizes = plan.buckets[plan.bucket_ids, 1:] // session.model.spec.space_ratio
    contents = byte_rows(plan.catalog.table["mask_hash"])[plan.clips.row]
    shared = {"entry": "mask", "dtype": session.settings.cache_dtype, "decode_version": media.DECODE_VERSION}
    keys = make_keys(shared, map(bytes, np.hstack([contents, sizes.astype("<i8", order="C").view(np.uint8)])))
    own = session.missing(keys)[session.ranks.rank :: session.ranks.world_size]

    def read(sample_id: int) -> NDArray[np.uint8] | MediaError:
        mask = np.full((1, 3, *sizes[sample_id]), 255, np.uint8)
        try:
            if location := plan.catalog.table["mask_location"][plan.clips.row[sample_id]].as_py():
                pool.call(_read_mask, location, contents[sample_id].tobytes().hex(), outputs=[mask])
        except MediaError as error:
            return error
        return mask

    failures: Failures = {}
    with (
        SupervisedPool(usable_cores(), plan.catalog.settings.time_limit_seconds) as pool,
        session.writer("uint8") as writer,
    ):
        for key, mask in zip(keys[own], map_ahead(read, own, pool.capacity, 4 * pool.capacity), strict=True):
            if isinstance(mask, MediaError):
                failures[key.tobytes().hex()] = f"Its mask {mask.path} is unusable. {mask.reason}"
            elif entry := session.to_stored({"loss_mask": torch.from_numpy(mask[:, :1]) / 255}):
                writer.add(key.tobytes(), entry)
    return keys, {key: reason for part in session.gather(failures) for key, reason in part.items()}


def _read_mask(location: str, content_hash: str, outputs: Sequence[NDArray[np.uint8]]) -> None:
    """Runs in a worker process. What is transparent does not train."""
    with media.open_media(location, background=(0, 0, 0)) as opened:
        opened.read([media.FrameRequest(np.zeros(1, np.int64), outputs[0])])
    require_unchanged(location, None, content_hash)
