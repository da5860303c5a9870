import os
import socket

import pytest

from support import gpu

# isort: split
import torch
import torch.distributed as dist

from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims
from support.training import losses, run


def count_syncs_of_gathering():
    layout = ParallelDims.join(torch.device("cuda", dist.get_rank()), Options.of({}).launch)
    with gpu.counting() as counted:
        rows = layout.gather_numbers([layout.ranks.rank, 2**53 - 1])
    return rows.tolist(), len(counted.syncs)


def test_gathering_a_steps_numbers_waits_for_the_device_once():
    assert gpu.on_ranks(2, count_syncs_of_gathering) == [[[[0, 2**53 - 1], [1, 2**53 - 1]], 1]] * 2


def train_without_a_group(port, output):
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    run(output, steps=2, precision="fp32", sharding="full", sequence_ranks=2)
    totals = [torch.ones(1, device=device) for device in ("cpu", "cuda")]
    for total in totals:
        dist.all_reduce(total)
    timeout = dist.group.WORLD._get_backend(torch.device("cuda")).options._timeout
    return dist.get_backend(), timeout.total_seconds(), [total.item() for total in totals]


def test_the_group_that_training_starts_is_nccls_and_serves_the_script_afterwards(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert (
        gpu.on_ranks(2, train_without_a_group, port, tmp_path / "two")
        == [["cpu:gloo,cuda:nccl", 600, [2, 2]]] * 2
    )
    run(tmp_path / "one", steps=2, precision="fp32")
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)
