"""A user's own score for each clip, from a function that runs in this process. It becomes a column."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from reelfeed import media
from reelfeed.cache.keys import keys_to_arrow, make_keys
from reelfeed.catalog.filtering import COLUMN
from reelfeed.catalog.remembering import KEY, Memory, Places, Row, recall_or_work_out
from reelfeed.datasets import ScanSettings
from reelfeed.encoding.decoding import Decoded, DecodeGroups, decode_ahead, default_workers
from reelfeed.encoding.files import file_identities, identify_files
from reelfeed.encoding.latents import in_batches
from reelfeed.errors import SettingsError
from reelfeed.planning import ClipTable, Plan
from reelfeed.planning.changing import with_user_column
from reelfeed.progress import progress_bar
from reelfeed.settings import warn_on_rank0
from reelfeed.workers import Ranks

if TYPE_CHECKING:
    from torch import Tensor

_SCHEMA = pa.schema({KEY.name: KEY.type, "score": pa.float64(), "reason": pa.string()})
_BATCH_PIXELS, _MOST_BATCH_CLIPS = 1 << 22, 64


def score_plan(plan: Plan, name: str, function: Any, identity: str | None, distributed: bool) -> Plan:
    _check(plan, name, function, identity)
    with Ranks.together(distributed) as ranks:
        catalog = identify_files(plan, ranks, False) if plan.catalog.settings.trust_table else plan.catalog
        fields = {field.name: getattr(plan, field.name) for field in dataclasses.fields(ClipTable)}
        table = dataclasses.replace(ClipTable(**fields), catalog=catalog)
        memory = Memory(identity and f"scores/v1-{xxhash.xxh3_128_hexdigest(identity.encode())}", _SCHEMA)
        keys = _keys(table)
        found = recall_or_work_out(
            memory,
            keys,
            ["score", "reason"],
            np.zeros(len(plan)),
            lambda places: _score(table, places, keys, function, memory),
            ranks,
        )
    if len(failed := np.flatnonzero(found["reason"].is_valid())):
        warn_on_rank0(
            f"Samples that cannot be decoded, and so have NaN for {name!r}: {len(failed):,}, such as in "
            f"{plan.files(failed[0], 'path')[0][0]}. {found['reason'][failed[0]]}"
        )
    return with_user_column(plan, COLUMN + name, found["score"].to_numpy())


def _check(plan: Plan, name: Any, function: Any, identity: Any) -> None:
    if not (isinstance(name, str) and name.isidentifier()):
        raise SettingsError(f"A score's name is one word, such as 'aesthetic', not {name!r}.")
    ScanSettings(columns=(name,))  # It refuses the names that a batch has already.
    if not callable(function):
        raise SettingsError(f"The score {name!r} needs a function of pixels, not {function!r}.")
    if identity is not None and not (
        isinstance(identity, str) and identity.strip() and identity.isprintable()
    ):
        raise SettingsError(f"`identity` must be a line of text such as 'aesthetic@1', not {identity!r}.")
    if plan.catalog.encoded:
        raise SettingsError("This dataset holds latents in place of media, so it has no pixels to score.")


def _keys(table: ClipTable) -> pa.Array:
    """They cover all that a clip's pixels depend on."""
    clips = table.clips
    shared = {
        "decode_version": media.DECODE_VERSION,
        "background": table.settings.background,
        "clock": dataclasses.astuple(table.clock),
    }
    numbers = [table.buckets[table.bucket_ids], table.boxes(np.arange(len(clips.row)))]
    numbers += [clips.valid_frames, clips.start_ticks, clips.step_ticks]
    contents = file_identities(table.catalog.table, "content_hash")[np.asarray(clips.row)]
    rows = np.hstack([contents, np.column_stack(numbers).astype("<i8", order="C").view(np.uint8)])
    return keys_to_arrow(make_keys(shared, map(bytes, rows)))


def _score(
    table: ClipTable, places: Places, keys: pa.Array, function: Callable[["Tensor"], Any], memory: Memory
) -> Generator[Row, None, None]:
    import torch

    def batch_size(pixels: "Tensor") -> int:
        return min(_MOST_BATCH_CLIPS, _BATCH_PIXELS // (pixels.numel() // 3))

    decoding = decode_ahead(table, DecodeGroups.of(table, places), default_workers(), pin_memory=False)
    with contextlib.closing(decoding) as decoded, progress_bar("Scoring", len(places)) as advance:
        began = time.monotonic()
        for batch in in_batches(decoded, batch_size):
            if isinstance(batch, Decoded):
                rows = [{KEY.name: keys[batch.clip_id].as_py(), "reason": batch.reason}]
            else:
                with torch.no_grad():
                    scores = _as_numbers(function(torch.stack(list(batch.values()))), len(batch))
                rows = [
                    {KEY.name: keys[clip].as_py(), "score": score}
                    for clip, score in zip(batch, scores.tolist(), strict=True)
                ]
                memory.add(rows, time.monotonic() - began)
                began = time.monotonic()
            advance(len(rows))
            yield from rows


def _as_numbers(result: Any, num_clips: int) -> NDArray[np.float64]:
    import torch

    found = f"a {type(result).__name__}"
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        numbers = torch.as_tensor(result, dtype=None if torch.is_tensor(result) else torch.float64)
        if numbers.shape in ((num_clips,), (num_clips, 1)):
            return np.asarray(numbers.detach().cpu().double().reshape(-1).numpy())
        found = f"the shape {tuple(numbers.shape)}"
    raise SettingsError(
        f"Your scoring function returned {found} for a batch of {num_clips}. It must return one number for "
        "each clip, as a tensor, an array or a list."
    )
