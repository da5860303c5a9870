"""Running work beside the main thread: on threads, in supervised processes, and on other ranks."""

from reelfeed.workers.groups import find_rank
from reelfeed.workers.pool import SupervisedPool, map_ahead, usable_cores
from reelfeed.workers.ranks import Ranks

__all__ = ["Ranks", "SupervisedPool", "find_rank", "map_ahead", "usable_cores"]
