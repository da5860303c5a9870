"""Notices that another rank failed, died or froze, and ends this rank's call with a line that says so.

Each rank counts up a key in the job's store and reads that of the next rank, so a beat costs the same in a
job of any size. The first rank to learn of a fault writes the verdict, which all read. Silence is counted in
this rank's own beats and not by the clock, so a job that is suspended as a whole loses no time.
"""

import contextlib
import ctypes
import math
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from reelfeed.errors import ReelfeedError
from reelfeed.workers.groups import exit_at_once, read_seconds

_DEFAULT_SILENCE_SECONDS = 300  # Half of NCCL's timeout, which would end the process without a reason.
_SHORTEST_BEAT_SECONDS = 0.1
# By default a beat lasts a second. torchrun kills a rank 30 seconds after it passes a signal on.
_BEATS_AFTER_SIGNAL = 15
_BEATS_AFTER_BROKEN_CONNECTION = 5
_BEATS_FOR_VERDICT = 20  # Long enough for either roll call.
_BEATS_BEFORE_INTERRUPT = 3  # If all ranks meet the same error, each should raise its own.
_BEATS_FOR_CLEANUP = 7
_UNSET = "0"
_REMEDY = "Start the job again, on any number of ranks: finished work is kept."


class LostContactError(ReelfeedError):
    """A collective failed, and no rank is known to be the cause."""

    @classmethod
    def of(cls, error: BaseException) -> "LostContactError":
        # gloo starts with a place in its source, and NCCL ends with a stack.
        gist = re.sub(r"(?s)^\[.*?\] |(\. This is typically|Exception raised from).*", "", str(error))
        return cls(f"Another rank stopped, or the network failed ({' '.join(gist.split())}). {_REMEDY}")


class _Interrupt(BaseException):
    """Raised in the watched thread. As with KeyboardInterrupt, `except Exception` lets it pass."""


class _Reading(NamedTuple):
    own_count: int = 0
    roll_call: str = _UNSET  # the beats within which every rank must show life, and who asked when
    next_count: str = _UNSET
    verdict: str = _UNSET


