"""Media that come encoded, as `torch.save` bytes in the rows of Bernini's Parquet files."""

import io
import itertools
import pickle
import pickletools
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from reelfeed import storage
from reelfeed.editing.datasets.messages import BadMessages
from reelfeed.errors import ReelfeedError

KINDS = ("image", "video")
PARTS = ("vae_latents", "embeds", "grid_thw")
COLUMNS = tuple(f"{kind}_{part}" for kind in KINDS for part in PARTS)
ROWS_AT_ONCE = 8
UNLOADABLE = "It is damaged, or holds more than a tensor, which is never loaded. Encode it again."

_REBUILD = "torch._utils _rebuild_tensor_v2"
_LARGEST_HEADER_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 22


class Place(NamedTuple):
    """Where a media item lies. Rows count from 1, and a row's images and videos each from 0."""

    file: str
    row: int
    kind: str
    number: int

    @property
    def location(self) -> str:
        return f"{self.file}/{self.row}/{self.kind}_{self.number}"

    @classmethod
    def at(cls, location: str) -> Self:
        file, row, name = location.rsplit("/", 2)
        kind, number = name.split("_")
        return cls(file, int(row), kind, int(number))


class StoredItem(NamedTuple):
    moments: bytes
    """(1, 2C, T, H, W): the posterior's mean, then its log-variance."""
    features: bytes | None
    grid: list[int] | None

    @classmethod
    def of(cls, row: dict[str, Any], kind: str, number: int) -> Self:
        moments, features, grid = (row.get(f"{kind}_{part}") or [] for part in PARTS)
        return cls(moments[number], features[number] if features else None, grid[number] if grid else None)

    def content_hash(self) -> bytes:
        digest = xxhash.xxh3_128(self.moments)
        digest.update(self.features or b"")
        digest.update(str(self.grid).encode())
        return digest.digest()


def tensor_shape(saved: bytes, column: str) -> tuple[int, ...]:
    """The shape of a saved tensor, read off its pickle's instructions without running any."""
    try:
        with zipfile.ZipFile(io.BytesIO(saved)) as archive:
            [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            with archive.open(name) as file:
                steps = [
                    (op.name, arg) for op, arg, _ in pickletools.genops(file.read(_LARGEST_HEADER_BYTES))
                ]
        if next(arg for op, arg in steps if op == "GLOBAL") != _REBUILD:
            raise ValueError
        # After its storage come the offset, the shape and as many strides.
        after_storage = steps[steps.index(("BINPERSID", None)) :]
        numbers = [int(arg or 0) for op, arg in after_storage if op.startswith(("BININT", "LONG1"))]
    except (zipfile.BadZipFile, ValueError, TypeError, StopIteration, RuntimeError):
        raise BadMessages(
            f"{column} holds something other than one tensor from torch.save. Save it again."
        ) from None
    return tuple(numbers[1 : 1 + len(numbers) // 2])


def read_tensors(name: str, locations: Sequence[str], hashes: Sequence[bytes]) -> Iterator[tuple[int, Any]]:
    """`EncodedMedia.read`, in one pass over each file."""
    wanted = sorted((Place.at(location), index) for index, location in enumerate(locations))
    for file, in_file in itertools.groupby(wanted, lambda each: each[0].file):
        rows, row, number = _rows(file), dict[str, Any](), 0
        for place, index in in_file:
            while number < place.row:
                row, number = next(rows, {}), number + 1
            try:
                item = StoredItem.of(row, place.kind, place.number)
            except IndexError:
                item = None
            if item is None or item.content_hash() != hashes[index]:
                yield index, "Its file changed after it was scanned. Run again."
            else:
                yield index, _load(item, name)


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


def load_tensor(saved: bytes, device: str | None) -> Any:
    """Loads weights-only, and gives None for anything but a tensor."""
    import torch

    try:
        tensor = torch.load(io.BytesIO(saved), map_location=device, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError):
        return None
    return tensor.detach() if isinstance(tensor, torch.Tensor) else None


def _load(item: StoredItem, name: str) -> Any:
    """One of the item's tensors, or the reason why it cannot be loaded."""
    saved = item.moments if name == "latents" else item.features
    if saved is None:
        return "Its row holds no ViT features. Encode the row again, or leave `planner` out."
    if (tensor := load_tensor(saved, "cpu")) is None:
        return UNLOADABLE
    if name == "latents" or item.grid is None:
        return tensor
    t, h, w = item.grid
    return tensor.reshape(t, h // 2, w // 2, -1)  # The ViT merges 2 x 2 patches.
