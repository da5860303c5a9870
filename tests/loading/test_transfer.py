import contextlib
import threading

import pytest
import torch

import reelfeed as rf
from reelfeed.loading.transfer import Transfer
from support.latents import made_up, some_shapes


class FakeStream:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def record_event(self):
        self.log.append(f"event on {self.name}")
        return "event"

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for {event}")


def test_a_gpu_copy_is_pinned_runs_aside_and_is_awaited_by_the_users_stream(monkeypatch):
    log = []
    streams = [FakeStream("main", log)]

    @contextlib.contextmanager
    def on_stream(stream):
        streams.append(stream)
        yield
        streams.pop()

    def to(tensor, device, non_blocking):
        log.append(f"copy to {device} on {streams[-1].name}, non_blocking={non_blocking}")
        return tensor + 1

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: log.append(f"thread on {index}"))
    monkeypatch.setattr(torch.cuda, "Stream", lambda index: FakeStream("side", log))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: streams[-1])
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: log.append("pin") or tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: log.append(f"used by {stream.name}"))

    transfer = Transfer(torch.device("cuda"), pinned=True)
    transfer.enter_thread()
    batch = transfer.receive(transfer.send({"latents": torch.zeros(1), "seed": torch.zeros(1), "step": 0}))
    assert batch == {"latents": 1, "seed": 0, "step": 0}
    assert log == [
        "thread on 3",
        "pin",
        "copy to 3 on side, non_blocking=True",
        "event on side",
        "main waits for event",
        "used by main",
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_batches_survive_a_gpu_that_lags_behind(options):
    data, sums = made_up(some_shapes(60) * (1, 16, 16)), []
    for batch in rf.Loader(data, batch_size=2, **options):
        assert batch["latents"].is_cuda or batch["latents"].is_pinned()
        torch.cuda._sleep(20_000_000)
        sums.append(batch["latents"].to("cuda", non_blocking=True).double().sum())
    expected = [batch["latents"].double().sum() for batch in rf.Loader(data, batch_size=2)]
    torch.testing.assert_close(torch.stack(sums).cpu(), torch.stack(expected))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("reelfeed")]