class Heartbeat:
    """One thread talks to the store, and may hang with it. A second one counts the beats and acts."""

    def __init__(self, group: Any, call: str) -> None:
        """`call` is the same on all ranks, and keeps this call's keys apart from those of earlier ones."""
        from torch.distributed.distributed_c10d import PrefixStore

        self._store: Any = PrefixStore(call, group.get_group_store())
        self._rank, self._next_rank = group.rank(), (group.rank() + 1) % group.size()
        silence_seconds = read_seconds("REELFEED_SILENCE_SECONDS", _DEFAULT_SILENCE_SECONDS)
        self._beat_seconds = max(silence_seconds / _DEFAULT_SILENCE_SECONDS, _SHORTEST_BEAT_SECONDS)
        self._silence_beats = math.ceil(silence_seconds / self._beat_seconds)
        self._watched_thread = threading.get_ident()
        self._reading = _Reading()
        self._own_roll_call = self._verdict = _UNSET
        self._has_verdict, self._has_returned, self._is_over = (threading.Event() for _ in range(3))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a call that all ranks enter together, and leave together unless one fails."""
        with (
            _noticing_signals() as was_signalled,
            self._running(self._talk, lambda: self._judge(was_signalled)),
        ):
            try:
                try:
                    yield
                finally:
                    self._has_returned.set()
            except _Interrupt:
                raise ReelfeedError(self._verdict) from None
            except BaseException as error:
                if not _is_broken_connection(error):
                    self._conclude(
                        f"Another rank stopped: rank {self._rank} failed ({_summary(error)}). {_REMEDY}"
                    )
                    raise
                self._find_lost_rank(error)
                raise ReelfeedError(self._verdict) from None

    def _find_lost_rank(self, error: BaseException) -> None:
        self._call_roll(_BEATS_AFTER_BROKEN_CONNECTION)
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                # torchrun answers a death with SIGTERM, which would end this rank before it can say why.
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))
            self._has_verdict.wait(_BEATS_FOR_VERDICT * self._beat_seconds)
        self._conclude(str(error if isinstance(error, LostContactError) else LostContactError.of(error)))

    @contextlib.contextmanager
    def _running(self, *targets: Callable[[], None]) -> Iterator[None]:
        threads = [threading.Thread(target=each, name="reelfeed-heartbeat", daemon=True) for each in targets]
        try:
            for thread in threads:
                thread.start()
            yield
        finally:
            self._is_over.set()
            for thread in threads:
                thread.join(_BEATS_FOR_CLEANUP * self._beat_seconds)

    def _talk(self) -> None:
        keys = ["roll call", f"count/{self._next_rank}", "verdict"]
        sent_roll_call = _UNSET
        with contextlib.suppress(RuntimeError):  # The store is gone, which the other thread sees as silence.
            store = self._store.clone()  # torch blocks its own connection while it waits for a rank.
            for key in keys:
                store.compare_set(key, "", _UNSET)
            while not self._is_over.is_set() and not self._has_verdict.is_set():
                if self._own_roll_call != sent_roll_call:
                    store.set("roll call", sent_roll_call := self._own_roll_call)
                count = store.add(f"count/{self._rank}", 1)
                self._reading = _Reading(count, *(value.decode() for value in store.multi_get(keys)))
                self._is_over.wait(self._beat_seconds)
            if self._has_verdict.is_set():
                store.compare_set("verdict", _UNSET, self._verdict)

    def _judge(self, was_signalled: Callable[[], bool]) -> None:
        before, own_roll_call = _Reading(), _UNSET
        beats_left, silent_beats, unanswered_beats = self._silence_beats, 0, 0
        while not self._has_verdict.is_set():
            if self._is_over.wait(self._beat_seconds):
                return
            if was_signalled():
                self._call_roll(_BEATS_AFTER_SIGNAL)
            now = self._reading
            beats_left, silent_beats = beats_left - 1, silent_beats + 1
            unanswered_beats = unanswered_beats + 1 if now.own_count == before.own_count else 0
            if now.next_count != before.next_count:
                beats_left, silent_beats = self._silence_beats, 0
            if now.roll_call != before.roll_call:
                beats_left = min(beats_left, int(now.roll_call.split()[0]))
            if self._own_roll_call != own_roll_call:  # It counts even if the store cannot pass it on.
                own_roll_call = self._own_roll_call
                beats_left = min(beats_left, int(own_roll_call.split()[0]))
            before = now
            if now.verdict != _UNSET:
                self._conclude(now.verdict)
            elif beats_left <= 0:
                self._conclude(self._describe_silence(silent_beats, unanswered_beats > silent_beats / 2))
        self._end_call()

    def _describe_silence(self, beats: int, is_store_silent: bool) -> str:
        who = (
            "the job's store, usually on rank 0's machine," if is_store_silent else f"rank {self._next_rank}"
        )
        return (
            f"Another rank stopped: {who} gave no sign of life for {beats * self._beat_seconds:.3g} s. Its "
            f"process was killed or is frozen, or its machine is lost. {_REMEDY}"
        )

    def _call_roll(self, beats: int) -> None:
        """Shortens the wait for a rank that is silent now. One that answers has the full time again."""
        self._own_roll_call = f"{beats} {self._rank} {self._reading.own_count}"

    def _conclude(self, verdict: str) -> None:
        if not self._has_verdict.is_set():
            self._verdict = verdict
            self._has_verdict.set()

    def _end_call(self) -> None:
        """An exception lets the watched thread clean up, but cannot reach it inside a collective."""
        if self._has_returned.wait(_BEATS_BEFORE_INTERRUPT * self._beat_seconds):
            return
        thread = ctypes.c_ulong(self._watched_thread)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Interrupt))
        if not self._has_returned.wait(_BEATS_FOR_CLEANUP * self._beat_seconds):
            try:
                print(f"reelfeed: {self._verdict}", file=sys.stderr)
            finally:
                exit_at_once(1)


def _is_broken_connection(error: BaseException) -> bool:
    from torch.distributed import DistError

    is_gloos = isinstance(error, RuntimeError) and re.search(r"gloo[/\\]transport", str(error)) is not None
    return is_gloos or isinstance(error, DistError | LostContactError)


def _summary(error: BaseException) -> str:
    """Its first line, without characters that steer a terminal."""
    line = "".join(filter(str.isprintable, str(error).partition("\n")[0]))[:200].rstrip(".:")
    return line if isinstance(error, ReelfeedError) else f"{type(error).__name__}: {line}".rstrip(": ")


@contextlib.contextmanager
def _noticing_signals() -> Iterator[Callable[[], bool]]:
    """Yields a test for a new SIGTERM or SIGINT. A handler would not run while a collective blocks."""
    reader, writer = socket.socketpair()

    def was_signalled() -> bool:
        try:
            return not {signal.SIGTERM, signal.SIGINT}.isdisjoint(reader.recv(4096))
        except OSError:
            return False

    with reader, writer, contextlib.ExitStack() as stack:
        reader.setblocking(False)
        writer.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, previous)
            if previous != -1:  # An event loop gets its signals this way, and keeps them.
                stack.close()
        yield was_signalled
