"""Importing a NeMo Automodel cache: one `torch.save` file for each sample, loaded weights-only."""

import contextlib
import io
import json
import logging
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import filelock
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from reelfeed import families, storage
from reelfeed.cache import leases
from reelfeed.cache.dataset import Cache
from reelfeed.cache.folder import CacheFolder, is_cache
from reelfeed.cache.index import Index
from reelfeed.cache.keys import KEY_BYTES, make_keys
from reelfeed.cache.manifest import Contents, damaged_files, write_manifest
from reelfeed.cache.parts import withdraw_all
from reelfeed.cache.tensorfile import Stored
from reelfeed.cache.writer import ShardWriter
from reelfeed.compat.nemo.keys import GLYPH_FIELDS, LATENT_FIELDS, TEXT_FIELDS
from reelfeed.errors import NoSamplesError, ReelfeedError
from reelfeed.families import Cost, ModelSpec, TextPadding
from reelfeed.progress import progress_bar
from reelfeed.workers import map_ahead

Fields = dict[str, Tensor]
_Loaded = tuple[Fields, Fields, dict[str, Any]]  # latents, text, and what else the file says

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
# What NeMo's batches of images say of each, which cannot be worked out again.
_IMAGE_DESCRIPTION = {
    "bucket_id": pa.int64(),
    "aspect_ratio": pa.float64(),
    "crop_offset": pa.list_(pa.int64()),
}
_USUAL_TIME_RATIO = 4
_IMPORT_VERSION = 1  # Raise it when the same files would give another cache.
_READ_THREADS = 4

_log = logging.getLogger(__name__)


class _UnusableError(Exception):
    """One sample cannot be imported."""


class _File(NamedTuple):
    item: dict[str, Any]
    """What NeMo's list says of it."""
    location: str
    version: str | None
    """None if it is missing."""


def import_cache(
    source: str | os.PathLike[str], cache: str | os.PathLike[str], model: str | os.PathLike[str] | None = None
) -> Cache:
    """Copies a NeMo Automodel cache into a reelfeed cache, and opens that. It encodes nothing.

    Only tensors are loaded from NeMo's files. If none has changed since the last import, none is read. A file
    that cannot be used is listed in the result's `failed`.

    Args:
        source: The folder or URL that NeMo's preprocessing wrote, with metadata.json in it.
        cache: The reelfeed cache's folder or URL.
        model: The model that made the latents. `train` needs it, to pad the text as that model expects.
            Without it, batches have the tensors as NeMo stored them.
    """
    source, location = storage.absolute(source), os.fspath(cache)
    storage.refuse_inside(location, source, "cache")
    spec = None if model is None else families.load(os.fspath(model)).spec
    shards = _read_json(source, "metadata.json", "shards")
    stamp = _stamp(source, shards, spec)
    with contextlib.suppress(ReelfeedError):  # Importing again mends it, or says what is wrong.
        if (known := Cache(location)).provenance.get("source_stamp") == stamp and _is_whole(known):
            return known
    _log.info("Copying the tensors of %s to %s.", source, location)
    return _copy(source, shards, location, spec, stamp)


def open_either(location: str | os.PathLike[str]) -> Cache:
    """A reelfeed cache, or else NeMo's by way of a copy in the user's cache folder."""
    source = storage.absolute(location)
    if is_cache(source):
        return Cache(source)
    copy = storage.writable_cache_dir("nemo") / storage.checksum([os.fsencode(source)])
    with filelock.FileLock(f"{copy}.lock"):  # One rank copies, and the others find it done.
        return import_cache(source, copy)


def _is_whole(cache: Cache) -> bool:
    """A user's cache folder gets cleaned out."""
    folder = CacheFolder(cache.location)
    missing = set(cache.shards) - folder.shard_sizes().keys()
    return not (cache.needs_repair or cache.shards_in_use(missing) or damaged_files(folder, cache.name))


def _stamp(source: str, shards: list[str], spec: ModelSpec | None) -> str:
    """Changes with any of NeMo's files."""

    def parts() -> Iterator[object]:
        yield [_IMPORT_VERSION, spec and spec.to_dict()]
        for shard in shards:
            yield [[file.item, file.version] for file in _files(source, shard)]

    return storage.checksum(json.dumps(part).encode() for part in parts())


