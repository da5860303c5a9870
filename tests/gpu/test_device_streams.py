"""The simulated device raises wherever a real one could give a wrong result, for want of a wait."""

import pytest
import torch

from support import gpu

pytestmark = gpu.simulated_only

WAITS = {
    "stream": lambda waiting, awaited: waiting.wait_stream(awaited),
    "event": lambda waiting, awaited: waiting.wait_event(awaited.record_event()),
    "host": lambda waiting, awaited: awaited.synchronize(),
}


@pytest.fixture
def main():
    return torch.cuda.current_stream()


@pytest.fixture
def side():
    return torch.cuda.Stream()


def ones_on(stream):
    with torch.cuda.stream(stream):
        return torch.ones(8, device="cuda")


@pytest.mark.parametrize("wait", WAITS)
def test_a_read_must_wait_for_another_streams_write(main, side, wait):
    x = ones_on(side)
    with pytest.raises(RuntimeError, match=r"sum on stream 0 reads .* may still be writing"):
        x.sum()
    WAITS[wait](main, side)
    assert x.sum() == 8


def test_an_event_covers_only_what_came_before_it(main, side):
    early, event, late = ones_on(side), side.record_event(), ones_on(side)
    main.wait_event(event)
    early.sum()
    with pytest.raises(RuntimeError, match="Race"):
        late.sum()


def test_a_write_must_wait_for_another_streams_read_of_the_same_bytes(main, side):
    x = ones_on(main)
    side.wait_stream(main)
    x[:4].sum()
    with torch.cuda.stream(side):
        x.sum()
        x[4:].zero_()
        with pytest.raises(RuntimeError, match=r"writes .* may still be reading"):
            x[3:].zero_()


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait"])
def test_freed_memory_is_reused_by_the_stream_that_allocated_it(main, side, remedy):
    x = ones_on(side)
    main.wait_stream(side)
    x.sum()
    if remedy == "record_stream":
        x.record_stream(main)
    del x
    if remedy == "wait":
        side.wait_stream(main)
    if remedy:
        assert ones_on(side).is_cuda
    else:
        with pytest.raises(RuntimeError, match="has been freed"):
            ones_on(side)


def test_new_memory_may_still_be_in_use_on_the_stream_that_allocated_it(main, side):
    ones_on(main).sum()
    x = torch.empty(8, device="cuda")
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="has been freed"):
        x.zero_()
