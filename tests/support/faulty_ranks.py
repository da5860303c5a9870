"""Programs for `support.jobs`, in which a rank fails, dies, freezes or is merely slow."""

import ctypes
import datetime
import itertools
import os
import runpy
import signal
import sys
import threading
import time

import diffusers.models.autoencoders.autoencoder_kl_wan
import diffusers.models.transformers.transformer_wan  # noqa: F401 (slow, so the launcher does it once)
import torch
import torch.distributed as dist

import reelfeed as rf
from reelfeed.cache.writer import ShardWriter
from reelfeed.catalog import scanning
from reelfeed.cli import main
from reelfeed.denoisers import loading as denoisers
from reelfeed.errors import StorageError
from reelfeed.generation import generator as samples
from reelfeed.training import checkpoints, preparing, steps
from reelfeed.workers import Ranks, groups
from support.training import MODEL, SYNTHETIC, run


def _before(owner, name, action):
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        action()
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def _command(*arguments):
    sys.argv = ["reelfeed", *map(str, arguments)]
    runpy.run_module("reelfeed", run_name="__main__")


def _train_command(folder, *flags):
    _command("train", SYNTHETIC, "--model", MODEL, "--output", folder / "run", "--eval-samples", 0, *flags)


def _encode_arguments(folder):
    flags = ["--model", MODEL, "--cache", folder / "cache", "--resolution", 32, "--frames", 1]
    return ["encode", *map(str, [folder / "footage", *flags])]


def _fail_in(call, error):
    """Also makes destroying the group block, as NCCL does while other ranks wait in a collective."""

    def fail():
        raise error

    places = {
        "scan": (scanning, "probe_files"),
        "encode": (ShardWriter, "__init__"),
        "train": (steps.TrainStep, "accumulate"),
    }
    _before(*places[call], fail)
    _before(dist, "destroy_process_group", threading.Event().wait)


def _call(folder, call):
    if call == "train":
        return run(folder / "run", steps=1)
    catalog = rf.scan(folder / "footage", distributed=call == "scan")
    if call == "encode":
        rf.encode(rf.plan(catalog, model=MODEL, resolution=32, frames=1), folder / "cache", distributed=True)
    return None


def failing_command(folder, rank, is_interrupt):
    if rank == 1:
        print("still in the buffer")
        _fail_in("encode", KeyboardInterrupt() if is_interrupt else StorageError("The disk is full."))
    _command(*_encode_arguments(folder))


def failing_script(folder, rank, call):
    if rank == 1:
        _fail_in(call, ZeroDivisionError("a bug"))
    _call(folder, call)


def catching_script(folder, rank):
    _fail_in("scan", StorageError(f"Disk {rank} is gone."))
    try:
        _call(folder, "scan")
    except StorageError as error:
        print("caught:", error)
    print("status:", main(_encode_arguments(folder)))


def script_with_its_own_group(folder, rank):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=77))
    _before(dist, "destroy_process_group", lambda: print("destroyed"))
    _call(folder, "scan")
    _use_default_group()


def script_without_a_group(folder, rank):
    _before(dist, "destroy_process_group", lambda: print("destroyed"))
    _call(folder, "scan")
    _use_default_group()


def _use_default_group():
    dist.all_reduce(total := torch.ones(1))
    timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    print("sum:", int(total), "timeout:", timeout, "threads:", [each.name for each in threading.enumerate()])


def training_with_a_lost_rank(folder, rank, lost_rank, number, flags):
    """That rank sends itself the signal between the forward and the backward pass of the second step."""
    passes = itertools.count()

    def get_lost():
        if next(passes) == 1:
            (folder / "lost").touch()
            os.kill(os.getpid(), number)

    if rank == lost_rank:
        _before(torch.Tensor, "backward", get_lost)
    _train_command(folder, *flags)


def busy_while_a_rank_dies(folder, rank):
    try:
        with Ranks.together(True):
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            while True:
                time.sleep(0.01)
    except rf.ReelfeedError as error:
        print("caught:", error)


def uneven_ranks(folder, rank, silence_seconds):
    """Rank 1 is late for a call, holds Python's lock in it, and ends it long after rank 0."""
    dist.default_pg_timeout = datetime.timedelta(seconds=silence_seconds / 2)
    for _ in range(2):
        time.sleep(rank * 1.2 * silence_seconds)
        Ranks.join(True)
    with Ranks.together(True):
        if rank == 1:
            ctypes.PyDLL(None).usleep(int(silence_seconds / 2 * 1e6))
            time.sleep(1.7 * silence_seconds)


def waiting_for_a_file(folder, rank, held_seconds=0):
    """Ignores SIGTERM. At the end, rank 1 holds Python's lock."""
    with Ranks.together(True):
        signal.signal(signal.SIGTERM, lambda *_: None)
        print("waiting", flush=True)
        while not (folder / "go").exists():
            time.sleep(0.01)
        ctypes.PyDLL(None).usleep(int(rank * held_seconds * 1e6))


def gathering_on_two_threads(folder, rank):
    """Rank 0 gathers on the thread first, and rank 1 last."""
    ranks = Ranks.join(True)
    background = ranks.for_thread()
    thread = threading.Timer(rank / 2, lambda: print("thread:", background.gather(b"t%d" % rank)))
    thread.start()
    time.sleep((1 - rank) / 4)
    gathered = ranks.gather(b"m%d" % rank)
    thread.join()
    print("main:", gathered)


def training_with_a_slow_rank(folder, rank, timeout_seconds):
    """Rank 0 outlasts the default group's timeout as it loads, writes weights and decodes a sample."""
    dist.init_process_group("gloo")
    options = {"model": "tiny:wan2.2-t2v", "experts": "low", "sharding": "full", "eval_samples": 1}
    options |= {"prompt": "a kite", "sample_steps": 2}
    run(folder / "run", steps=1, **options)  # Also does the imports, which would outlast it by chance.
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=timeout_seconds))

    def linger(owner, name):
        _before(owner, name, lambda: (print("slow:", name), time.sleep(1.3 * timeout_seconds)))

    if rank == 0:
        linger(preparing, "load_checkpoint")
        linger(checkpoints, "save_lora")
        linger(denoisers, "load_frozen")
        linger(samples.PromptSampler, "write")
    run(folder / "run", steps=2, **options)
    dist.destroy_process_group()


def absent_rank(folder, rank):
    os.environ["REELFEED_ARRIVAL_SECONDS"] = "2"
    _train_command(folder, *["--config=absent.yaml"] * rank)


def exiting_script(folder, rank):
    """Destroying the group blocks, as NCCL does while other ranks wait in a collective."""
    rf.scan(folder / "footage", distributed=True)
    _before(dist, "destroy_process_group", threading.Event().wait)
    groups._LEAVING_SECONDS = 1
    sys.exit(3)
