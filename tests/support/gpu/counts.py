"""What a piece of code costs on the device."""

import contextlib
import gc
import sys
import traceback
import unittest
import warnings
from pathlib import Path
from unittest import mock

import torch

from support.gpu import library
from support.gpu.starting import is_simulated

_NOT_THE_CAUSE = (*torch.__path__, str(Path(__file__).parent), warnings.__file__)


class Counts:
    """Each figure starts at zero. It can be read while counting, and stays as it is afterwards.

    peak_bytes         the most that was allocated at once
    syncs              "file.py:line" for each time that the host waited for the device

    Only the simulated device has the rest. On a real GPU, reading one skips the test.

    pinned_bytes       pinned host memory, in use or cached; peak_pinned_bytes is the most at once
    moved_bytes        the sizes of the arguments and results of all kernels
    uploaded_bytes     what was copied from the host
    attention_calls    (kernel, direction, shapes) for each call
    """

    def __init__(self):
        self._readers = {}

    def __getattr__(self, name):
        if name in self._readers:
            return self._readers[name]()
        raise AttributeError(name) if is_simulated else unittest.SkipTest(f"A real GPU gives no {name}.")

    def _freeze(self):
        vars(self).update({name: read() for name, read in self._readers.items()})


@contextlib.contextmanager
def counting():
    """Gives the `Counts` of the code inside, on all threads."""
    gc.collect()  # What earlier code left would be freed meanwhile, and lower the peak.
    counts = Counts()
    with contextlib.ExitStack() as stack:
        counts._readers["peak_bytes"] = stack.enter_context(_watching_peak())
        counts.syncs = stack.enter_context(_hearing_syncs() if is_simulated else _hearing_sync_warnings())
        if is_simulated:
            counts._readers |= stack.enter_context(_watching_bytes())
            counts.attention_calls = stack.enter_context(_hearing_attention())
        stack.callback(counts._freeze)
        yield counts


@contextlib.contextmanager
def _watching_peak():
    """The trainer resets torch's peak at every step, so the peak is also read just before each reset."""
    reset = torch.cuda.reset_peak_memory_stats
    reset()
    peaks = [torch.cuda.memory_allocated()]

    def read_and_reset(device=None):
        peaks.append(torch.cuda.max_memory_allocated(device))
        reset(device)

    with mock.patch.object(torch.cuda, "reset_peak_memory_stats", read_and_reset):
        yield lambda: max(*peaks, torch.cuda.max_memory_allocated()) - peaks[0]


@contextlib.contextmanager
def _watching_bytes():
    library.native().empty_host_cache()
    state = library.state()
    outer_peak_bytes, state.peak_pinned_bytes = state.peak_pinned_bytes, state.pinned_bytes

    def growth(name):
        start = getattr(state, name)
        return lambda: getattr(state, name) - start

    yield {
        name: growth(name) for name in ("pinned_bytes", "peak_pinned_bytes", "moved_bytes", "uploaded_bytes")
    }
    state.peak_pinned_bytes = max(state.peak_pinned_bytes, outer_peak_bytes)


@contextlib.contextmanager
def _hearing_attention():
    from support.gpu import attention

    calls = []
    with mock.patch.object(attention, "listeners", [*attention.listeners, calls]):
        yield calls


_sync_lists = []


@library.SyncCallback
def _note_sync():
    for syncs in _sync_lists:
        syncs.append(_cause())


@contextlib.contextmanager
def _hearing_syncs():
    library.state().on_sync = _note_sync
    _sync_lists.append([])
    try:
        yield _sync_lists[-1]
    finally:
        _sync_lists.pop()
        if not _sync_lists:
            library.state().on_sync = library.SyncCallback()


@contextlib.contextmanager
def _hearing_sync_warnings():
    syncs, mode, show = [], torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def note(message, *details):
        if "called a synchronizing" in str(message):
            syncs.append(_cause())
        else:
            show(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*called a synchronizing")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def _cause():
    """The innermost line outside torch. Autograd's threads have none."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(_NOT_THE_CAUSE):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "backward:0"
