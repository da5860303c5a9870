"""Media that come encoded, as `torch.save` bytes in the rows of Bernini's Parquet files."""

import io
import pickletools
import zipfile
from typing import Any, NamedTuple, Self

import xxhash

from reelfeed.editing.datasets.tables import BadMessages

KINDS = ("image", "video")
PARTS = ("vae_latents", "embeds", "grid_thw")
COLUMNS = tuple(f"{kind}_{part}" for kind in KINDS for part in PARTS)
# Of the VAE that made them.
SPACE_RATIO, TIME_RATIO, FPS = 8, 4, 16
ROWS_AT_ONCE = 8

_REBUILD = "torch._utils _rebuild_tensor_v2"
_LARGEST_HEADER_BYTES = 1 << 16


class Place(NamedTuple):
    """Where a medium lies. Rows count from 1, and a row's images and videos each from 0."""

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


class StoredMedium(NamedTuple):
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
