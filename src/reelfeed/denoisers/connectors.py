"""Placing a family's connectors as its denoiser is placed, and counting their memory."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from reelfeed.denoisers import loading as denoisers
from reelfeed.denoisers.offloading import count_share
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.families import Model
from reelfeed.families.connectors import open_connectors, use_connectors


def place_connectors(
    model: Model, settings: DenoiserSettings, device: torch.device, shard_mesh: DeviceMesh | None = None
) -> None:
    """Loads them for `predict`. They are stored in fp8, offloaded or sharded as the denoiser is."""
    if stream := open_connectors(model, compute_dtype(settings.precision, device)):
        denoisers.load(model, stream, settings, device, shard_mesh)
        use_connectors(model, stream.denoiser)


class ConnectorSizes:
    """The bytes that `place_connectors` takes, which are 0 in most families. No weights are read."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        stream = open_connectors(model, dtype, with_weights=False)
        self.module: nn.Module | None = stream.denoiser.to("meta") if stream else None
        blocks = model.blocks(self.module) if self.module else []
        self._matrix_values = [sum(x.weight.numel() for x in denoisers.frozen_matrices(b)) for b in blocks]
        num_values = sum(weight.numel() for weight in self.module.parameters()) if self.module else 0
        self._itemsize, self._other_values = dtype.itemsize, num_values - sum(self._matrix_values)

    def host_bytes(self, fp8_base: bool, offloaded_share: float) -> int:
        sizes = self._matrix_bytes(fp8_base)
        return sum(sizes[: count_share(len(sizes), offloaded_share)])

    def gpu_bytes(self, fp8_base: bool, offloaded_share: float) -> int:
        """While the denoiser runs. The last two of the offloaded blocks are then still on the device."""
        sizes = self._matrix_bytes(fp8_base)
        first = max(0, count_share(len(sizes), offloaded_share) - 2)
        return self._itemsize * self._other_values + sum(sizes[first:])

    def _matrix_bytes(self, fp8_base: bool) -> list[int]:
        return [count * (1 if fp8_base else self._itemsize) for count in self._matrix_values]
