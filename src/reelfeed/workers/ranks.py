"""The processes that torchrun started, and what they tell each other through the host."""

import contextlib
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from reelfeed.errors import ReelfeedError
from reelfeed.workers.groups import find_rank, host_group, noting_failure
from reelfeed.workers.heartbeat import Heartbeat, LostContactError

_in_call = threading.Lock()


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    _group: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def join(cls, distributed: bool) -> "Ranks":
        """All ranks of the job if `distributed`, else this process alone."""
        if not distributed or find_rank()[1] == 1:
            return cls()
        group = host_group("main")
        return cls(group.rank(), group.size(), group)

    @classmethod
    @contextlib.contextmanager
    def together(cls, distributed: bool) -> Iterator["Ranks"]:
        """Joins for one collective call, which ends on all ranks if any of them fails, dies or freezes."""
        ranks = cls.join(distributed)
        if ranks.world_size == 1 or _in_call.locked():  # Training scans and encodes within its own call.
            yield ranks
            return
        with _in_call, noting_failure():
            # This also waits for a rank that comes late, whose silence until now means nothing.
            call = ranks.from_first(secrets.token_hex(8).encode()).decode()
            with Heartbeat(ranks._group, call).watching():
                yield ranks
                ranks.wait()  # A rank that is done early keeps beating.

    def for_thread(self) -> "Ranks":
        """The same ranks on a second group, which one background thread may use meanwhile. Collective."""
        return self if self.world_size == 1 else replace(self, _group=host_group("background"))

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
            raise LostContactError.of(error) from None
        return gathered

    def from_first(self, data: bytes) -> bytes:
        """Rank 0's bytes, on every rank."""
        return self.gather(b"" if self.rank else data)[0]

    def require_same(self, digest: str, what: str) -> None:
        if len(set(self.gather(digest.encode()))) > 1:
            raise ReelfeedError(
                f"The ranks see different {what}. Give every machine the same data and flags."
            )
