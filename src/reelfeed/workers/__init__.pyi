from .groups import find_rank as find_rank
from .pool import SupervisedPool as SupervisedPool
from .pool import map_ahead as map_ahead
from .pool import usable_cores as usable_cores
from .ranks import Ranks as Ranks
