"""The latent stage: every distinct clip, once."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from reelfeed import media
from reelfeed.cache.keys import Keys, make_keys
from reelfeed.devices import release_memory
from reelfeed.encoding.decoding import Decoded, DecodeGroups, decode_ahead
from reelfeed.encoding.session import Session
from reelfeed.planning import Plan
from reelfeed.progress import progress_bar
from reelfeed.tables import byte_rows
from reelfeed.workers import usable_cores

if TYPE_CHECKING:
    from torch import Tensor

Failures = dict[str, str]  # a key in hex -> why it was not stored

_MOST_DEFAULT_WORKERS = 8
_MOST_OPEN_BATCHES = 8
_NOT_FINITE = "Its latents are not finite, even in float32. Check the VAE's weights and --cache-dtype."


def encode_latents(session: Session, plan: Plan) -> tuple[Keys, Failures]:
    """Stores the plan's latents. Returns each sample's key, and the keys that failed on any rank."""
    keys = latent_keys(session, plan)
    missing = session.missing(keys)
    failures: Failures = {}
    seconds = 0.0
    if len(missing):
        passes = DecodeGroups.of(plan, missing)
        groups = passes.share(plan, session.ranks.rank, session.ranks.world_size)
        if len(groups):
            failures = _store(session, plan, keys, passes, groups)
            release_memory(session.device)
            seconds = sum(session.report.stage_seconds.values())
    results = session.gather([failures, seconds])
    failures = {key: reason for own_failures, _ in results for key, reason in own_failures.items()}
    session.report.latents_encoded = len(missing) - len(failures)
    if session.report.latents_encoded:
        session.report.clips_per_second = session.report.latents_encoded / max(
            seconds for _, seconds in results
        )
    return keys, failures


def latent_keys(session: Session, plan: Plan) -> Keys:
    clips = plan.clips
    # Times in lowest terms, so that equal clips get equal keys under any clock. A picture has no pace.
    steps = clips.step_ticks * (clips.valid_frames > 1)
    times = np.stack([clips.start_ticks, steps, np.full(len(plan), plan.clock.ticks_per_unit)], axis=1)
    times //= np.gcd.reduce(times, axis=1, keepdims=True)
    counts_frames = plan.clock.counts_frames & times[:, :2].any(1)
    numbers = np.column_stack([plan.buckets[plan.bucket_ids], clips.valid_frames, times, counts_frames])
    contents = byte_rows(plan.catalog.table["content_hash"])[clips.row]
    shared = {
        "entry": "latents",
        "encoder": session.model.latent_identity(),
        "posterior": session.settings.posterior,
        "dtype": session.settings.cache_dtype,
        "decode_version": media.DECODE_VERSION,
        "background": plan.settings.background,
    }
    return make_keys(
        shared, map(bytes, np.hstack([contents, numbers.astype("<i8", order="C").view(np.uint8)]))
    )


def _store(
    session: Session, plan: Plan, keys: Keys, passes: DecodeGroups, groups: NDArray[np.intp]
) -> Failures:
    import torch

    from reelfeed.encoding.vae import VaeRunner

    vae = VaeRunner(session, int(passes.pixels[groups].sum()))
    source_sizes = np.stack(
        [plan.catalog.table[side].fill_null(0).to_numpy() for side in ("height", "width")], axis=1
    )
    num_workers = session.settings.decode_workers or min(usable_cores(), _MOST_DEFAULT_WORKERS)
    failures: Failures = {}
    vae_seconds, start = 0.0, time.perf_counter()
    with (
        session.writer(vae.dtype) as writer,
        progress_bar("Encoding latents", int(np.diff(passes.bounds)[groups].sum())) as advance,
        contextlib.closing(
            decode_ahead(plan, passes, groups, num_workers, session.device.type == "cuda")
        ) as decoded,
    ):

        def fail(sample_id: int, reason: str) -> None:
            failures[keys[sample_id].tobytes().hex()] = reason
            advance(1)

        for batch in _batches(decoded, vae.batch_size, fail):
            began = time.perf_counter()
            sizes = torch.tensor(source_sizes[plan.clips.row[list(batch)]], dtype=torch.int64)
            entries = vae.encode(list(batch.values()), sizes)
            vae_seconds += time.perf_counter() - began
            for sample_id, entry in zip(batch, entries, strict=True):
                if entry is None:
                    fail(sample_id, _NOT_FINITE)
                else:
                    writer.add(keys[sample_id].tobytes(), entry)
                    advance(1)
    other_seconds = time.perf_counter() - start - vae_seconds - writer.waited_seconds
    session.report.stage_seconds = {
        "decode": other_seconds,
        "vae": vae_seconds,
        "write": writer.waited_seconds,
    }
    return failures


def _batches(
    decoded: Iterable[Decoded], batch_size: Callable[["Tensor"], int], fail: Callable[[int, str], None]
) -> Iterator[dict[int, "Tensor"]]:
    """Clips of one shape, by sample id."""
    filling: dict[tuple[int, ...], dict[int, Tensor]] = {}
    for sample_id, pixels, reason in decoded:
        if pixels is None:
            fail(sample_id, reason)
            continue
        batch = filling.setdefault(pixels.shape, {})
        batch[sample_id] = pixels
        if len(batch) >= batch_size(pixels):
            yield filling.pop(pixels.shape)
        elif len(filling) > _MOST_OPEN_BATCHES:  # Shapes come in runs, so the oldest has had its turn.
            yield filling.pop(next(iter(filling)))
    yield from filling.values()
