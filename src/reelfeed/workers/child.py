"""The inside of a supervised process.

A request is one line of JSON on stdin. Its reply is one line of JSON on stdout, followed by the bytes
of the arrays that the call filled. Pipes need no shared memory, which containers keep small and
crashes leave behind.
"""

import importlib
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from reelfeed.errors import MediaError, StorageError

_scratch = threading.local()


def serve(num_threads: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not end up in a reply.
    lock = threading.Lock()
    executor = ThreadPoolExecutor(num_threads)
    for line in sys.stdin.buffer:
        executor.submit(_answer, json.loads(line), replies, lock)
    os._exit(0)  # The parent is gone: do not wait for a decoder that may hang.


def _answer(request: dict[str, Any], replies: BinaryIO, lock: threading.Lock) -> None:
    reply: dict[str, Any] = {"id": request["id"]}
    payload = np.empty(0, np.uint8)
    try:
        function = getattr(importlib.import_module(request["module"]), request["function"])
        filled, outputs = _allocate(request["shapes"])
        keywords = {"outputs": outputs} if outputs else {}
        line = json.dumps({**reply, "result": function(*request["arguments"], **keywords)})
        payload = filled
    except StorageError as error:
        line = json.dumps({**reply, "storage_error": str(error)})
    except MediaError as error:
        line = json.dumps({**reply, "reason": error.reason})
    except Exception as error:
        line = json.dumps({**reply, "reason": f"Reading it failed ({error!r}). Re-encode the file."})
    with lock:
        replies.write(line.encode() + b"\n")
        replies.write(payload.data)
        replies.flush()


def _allocate(shapes: list[list[int]]) -> tuple[Any, list[Any]]:
    """Arrays side by side in this thread's buffer. Fresh pages would cost more than the pipe does."""
    ends = np.cumsum([0, *map(np.prod, shapes)])
    if len(getattr(_scratch, "buffer", ())) <= ends[-1]:
        _scratch.buffer = np.empty(ends[-1] + 1, np.uint8)
    whole = _scratch.buffer[: ends[-1]]
    return whole, [whole[ends[i] : ends[i + 1]].reshape(shape) for i, shape in enumerate(shapes)]