def _copy(source: str, shards: list[str], location: str, spec: ModelSpec | None, stamp: str) -> Cache:
    """With a model's `spec`, the tensors are checked against it. Without, a spec is made from them."""
    folder = CacheFolder.create(location)
    keys = {"latents": bytearray(), "texts": bytearray()}
    shapes: list[int] = []
    descriptions: dict[str, list[Any]] = {name: [] for name in (*_DESCRIPTION.names, *_IMAGE_DESCRIPTION)}
    failed = []
    with leases.writing(folder):
        index = Index(folder)
        index.save()
        stored = set(index.table["key"].to_pylist())
        with ShardWriter(folder, {"imported_from": "NeMo Automodel"}) as writer:
            for item, loaded in _load_all(source, shards):
                try:
                    if isinstance(loaded, _UnusableError):
                        raise loaded
                    latents, text, about = loaded
                    spec = spec or _infer_spec(item, latents, text, about["is_image"])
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
                for name, value in _describe(item, about).items():
                    descriptions[name].append(value)
        if spec is None or not shapes:
            raise NoSamplesError(
                f"{source} holds no sample that can be imported", pa.Table.from_pylist(failed)
            )

        schema = _DESCRIPTION
        for name, kind in _IMAGE_DESCRIPTION.items() if spec.fps is None else ():
            schema = schema.append(pa.field(name, kind))
        buckets, bucket_ids = np.unique(np.reshape(shapes, (-1, 3)), axis=0, return_inverse=True)
        ones = np.ones(len(bucket_ids), np.int32)
        contents = Contents(
            spec=spec,
            buckets=buckets,
            columns={"bucket_ids": bucket_ids.astype(np.int32), "repeats": ones, "held_out": ones == 0},
            slots={slot: (np.reshape(joined, (-1, KEY_BYTES)), None) for slot, joined in keys.items()},
            empty_text=None,
            descriptions=pa.table(descriptions, schema),
            provenance={"imported_from": "NeMo Automodel", "source_stamp": stamp, "failed": failed},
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


def _files(source: str, shard: str) -> list[_File]:
    items = _read_json(source, _last_parts(str(shard), 1)[0])
    for item in items:
        name = item.get("cache_file") if isinstance(item, dict) else None
        if not (isinstance(name, str) and name and _is_pair(_bucket(item))):
            raise ReelfeedError(f"{shard} has an item without cache_file or bucket_resolution. Redo it.")
    # The stored path may be another machine's. The file lies in <width>x<height>/, or at the top.
    locations = [storage.join(source, *_last_parts(item["cache_file"], 2)) for item in items]
    files = list(map(_File, items, locations, storage.file_versions(locations)))
    lost = [place for place, file in enumerate(files) if file.version is None]
    others = [_other_place(source, items[place]["cache_file"]) for place in lost]
    for place, location, version in zip(lost, others, storage.file_versions(others), strict=True):
        if version:
            files[place] = _File(items[place], location, version)
    return files


def _other_place(source: str, stored: str) -> str:
    """Never outside the folder."""
    is_inside = os.path.normpath(stored).startswith(os.path.join(source, ""))
    return os.path.normpath(stored) if is_inside else storage.join(source, *_last_parts(stored, 1))


def _load_all(source: str, shards: list[str]) -> Iterator[tuple[dict[str, Any], "_Loaded | _UnusableError"]]:
    def load(file: _File) -> _Loaded | _UnusableError:
        try:
            return _load(file)
        except _UnusableError as error:
            return error

    for shard in shards:
        files = _files(source, shard)
        with progress_bar(f"Importing {shard}", len(files)) as advance:
            for file, loaded in zip(files, map_ahead(load, files, _READ_THREADS, _READ_THREADS), strict=True):
                yield file.item, loaded
                advance(1)


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(type(each) is int for each in value)


def _last_parts(path: str, count: int) -> list[str]:
    return [part for part in re.split(r"[\\/]", path) if part != ".."][-count:]


def _bucket(item: dict[str, Any]) -> Any:
    return item.get("bucket_resolution") or item.get("crop_resolution")


def _load(file: _File) -> _Loaded:
    if file.version is None:
        raise _UnusableError(f"It is not at {file.location}. Copy it there.")
    data = storage.read_bytes(file.location)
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
    if latents["latents"].ndim not in (3, 4) or not latents["latents"].numel():
        raise _UnusableError(
            f"Its latents have the shape {tuple(latents['latents'].shape)}. Preprocess it again."
        )
    if is_image := latents["latents"].ndim == 3:
        latents["latents"] = latents["latents"][:, None]
    return latents, text, {"is_image": is_image, "crop_offset": saved.get("crop_offset")}


def _infer_spec(item: dict[str, Any], latents: Fields, text: Fields, is_image: bool) -> ModelSpec:
    """Enough for the loader, which then gives the tensors as NeMo stored them."""
    channels, frames, height, _ = latents["latents"].shape
    space_ratio = max(1, _bucket(item)[1] // height)
    patch = 2 if space_ratio <= 8 else 1
    with_tokens = text.keys() - {"pooled_embeds"}
    return ModelSpec(
        family=f"nemo:{item.get('model_type')}",
        latent_channels=channels,
        space_ratio=space_ratio,
        time_ratio=(item["num_frames"] - 1) // (frames - 1)
        if type(item.get("num_frames")) is int and 1 < frames <= item["num_frames"]
        else _USUAL_TIME_RATIO,
        patch=(1, patch, patch),
        pixel_multiple=space_ratio * patch,
        fps=None if is_image and "video_path" not in item else 0,  # NeMo keeps no rate.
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
    names = GLYPH_FIELDS if "glyph_embeds" in spec.text_shapes else {}
    text = {names.get(name, name): value for name, value in text.items()}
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


def _describe(item: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    def text(value: object) -> str:
        """A file's name need not be UTF-8."""
        return str(value).encode(errors="backslashreplace").decode()

    width, height = size if _is_pair(size := item.get("original_resolution", ())) else _bucket(item)
    return {
        "path": text(item.get("image_path") or item.get("video_path") or item["cache_file"]),
        "start_seconds": None,
        "end_seconds": None,
        "captions": [text(item.get("prompt") or "")],
        "width": width,
        "height": height,
        "bucket_id": item.get("bucket_id") if type(item.get("bucket_id")) is int else None,
        "aspect_ratio": item.get("aspect_ratio"),
        "crop_offset": about["crop_offset"] if _is_pair(about["crop_offset"]) else None,
    }
