"""For tests that encode many times."""

from unittest import mock

import torch.distributed as dist

import reelfeed as rf
from reelfeed.encoding import decoding


class SameProcess:
    """Stands in for the pool of decoders, since every part would start its own."""

    capacity = 1

    def __init__(self, *_):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def call(self, function, *arguments, outputs, extra_seconds=0, data=None):
        return function(*arguments, outputs=outputs, **({} if data is None else {"data": data}))


def encode_on_two_ranks(saved, cache, many, other_cache):
    """Rank 0 opens the cache before a part finishes, and rank 1 after."""
    plan = rf.Plan.open(saved)
    with mock.patch.object(decoding, "SupervisedPool", SameProcess):
        rf.encode(rf.Plan.open(many), other_cache, distributed=True)
        rf.encode(plan, cache, part=(1, 2), distributed=True)
        opened = rf.Cache(cache, partial=True)
        rf.Loader(opened)
        dist.barrier()
        rf.encode(plan, cache, part=(0, 2), distributed=True)
    try:
        rf.Loader(rf.Cache(cache, partial=True) if dist.get_rank() else opened)
    except rf.ReelfeedError as error:
        return str(error)
