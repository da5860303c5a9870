"""Who gets what, when: order, mixing, batching, packing and balance. Integers in, integers out."""

from reelfeed.scheduling.forecasting import Forecast, Shares, forecast
from reelfeed.scheduling.hashing import count_seeds, derive_seeds, uniform
from reelfeed.scheduling.schedule import SCHEDULE_VERSION, Epoch, Schedule
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.scheduling.stream import VISIT_KEYS, Visits
from reelfeed.scheduling.workload import Mixture, Runs, Storage, Workload

__all__ = [
    "SCHEDULE_VERSION",
    "VISIT_KEYS",
    "Epoch",
    "Forecast",
    "Mixture",
    "Runs",
    "Schedule",
    "ScheduleSettings",
    "Shares",
    "Storage",
    "Visits",
    "Workload",
    "count_seeds",
    "derive_seeds",
    "forecast",
    "uniform",
]
