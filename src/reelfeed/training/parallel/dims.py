"""This process's device, and its place among the ranks that torchrun started."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from reelfeed.errors import SettingsError
from reelfeed.training.settings import LaunchSettings
from reelfeed.workers import Ranks


@dataclass(frozen=True)
class ParallelDims:
    """Neighbouring ranks form groups of `sequence_ranks`. A group works on one batch at a time."""

    device: torch.device
    ranks: Ranks = Ranks()  # noqa: RUF009
    sequence_ranks: int = 1
    sequence_group: dist.ProcessGroup | None = None
    shard_mesh: DeviceMesh | None = None

    @classmethod
    def join(cls, device: torch.device, launch: LaunchSettings) -> Self:
        """Starts the process group, unless there is one. Collective."""
        ranks = Ranks.join(distributed=True)

        def grid(setting: str, columns: int) -> DeviceMesh:
            shape = (ranks.world_size // columns, columns)
            return init_device_mesh(device.type, shape, mesh_dim_names=("groups", setting))

        require_divisors(launch, ranks.world_size)
        sequence_group = shard_mesh = None
        if launch.sequence_ranks > 1:
            sequence_group = grid("sequence", launch.sequence_ranks).get_group("sequence")
        if launch.sharding == "full" and ranks.world_size > 1:
            shard_mesh = init_device_mesh(device.type, (ranks.world_size,))
        if launch.sharding == "hybrid" and ranks.world_size > 1:
            shard_mesh = grid("shard", launch.shard_ranks or int(os.environ["LOCAL_WORLD_SIZE"]))
        return cls(device, ranks, launch.sequence_ranks, sequence_group, shard_mesh)

    @property
    def is_first(self) -> bool:
        return self.ranks.rank == 0

    @property
    def data_world_size(self) -> int:
        return self.ranks.world_size // self.sequence_ranks

    def gather_numbers(self, numbers: Sequence[float]) -> NDArray[np.float64]:
        """Every rank's numbers, (ranks, len(numbers)), on every rank."""
        if self.ranks.world_size == 1:
            return np.array([numbers], np.float64)
        # From pinned memory the upload does not wait for the GPU, which leaves one sync: the download.
        mine = torch.tensor(numbers, dtype=torch.float64, pin_memory=self.device.type == "cuda")
        mine = mine.to(self.device, non_blocking=True)
        rows = [torch.empty_like(mine) for _ in range(self.ranks.world_size)]
        dist.all_gather(rows, mine)
        return torch.stack(rows).cpu().numpy()


def require_divisors(launch: LaunchSettings, world_size: int) -> None:
    for name in ("sequence_ranks", "shard_ranks"):
        if world_size % (getattr(launch, name) or 1):
            raise SettingsError(
                f"`{name}={getattr(launch, name)}` must divide the number of processes "
                f"({world_size}). Change it, or torchrun's --nproc-per-node."
            )
