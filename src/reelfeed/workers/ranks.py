"""The processes that torchrun started, as far as scanning and encoding need them."""

import atexit
import datetime
import functools
import os
from dataclasses import dataclass, field, replace
from typing import Any

from reelfeed.errors import ReelfeedError

# A rank that is done waits for the slowest. One that dies closes its connections, and is noticed at once.
_PATIENCE = datetime.timedelta(days=14)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    _group: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def join(cls, distributed: bool) -> "Ranks":
        """All ranks of the job if `distributed`, else this process alone."""
        if not distributed or int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        group = _gloo_group()
        return cls(group.rank(), group.size(), group)

    def for_thread(self) -> "Ranks":
        """The same ranks on a second group, which one background thread may use meanwhile. Collective."""
        return self if self.world_size == 1 else replace(self, _group=_thread_group())

    def wait(self) -> None:
        """Waits for all ranks, however long they take. A collective on a GPU gives up after 10 minutes."""
        self.gather(b"")

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, on every rank."""
        if self.world_size == 1:
            return [data]
        import torch
        import torch.distributed as dist

        gathered = []
        try:
            sizes = [torch.zeros(1, dtype=torch.int64) for _ in range(self.world_size)]
            dist.all_gather(sizes, torch.tensor([len(data)]), group=self._group)
            for source, size in enumerate(sizes):
                buffer = bytearray(data if source == self.rank else int(size))
                if buffer:
                    dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, group=self._group)
                gathered.append(bytes(buffer))
        except RuntimeError as error:
            raise ReelfeedError(
                "Another rank stopped. Start the job again, on any number of ranks: finished work is kept."
            ) from error
        return gathered

    def from_first(self, data: bytes) -> bytes:
        """Rank 0's bytes, on every rank."""
        return self.gather(b"" if self.rank else data)[0]

    def require_same(self, digest: str, what: str) -> None:
        if len(set(self.gather(digest.encode()))) > 1:
            raise ReelfeedError(
                f"The ranks see different {what}. Give every machine the same data and flags."
            )


@functools.cache
def _gloo_group() -> Any:
    import torch
    import torch.distributed as dist

    if dist.is_initialized():
        return dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        # This becomes the program's default group, so it has to serve GPUs too. NCCL connects on first use.
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_PATIENCE)
    except (ValueError, RuntimeError) as error:
        raise ReelfeedError(
            f"WORLD_SIZE is set, but the ranks cannot meet: {error}. Start them with torchrun, or unset it."
        ) from error
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.group.WORLD


@functools.cache
def _thread_group() -> Any:
    import torch.distributed as dist

    return dist.new_group(backend="gloo", timeout=_PATIENCE)
