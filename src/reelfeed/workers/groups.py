"""The process groups of a job: starting them, and leaving without waiting for ranks that are stuck."""

import atexit
import contextlib
import datetime
import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from reelfeed.errors import ReelfeedError, SettingsError

# A rank that is done waits for the slowest. One that is lost is noticed by its heartbeat.
_PATIENCE = datetime.timedelta(days=14)
_GPU_TIMEOUT = datetime.timedelta(minutes=10)  # NCCL's. To a mixed group torch would give gloo's.
_COMMAND_ARRIVAL_SECONDS, _WARN_EVERY_SECONDS, _LEAVING_SECONDS = 1800, 60, 30

_log = logging.getLogger(__name__)

is_command = False
_owns_default_group = False
_has_failed = False


def find_rank() -> tuple[int, int]:
    """This process's rank and the number of ranks: by torch's group, or else by torchrun or by srun."""
    dist = sys.modules.get("torch.distributed")  # Without that import there can be no group.
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    # SLURM_NTASKS would not do: a batch script has it too, and runs only once.
    if "WORLD_SIZE" not in os.environ and (num_tasks := os.environ.get("SLURM_STEP_NUM_TASKS")):
        return int(os.environ.get("SLURM_PROCID", 0)), int(num_tasks)
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def first_to_say(topic: str, text: str) -> str | None:
    """The text of the rank that came to this call first, or None without a group. It waits for no rank."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    store = dist.distributed_c10d._get_default_store()
    key = f"reelfeed/{topic}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"  # torchrun keeps its store.
    calls = store.add(f"{key}/rank {dist.get_rank()}", 1)
    return str(store.compare_set(f"{key}/{calls}", "", text).decode())


@functools.cache
def host_group(thread: str) -> Any:
    """The gloo group of all ranks for one thread. Starts the default group, unless there is one."""
    import torch.distributed as dist

    try:
        if not dist.is_initialized():
            _start_default_group()
        return dist.new_group(backend="gloo", timeout=_PATIENCE, group_desc=f"reelfeed_{thread}")
    except (ValueError, RuntimeError) as error:
        raise ReelfeedError(
            f"WORLD_SIZE is set, but the ranks cannot meet: {str(error).rstrip('.')}. Start them all, as "
            "torchrun does, or unset it. If they are slow to start, raise REELFEED_ARRIVAL_SECONDS."
            if "WORLD_SIZE" in os.environ or "SLURM_STEP_NUM_TASKS" not in os.environ
            else f"srun started several tasks, but they cannot meet: {str(error).rstrip('.')}. Set "
            "MASTER_ADDR and MASTER_PORT, or set WORLD_SIZE=1 to let each work alone."
        ) from error


@contextlib.contextmanager
def noting_failure() -> Iterator[None]:
    """Around a collective call. If it fails, other ranks may still be waiting when the program ends."""
    global _has_failed
    _has_failed = True
    yield
    _has_failed = False


def exit_program(status: int) -> NoReturn:
    """`sys.exit`, except that a rank that failed skips torch's shutdown, which may wait for the others."""
    if status and _owns_default_group:
        exit_at_once(status)
    sys.exit(status)


def exit_at_once(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be absent, broken or closed.
            stream.flush()
    os._exit(status)


def _start_default_group() -> None:
    """The program may use this group for its own loop, so it serves GPUs too and has torch's timeout."""
    global _owns_default_group
    import torch
    import torch.distributed as dist
    from torch.distributed.rendezvous import rendezvous

    backend, timeout = "gloo", dist.default_pg_timeout
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        own = dist.Backend.default_device_backend_map.get(accelerator.type, "gloo")
        if own != "gloo" and dist.is_backend_available(own):
            backend = f"cpu:gloo,{accelerator.type}:{own}"  # NCCL connects on first use.
            timeout = _GPU_TIMEOUT

    # That timeout would also limit how late a rank may arrive, so they meet first.
    limit, given = _arrival_limit(), (-1, -1) if "WORLD_SIZE" in os.environ else find_rank()
    store, rank, world_size = next(rendezvous("env://", *given, timeout=limit))
    store.set(f"reelfeed/arrived/{rank}", "")
    _await_ranks(store, world_size, limit)
    store.set_timeout(timeout)
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=world_size)
    _owns_default_group = True
    atexit.register(_leave_default_group)


def _arrival_limit() -> datetime.timedelta:
    """A program may do hours of work on one rank before its first call. A command does none."""
    seconds = read_seconds("REELFEED_ARRIVAL_SECONDS", _COMMAND_ARRIVAL_SECONDS if is_command else 1e6)
    return datetime.timedelta(seconds=seconds)


def _await_ranks(store: Any, world_size: int, limit: datetime.timedelta) -> None:
    """Polls, so that Ctrl-C works and the missing ranks can be named."""
    start, missing, next_warning = time.monotonic(), list(range(world_size)), _WARN_EVERY_SECONDS
    while not store.check([f"reelfeed/arrived/{other}" for other in missing]):
        time.sleep(0.1)
        seconds = time.monotonic() - start
        if seconds > min(next_warning, limit.total_seconds()):
            missing = [other for other in missing if not store.check([f"reelfeed/arrived/{other}"])]
            late = (
                f"After {seconds:.0f} s, these ranks have not arrived: {', '.join(map(str, missing[:20]))}."
            )
            if missing and seconds > limit.total_seconds():
                raise ReelfeedError(f"{late} See their own output, or raise REELFEED_ARRIVAL_SECONDS.")
            if missing:
                _log.warning("%s", late)
            next_warning *= 2


def read_seconds(variable: str, default: float) -> float:
    given = os.environ.get(variable, default)
    with contextlib.suppress(ValueError):
        if 1 <= float(given) <= 1e6:
            return float(given)
    raise SettingsError(f"{variable} is {given!r}. Set it to a number from 1 to 1000000.")


def _leave_default_group() -> None:
    """Destroying an NCCL group blocks while other ranks wait in a collective, so only success does it."""
    import torch.distributed as dist

    if uncaught := getattr(sys, "last_value", None):  # Python has printed it by now.
        exit_at_once(128 + signal.SIGINT if isinstance(uncaught, KeyboardInterrupt) else 1)
    if dist.is_initialized() and not _has_failed:
        # A call of sys.exit cannot be seen from here, so the wait has an end.
        leaving = threading.Thread(target=dist.destroy_process_group, daemon=True)
        leaving.start()
        leaving.join(_LEAVING_SECONDS)
