"""Importing a NeMo Automodel cache: one `torch.save` file for each sample, loaded weights-only."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from reelfeed import storage
from reelfeed.cache import leases
from reelfeed.cache.dataset import Cache
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.index import Index
from reelfeed.cache.keys import KEY_BYTES, make_keys
from reelfeed.cache.manifest import Contents, write_manifest
from reelfeed.cache.parts import withdraw_all
from reelfeed.cache.tensorfile import Stored
from reelfeed.cache.writer import ShardWriter
from reelfeed.compat.nemo.keys import LATENT_FIELDS, TEXT_FIELDS
from reelfeed.errors import NoSamplesError, ReelfeedError
from reelfeed.families import Cost, ModelSpec, TextPadding
from reelfeed.progress import progress_bar

Fields = dict[str, Tensor]

_DESCRIPTION = pa.schema(
    {
        "path": pa.string(),
        "start_seconds": pa.float64(),
        "end_seconds": pa.float64(),
        "captions": pa.list_(pa.string()),
        "width": pa.int32(),
        "height": pa.int32(),
    }
)
_USUAL_TIME_RATIO = 4


class _UnusableError(Exception):
    """One sample cannot be imported."""


def import_nemo(source: str, location: str, spec: ModelSpec | None) -> Cache:
    """With a model's `spec`, the tensors are checked against it. Without, a spec is made from them."""
    source = storage.absolute(source)
    storage.refuse_inside(location, source, "cache")
    shards = _read_json(source, "metadata.json", "shards")
    folder = CacheFolder.create(location)
    keys = {"latents": bytearray(), "texts": bytearray()}
    shapes: list[int] = []
    descriptions: dict[str, list[Any]] = {name: [] for name in _DESCRIPTION.names}
    failed = []
    with leases.writing(folder):
        index = Index(folder)
        index.save()
        stored = set(index.table["key"].to_pylist())
        with ShardWriter(folder, {"imported_from": "NeMo Automodel"}) as writer:
            for item in _items(source, shards):
                try:
                    latents, text = _load(source, item)
                    spec = spec or _infer_spec(item, latents, text)
                    shape = _pixel_shape(item, latents["latents"], spec)
                    text = _unpad(text, spec)
                except _UnusableError as error:
                    failed.append({"path": str(item["cache_file"]), "reason": str(error)})
                    continue
                for slot, fields in (("latents", latents), ("texts", text)):
                    key, entry = _keyed(fields)
                    keys[slot] += key
                    if key not in stored:
                        stored.add(key)
                        writer.add(key, entry)
                shapes += shape
                for name, value in _describe(item).items():
                    descriptions[name].append(value)
        if spec is None or not shapes:
            raise NoSamplesError(
                f"{source} holds no sample that can be imported", pa.Table.from_pylist(failed)
            )

        buckets, bucket_ids = np.unique(np.reshape(shapes, (-1, 3)), axis=0, return_inverse=True)
        ones = np.ones(len(bucket_ids), np.int32)
        contents = Contents(
            spec=spec,
            buckets=buckets,
            columns={"bucket_ids": bucket_ids.astype(np.int32), "repeats": ones, "held_out": ones == 0},
            slots={slot: (np.reshape(joined, (-1, KEY_BYTES)), None) for slot, joined in keys.items()},
            empty_text=None,
            descriptions=pa.table(descriptions, _DESCRIPTION),
            provenance={"imported_from": "NeMo Automodel", "failed": failed},
        )
        name = write_manifest(Index(folder), contents)
        withdraw_all(folder)
        return Cache(location, name)


def _read_json(source: str, name: str, key: str | None = None) -> list[Any]:
    location = storage.join(source, name)
    try:
        content = json.loads(storage.read_bytes(location))
        return list(content[key] if key else content)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ReelfeedError(
            f"{location} is missing or is not NeMo Automodel's ({error}). Give the folder that its "
            "preprocessing wrote, with metadata.json in it."
        ) from error


def _items(source: str, shards: list[str]) -> Iterator[dict[str, Any]]:
    for shard in shards:
        items = _read_json(source, _last_parts(shard, 1)[0])
        with progress_bar(f"Importing {shard}", len(items)) as advance:
            for item in items:
                if not (isinstance(item, dict) and "cache_file" in item and _bucket(item)):
                    raise ReelfeedError(
                        f"{shard} has an item without cache_file or bucket_resolution. Redo it."
                    )
                yield item
                advance(1)


def _last_parts(path: str, count: int) -> list[str]:
    return [part for part in re.split(r"[\\/]", path) if part != ".."][-count:]


def _bucket(item: dict[str, Any]) -> Any:
    return item.get("bucket_resolution") or item.get("crop_resolution")


