"""Real gloo ranks with torchrun's environment, forked from one process so that torch is imported once."""

import json
import multiprocessing
import os
import runpy
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import reelfeed as rf
from support.latents import made_up, some_shapes

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["accelerate", "lightning", "reelfeed.api.loader", "torch._dynamo"])


def run_ranks(world_size, function, *arguments):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "CUDA_VISIBLE_DEVICES": "",
    }
    environments = [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)]
    processes = [_CONTEXT.Process(target=_run, args=(each, function, arguments)) for each in environments]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(150)
            assert process.exitcode == 0
    finally:
        for process in filter(lambda process: process.is_alive(), processes):
            process.kill()


def _run(environment, function, arguments):
    os.environ.update(environment)
    function(*arguments)


def scan_on_a_rank(data, environment, folder):
    os.environ.update(environment, REELFEED_HOME=f"{folder}/home{os.environ['RANK']}")
    catalog = rf.scan(data, distributed=True, scan_workers=1)
    result = {"rows": str(catalog.table.to_pylist()), "warnings": catalog.warnings}
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(result))


def run_script(path, *flags):
    sys.argv = [str(path), *map(str, flags)]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(str(path), run_name="__main__")


GRADIENT_DATA = made_up(some_shapes(23))
GRADIENT_CASES = [
    {"batch_tokens": 40, "batches_per_step": 5, "balance_ranks": 2, "loss_mean": loss_mean}
    for loss_mean in ("step", "sample", "token")
]


def gradient_model():
    torch.manual_seed(0)
    return torch.nn.Conv3d(3, 2, 1)


def sample_losses(model, batch):
    return model(batch["latents"]).square().flatten(1).mean(1)


def save_gradients(folder):
    """For each case and each step of an epoch, the gradient that this rank ends with under DDP."""
    dist.init_process_group("gloo")
    model, gradients = torch.nn.parallel.DistributedDataParallel(gradient_model()), []
    for options in GRADIENT_CASES:
        for batches in rf.Loader(GRADIENT_DATA, **options).steps():
            model.zero_grad()
            for batch in batches:
                (sample_losses(model, batch) * batch["weight"]).sum().backward()
            gradients.append(model.module.weight.grad.clone())
    torch.save(torch.stack(gradients), folder / f"{dist.get_rank()}.pt")
    del model  # If DDP outlives a gloo group, freeing it can deadlock.
    dist.destroy_process_group()
