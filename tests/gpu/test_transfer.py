"""The loader's copy to the device."""

import threading

import pytest
import torch

import reelfeed as rf
from support import gpu
from support.latents import made_up, some_shapes

DATA = made_up(some_shapes(60) * (1, 16, 16))


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_batches_survive_a_gpu_that_lags_behind(options):
    """The simulated device raises at a missing wait. A real one is kept busy, so that the sums go wrong."""
    sums = []
    with gpu.counting() as counted:
        for batch in rf.Loader(DATA, batch_size=2, **options):
            assert batch["latents"].is_cuda if "device" in options else batch["latents"].is_pinned()
            if not gpu.is_simulated:
                torch.cuda._sleep(20_000_000)
            sums.append(batch["latents"].to("cuda", non_blocking=True).double().sum())
    expected = [batch["latents"].double().sum() for batch in rf.Loader(DATA, batch_size=2)]
    torch.testing.assert_close(torch.stack(sums).cpu(), torch.stack(expected))
    assert counted.syncs == []
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("reelfeed")]


def test_the_stream_that_takes_a_batch_is_the_one_that_waits():
    with torch.cuda.stream(torch.cuda.Stream()):
        found = [batch["latents"].cpu() for batch in rf.Loader(DATA, batch_size=4, device="cuda")]
    torch.testing.assert_close(found, [batch["latents"] for batch in rf.Loader(DATA, batch_size=4)])


def test_what_python_reads_stays_on_the_host():
    batch = next(iter(rf.Loader(DATA, batch_size=2, device="cuda")))
    on_host = {key for key, value in batch.items() if isinstance(value, torch.Tensor) and value.is_cpu}
    assert {"sample_id", "dataset_id", "seed"} <= on_host
    assert not on_host & {"latents", "weight"}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
@pytest.mark.parametrize(("current", "named"), [(1, "cuda"), (0, "cuda:1")])
def test_batches_go_to_the_named_gpu_or_else_the_current_one(current, named):
    torch.cuda.set_device(current)
    batches = rf.Loader(DATA, batch_size=8, device=named)
    assert {str(batch["latents"].sum().device) for batch in batches} == {"cuda:1"}
