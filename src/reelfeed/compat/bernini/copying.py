"""Copying latents and features out of Bernini's rows. Tensors are loaded weights-only."""

import io
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from reelfeed import storage
from reelfeed.cache.keys import Keys, make_keys
from reelfeed.compat.bernini.rows import COLUMNS, ROWS_AT_ONCE, Place, StoredMedium
from reelfeed.editing.messages import Medium
from reelfeed.editing.template import MERGE_SIZE
from reelfeed.encoding.latents import Failures
from reelfeed.encoding.session import Session
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.runtime.encoders import normalisation
from reelfeed.planning import Plan
from reelfeed.progress import progress_bar
from reelfeed.tables import byte_rows

_BUFFER_BYTES = 1 << 22


class _Unusable(ReelfeedError):
    """One medium cannot be copied."""


def copy_latents(session: Session, plan: Plan) -> tuple[Keys, Failures]:
    """Stores each medium's latents, normalised as the model's VAE config says."""
    model, posterior = session.model, session.settings.posterior
    shift, scale = normalisation(model.checkpoint.configs["vae"], torch.device("cpu"))

    def convert(stored: StoredMedium) -> dict[str, Tensor]:
        moments = _load(stored.moments).float()
        if moments.shape[1] != 2 * model.spec.latent_channels:
            raise SettingsError(
                f"These rows hold latents of {moments.shape[1] // 2} channels, and {model.name} takes "
                f"{model.spec.latent_channels}. Use the model that encoded them."
            )
        medium = Medium.from_moments("video", moments)
        assert medium.latents is not None and medium.latent_std is not None
        fields = {"latents": (medium.latents - shift) * scale, "latent_std": medium.latent_std * scale}
        return fields if posterior == "sample" else {"latents": fields["latents"]}

    shared = {"entry": "stored latents", "posterior": posterior, "formula": [shift.tolist(), scale.tolist()]}
    keys, failures, num_missing = _copy(session, plan, shared, convert)
    session.report.latents_encoded = num_missing - len(failures)
    return keys, failures


def copy_features(session: Session, plan: Plan) -> tuple[Keys, Failures]:
    """Stores each medium's `features`, (t, h / 2, w / 2, D)."""

    def convert(stored: StoredMedium) -> dict[str, Tensor]:
        if stored.features is None or stored.grid is None:
            raise _Unusable("Its row holds no ViT features. Encode the row again, or leave --planner out.")
        t, h, w = stored.grid
        return {"features": _load(stored.features).reshape(t, h // MERGE_SIZE, w // MERGE_SIZE, -1)}

    return _copy(session, plan, {"entry": "stored features"}, convert)[:2]


def _copy(
    session: Session, plan: Plan, shared: dict[str, Any], convert: Callable[[StoredMedium], dict[str, Tensor]]
) -> tuple[Keys, Failures, int]:
    """Each medium's key, the keys that failed on any rank, and how many the cache lacked."""
    hashes = byte_rows(plan.catalog.table["content_hash"])[plan.clips.row]
    keys = make_keys({**shared, "dtype": session.settings.cache_dtype}, map(bytes, hashes))
    missing = session.missing(keys)
    # Runs of neighbours, so that each rank opens few files.
    own = np.array_split(missing, session.ranks.world_size)[session.ranks.rank]
    wanted = sorted(zip(map(Place.at, plan.files(own, "location")[0].to_pylist()), own.tolist(), strict=True))

    failures: Failures = {}
    with session.writer("stored") as writer, progress_bar("Copying", len(own)) as advance:
        for (_, medium), stored in zip(wanted, _read([place for place, _ in wanted]), strict=True):
            try:
                if stored is None or stored.content_hash() != hashes[medium].tobytes():
                    raise _Unusable("Its file changed after it was scanned. Run again.")
                if (entry := session.to_stored(convert(stored))) is None:
                    raise _Unusable("It holds values that are not finite. Encode it again.")
                writer.add(keys[medium].tobytes(), entry)
            except _Unusable as error:
                failures[keys[medium].tobytes().hex()] = str(error)
            advance(1)
    return (
        keys,
        {key: reason for part in session.gather(failures) for key, reason in part.items()},
        len(missing),
    )


def _read(places: Sequence[Place]) -> Iterator[StoredMedium | None]:
    """The media at sorted places, in one pass over each file. None for one that is no longer there."""
    for location, in_file in itertools.groupby(places, lambda place: place.file):
        rows, row, number = _rows(location), dict[str, Any](), 0
        for place in in_file:
            while number < place.row:
                row, number = next(rows, {}), number + 1
            try:
                yield StoredMedium.of(row, place.kind, place.number)
            except IndexError:
                yield None


def _rows(location: str) -> Iterator[dict[str, Any]]:
    try:
        with storage.open_file(location) as stream:
            file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=_BUFFER_BYTES)
            columns = [name for name in COLUMNS if name in file.schema_arrow.names]
            for batch in file.iter_batches(ROWS_AT_ONCE, columns=columns):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise ReelfeedError(
            f"{location} can no longer be read ({error}). Restore it, and run again."
        ) from error


def _load(saved: bytes) -> Tensor:
    try:
        tensor = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError):
        tensor = None
    if not isinstance(tensor, Tensor):
        raise _Unusable("It is damaged, or holds more than a tensor, which is never loaded. Encode it again.")
    return tensor.detach()