def _load(source: str, item: dict[str, Any]) -> tuple[Fields, Fields]:
    # The stored path is another machine's. The file lies in <width>x<height>/, or at the top.
    places = [storage.join(source, *_last_parts(item["cache_file"], count)) for count in (2, 1)]
    location = next(filter(storage.exists, places), None)
    if location is None:
        raise _UnusableError(f"It is not at {places[0]}. Copy it there.")
    data = storage.read_bytes(location)
    try:
        saved = dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except Exception as error:  # A damaged file can raise nearly anything.
        raise _UnusableError(
            "It is damaged, or holds objects other than tensors. Preprocess it again."
        ) from error
    if "context_latents" in saved:
        raise _UnusableError("It is an editing sample. Encode those from their files, with `control`.")

    latents, text = (
        {
            ours: saved[theirs][0] if saved[theirs].ndim > ndim else saved[theirs]
            for theirs, (ours, ndim) in names.items()
            if isinstance(saved.get(theirs), Tensor)
        }
        for names in (LATENT_FIELDS, TEXT_FIELDS)
    )
    if "latents" not in latents or "text_embeds" not in text:
        raise _UnusableError("It lacks latents or text embeddings. Preprocess it again.")
    if not all(tensor.isfinite().all() for tensor in (*latents.values(), *text.values())):
        raise _UnusableError("It holds values that are not finite. Preprocess it again.")
    if latents["latents"].ndim == 3:
        latents["latents"] = latents["latents"][:, None]
    return latents, text


def _infer_spec(item: dict[str, Any], latents: Fields, text: Fields) -> ModelSpec:
    """Enough for the loader, which then gives the tensors as NeMo stored them."""
    channels, frames, height, _ = latents["latents"].shape
    space_ratio = _bucket(item)[1] // height
    patch = 2 if space_ratio <= 8 else 1
    with_tokens = text.keys() - {"pooled_embeds"}
    return ModelSpec(
        family=f"nemo:{item.get('model_type')}",
        latent_channels=channels,
        space_ratio=space_ratio,
        time_ratio=(item.get("num_frames", 0) - 1) // (frames - 1)
        if frames > 1 and "num_frames" in item
        else _USUAL_TIME_RATIO,
        patch=(1, patch, patch),
        pixel_multiple=space_ratio * patch,
        fps=0 if "video_path" in item or frames > 1 else None,  # NeMo keeps no rate.
        default_resolution=_bucket(item)[1],
        cost=Cost(0, 1, 0),
        text_shapes={
            name: (-1, *x.shape[1:]) if name in with_tokens else tuple(x.shape) for name, x in text.items()
        },
        text_padding={name: TextPadding(None) for name in sorted(with_tokens)},
    )


def _pixel_shape(item: dict[str, Any], latents: Tensor, spec: ModelSpec) -> tuple[int, int, int]:
    width, height = _bucket(item)
    shape = spec.frames.count_frames(latents.shape[1]), height, width
    if tuple(latents.shape) != spec.latent_shape(*shape):
        raise _UnusableError(
            f"Its latents are {tuple(latents.shape)}, and {spec.family} has {spec.latent_shape(*shape)} at "
            f"{width}x{height}. Name the model that made the cache."
        )
    return shape


def _unpad(text: Fields, spec: ModelSpec) -> Fields:
    """Cuts off the padding that the loader puts back."""
    text = dict(text)
    for name, padding in spec.text_padding.items():
        if name not in text or text[name].shape[1:] != spec.text_shapes[name][1:]:
            raise _UnusableError(
                f"It has no {name} of shape {spec.text_shapes[name]}, as {spec.family} needs."
            )
        if padding.mask in text:
            text[name] = text[name][text.pop(padding.mask).bool()]
        elif padding.length:
            text[name] = text[name][: max(text[name].any(1).nonzero()[:, 0].tolist(), default=0) + 1]
    return text


def _keyed(fields: Fields) -> tuple[bytes, dict[str, Stored]]:
    """NeMo records no identity of its encoders, so the tensors themselves give the key."""
    entry = {name: Stored.of(fields[name]) for name in sorted(fields)}
    layout = {name: [dtype, shape] for name, (dtype, shape, _) in entry.items()}
    return make_keys(
        {"entry": "imported", "layout": layout}, [b"".join(x.data for x in entry.values())]
    ).tobytes(), entry


def _describe(item: dict[str, Any]) -> dict[str, Any]:
    width, height = item.get("original_resolution") or _bucket(item)
    return {
        "path": item.get("image_path") or item.get("video_path") or item["cache_file"],
        "start_seconds": None,
        "end_seconds": None,
        "captions": [item.get("prompt") or ""],
        "width": width,
        "height": height,
    }
