"""Several ranks, each on a device of its own, in a group of NCCL's."""

import gc
import inspect
import json
import multiprocessing
import os
import runpy
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist

import reelfeed as rf
from support.gpu.starting import is_simulated

PRELOADED = ["support.gpu", "reelfeed.training.launching", "diffusers.models.transformers.transformer_wan"]


def on_ranks(world_size, function, *args, **kwargs):
    """Calls a top-level function of any file on every rank, and returns what each gave, by way of JSON.

    A ReelfeedError comes back as "refused: ...". Any other error stops all ranks, and is raised here.
    """
    if torch.cuda.device_count() < world_size:
        raise unittest.SkipTest(f"needs {world_size} GPUs")
    # Simulated ranks fork from a server that has done the imports once. CUDA does not survive a fork.
    method = "forkserver" if is_simulated else "spawn"
    if is_simulated:
        multiprocessing.set_forkserver_preload(PRELOADED)
    call = (inspect.getfile(function), function.__name__, args, kwargs)
    with tempfile.TemporaryDirectory() as folder:
        job = (world_size, Path(folder), dict(os.environ), call)
        ranks = torch.multiprocessing.start_processes(_run_rank, job, world_size, False, start_method=method)
        try:
            while not ranks.join():
                pass
        finally:
            for process in ranks.processes:
                process.kill()
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(world_size)]


def _run_rank(rank, world_size, folder, environment, call):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    gc.freeze()  # Collecting garbage then passes over the imported libraries.
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", (folder / "store").as_uri(), rank=rank, world_size=world_size)
    file, name, args, kwargs = call
    try:
        result = runpy.run_path(file)[name](*args, **kwargs)
    except rf.ReelfeedError as error:
        result = f"refused: {error}"
    (folder / f"{rank}.json").write_text(json.dumps(result, default=repr))
    if dist.is_initialized():
        dist.destroy_process_group()
