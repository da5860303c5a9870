import signal
import threading

import pytest
import torch

import reelfeed as rf
from reelfeed.families import TextPadding
from reelfeed.loading.buffers import BufferPool
from reelfeed.loading.latents import LatentReader
from support.latents import made_up, random_samples, some_shapes, spec_with, summary, write_cache

LARGE = [(17, 512, 512)] * 30  # Large enough for the pool.
SMALL = made_up(some_shapes(40))


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def own_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("reelfeed")]


def failing(monkeypatch, sample_ids):
    read = LatentReader.read

    def read_or_fail(self, request):
        for row, index in enumerate(request.visits.sample_ids.tolist()):
            if index in sample_ids:
                request.failures[row] = rf.MediaError(f"clip{index}.mp4", "it is cut short")
        return read(self, request)

    monkeypatch.setattr(LatentReader, "read", read_or_fail)


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda latents: latents[0, 1:], torch.clone),
        (lambda latents: latents.numpy()[:, 1], torch.tensor),
        (lambda latents: latents.untyped_storage(), lambda held: torch.empty(0).set_(held).clone()),
        (
            lambda latents: (latents * torch.ones(1, requires_grad=True)).grad_fn,
            lambda held: held._saved_self.clone(),
        ),
    ],
    ids=["view", "numpy", "storage", "autograd"],
)
def test_what_the_user_holds_is_never_overwritten(hold, read):
    held = [(each, read(each)) for each in (hold(batch["latents"]) for batch in rf.Loader(made_up(LARGE)))]
    assert all(torch.equal(read(each), copy) for each, copy in held)


def test_released_buffers_are_used_again():
    loader = rf.Loader(made_up(LARGE), prefetch=2)
    assert len({batch["latents"].data_ptr() for _ in range(2) for batch in loader}) <= 6


def test_the_pool_keeps_no_more_blocks_than_were_in_use_together():
    pool = BufferPool()
    for size in range(1, 40):
        pool.empty("latents", (size, 100_000), torch.uint8).fill_(1)
    assert len(pool._free["latents"]) + len(pool._released) == 1


def test_writing_into_a_batch_does_not_show_in_a_later_one(tmp_path):
    spec = spec_with(text_shapes={"text_embeds": (-1, 1024)}, text_padding={"text_embeds": TextPadding(512)})
    shapes = [(1, 32, 32)] * 40
    samples = random_samples(shapes, spec)
    for batch in rf.Loader(write_cache(tmp_path, shapes, samples, spec), batch_size=2):
        texts = [samples[index]["texts"][0] for index in batch["sample_id"]]
        expected = spec.pad_texts(texts)["text_embeds"]
        assert torch.equal(batch["text_embeds"].view(torch.int32), expected.view(torch.int32))
        batch["text_embeds"].numpy()[batch["step"] % 2, 511 - 25 * batch["step"], -1] = -0.0


def test_leaving_the_loop_ends_the_threads():
    loader = rf.Loader(SMALL, num_threads=3, epochs=None)
    for batches in (loader, loader.steps):
        for _ in batches() if callable(batches) else batches:
            assert own_threads()
            break
        assert not own_threads()


def test_an_exception_in_the_loop_ends_the_threads():
    with pytest.raises(ZeroDivisionError) as kept:
        for batch in rf.Loader(SMALL, num_threads=3):
            1 / (batch["step"] - 2)
    assert kept.traceback and not own_threads()


@pytest.fixture
def ctrl_c():
    """A background job inherits SIGINT as ignored, and Python then installs no handler for it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_while_waiting_ends_the_threads_and_keeps_the_place(ctrl_c):
    has_two, is_sent = threading.Event(), threading.Event()

    def collate(batch):
        if batch["step"] == 2 and not is_sent.is_set() and has_two.wait(30):
            is_sent.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return batch

    loader, steps = rf.Loader(SMALL, collate=collate), []
    with pytest.raises(KeyboardInterrupt):
        for batch in loader:
            steps.append(batch["step"])
            if len(steps) == 2:
                has_two.set()
    assert not own_threads()
    assert steps + [batch["step"] for batch in loader] == list(range(40))


def test_an_error_in_a_thread_arrives_in_its_place():
    loader, steps = rf.Loader(SMALL, collate=lambda batch: (batch["step"], 1 / (batch["step"] - 3))), []
    with pytest.raises(ZeroDivisionError):
        steps.extend(step for step, _ in loader)
    assert steps == [0, 1, 2] and loader.state_dict()["step"] == 3 and not own_threads()


@pytest.mark.parametrize("end", [rf.Loader.close, list, lambda loader: loader.set_epoch(2)])
@pytest.mark.parametrize("count", [1, 38, 39])
def test_an_iterator_that_was_ended_says_so(end, count):
    loader = rf.Loader(SMALL)
    kept = iter(loader)
    for _ in range(count):
        next(kept)
    end(loader)
    assert not own_threads()
    with pytest.raises(rf.ReelfeedError, match="was ended"):
        next(kept)


def test_batches_come_in_order_however_reads_finish():
    overtaken = threading.Event()

    def collate(batch):
        if batch["step"] == 3:
            overtaken.set()
        assert batch["step"] or overtaken.wait(30)
        return batch["step"]

    assert list(rf.Loader(SMALL, collate=collate, prefetch=4)) == list(range(40))


def test_a_failed_sample_becomes_a_filler_and_other_weights_stay(monkeypatch, caplog):
    expected = [summary(batch) for batch in rf.Loader(SMALL, batch_size=4)]
    failing(monkeypatch, {7})
    loader = rf.Loader(SMALL, batch_size=4)
    for batch, (*_, sample_ids, _, _, weights) in zip(loader, expected, strict=True):
        assert batch["sample_id"].tolist() == [-1 if index == 7 else index for index in sample_ids]
        assert batch["weight"].tolist() == [
            weight * (index != 7) for index, weight in zip(sample_ids, weights, strict=True)
        ]
    assert (loader.stats()["failures"], loader.stats()["samples"]) == (1, 39)
    assert "clip7.mp4: it is cut short" in caplog.text


def test_failures_past_the_budget_stop_the_run(monkeypatch):
    failing(monkeypatch, set(range(5)))
    assert len(list(rf.Loader(SMALL, max_failures=5, epochs=3))) == 120
    with pytest.raises(rf.ReelfeedError, match=r"5 of the .* budget is 4.*cut short.*max_failures"):
        list(rf.Loader(SMALL, max_failures=4))
    with pytest.raises(rf.ReelfeedError, match="failed to load"):
        list(rf.Loader(made_up(some_shapes(5))))


def test_the_budget_of_an_epoch_spans_its_passes(monkeypatch):
    failing(monkeypatch, set(range(40)))
    loader = rf.Loader(SMALL, max_failures=2)
    with pytest.raises(rf.ReelfeedError, match="budget is 2"):
        for _ in range(3):
            next(iter(loader))
