"""The sweep's own options."""

import dataclasses

from reelfeed.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    """How runs are chosen and summarised. None of these changes what a run does."""

    warmup_steps: int = setting(5, "Steps at the start of each run that the figures leave out.", minimum=0)
    skip_larger: bool = setting(
        True, "Skip a run when a smaller one that is otherwise equal ran out of memory."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProcessSettings(Settings):
    processes: int = setting(1, "Processes of each run, on this machine.", minimum=1, maximum=1024)
