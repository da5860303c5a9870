"""The inside of a supervised process.

A request is one line of JSON on stdin, followed by the bytes of its `data`. Its reply is one line of JSON on
stdout, followed by the bytes of the arrays that the call filled. Pipes need no shared memory, which
containers keep small and crashes leave behind.
"""

import contextlib
import importlib
import itertools
import json
import math
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from reelfeed.errors import blame

READY = b"reelfeed worker ready\n"
_DECODERS = ("av", "PIL.Image", "pillow_heif", "simplejpeg")
_PROGRESS_SECONDS = 0.1
_scratch, _call = threading.local(), threading.local()


def serve(num_threads: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not end up in a reply.
    lock = threading.Lock()
    executor = ThreadPoolExecutor(num_threads)
    replies.write(READY)
    replies.flush()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if request["data"] is not None:
            request["data"] = sys.stdin.buffer.read(request["data"])
        executor.submit(_answer, request, replies, lock)
    os._exit(0)  # The parent is gone: do not wait for a decoder that may hang.


def load_decoders(location: str, module: str) -> None:
    """All that a call does before it touches its file. If this kills a process too, the file is innocent."""
    for name in (module, *_DECODERS):
        with contextlib.suppress(Exception):  # That would have been reported, and is no crash.
            importlib.import_module(name)


def report_progress() -> None:
    """Counts a step of this thread's call, and starts its time limit anew. A step may be a single frame."""
    if not hasattr(_call, "due"):
        return
    _call.num_steps += 1
    if (now := time.monotonic()) > _call.due:
        _call.due = now + _PROGRESS_SECONDS
        with _call.lock:
            _call.replies.write(json.dumps({"id": _call.id, "progress": _call.num_steps}).encode() + b"\n")
            _call.replies.flush()


def _answer(request: dict[str, Any], replies: BinaryIO, lock: threading.Lock) -> None:
    due = time.monotonic() + _PROGRESS_SECONDS
    vars(_call).update(id=request["id"], replies=replies, lock=lock, due=due, num_steps=0)
    reply: dict[str, Any] = {"id": request["id"]}
    payload = np.empty(0, np.uint8)
    try:
        function = getattr(importlib.import_module(request["module"]), request["function"])
        filled, outputs = _allocate(request["shapes"])
        keywords = {"outputs": outputs} if outputs else {}
        keywords |= {} if request["data"] is None else {"data": request["data"]}
        line = json.dumps({**reply, "result": function(*request["arguments"], **keywords)})
        payload = filled
    except Exception as error:
        blamed = blame(request["arguments"][0], error)
        line = json.dumps({**reply, "error": type(blamed).__name__, "arguments": blamed.args})
    with lock:
        replies.write(line.encode() + b"\n")
        replies.write(payload.data)
        replies.flush()


def _allocate(shapes: list[list[int]]) -> tuple[Any, list[Any]]:
    """Arrays side by side in this thread's buffer. Fresh pages would cost more than the pipe does."""
    ends = [0, *itertools.accumulate(map(math.prod, shapes))]
    if len(getattr(_scratch, "buffer", ())) <= ends[-1]:
        _scratch.buffer = np.empty(ends[-1] + 1, np.uint8)
    whole = _scratch.buffer[: ends[-1]]
    return whole, [whole[ends[i] : ends[i + 1]].reshape(shape) for i, shape in enumerate(shapes)]
