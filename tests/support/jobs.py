"""Jobs whose ranks are whole programs: they have their own output, exit handlers and exit status.

They fork from a launcher that has done the slow imports once. multiprocessing's children would not do: they
catch every exception and skip the exit handlers.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch.distributed as dist

_DEADLINE_SECONDS = 90  # Only a job that hangs meets it.


def wait_until(condition):
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the job hangs"
        time.sleep(0.02)


class Job:
    def __init__(self, folder, pids, store):
        self.folder, self.pids, self.store = folder, pids, store

    def output(self, rank):
        return (self.folder / f"{rank}.log").read_text()

    def status(self, rank):
        """Waits for the rank to end."""
        file = self.folder / f"{rank}.status"
        wait_until(lambda: file.exists() and file.read_text())
        return int(file.read_text())

    def send_signal(self, number, *ranks):
        for rank in ranks or range(len(self.pids)):
            if not (self.folder / f"{rank}.status").exists():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pids[rank], number)


class Launcher:
    def __init__(self, module):
        """Its jobs run functions of this module."""
        code = f"from support.jobs import serve; serve({module.__name__!r})"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
        self._process = subprocess.Popen(
            [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )

    def close(self):
        self._process.communicate()

    @contextlib.contextmanager
    def job(self, folder, world_size, function, *arguments, silence_seconds=30, has_agent=True):
        """Runs `function(folder, rank, *arguments)`. The store is here, as in torchrun, or else in rank 0."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port, store = listener.getsockname()[1], None
            if has_agent:
                store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(world_size),
            "TORCHELASTIC_USE_AGENT_STORE": str(has_agent),
            "REELFEED_SILENCE_SECONDS": str(silence_seconds),
        }
        request = [str(folder), environment, function.__name__, arguments]
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        job = Job(folder, json.loads(self._process.stdout.readline()), store)
        try:
            yield job
        finally:
            job.send_signal(signal.SIGKILL)


def serve(module_name):
    module = importlib.import_module(module_name)
    gc.freeze()  # Otherwise each rank spends seconds collecting these modules at its exit.
    for line in sys.stdin:
        folder, environment, function, arguments = json.loads(line)
        ranks = {}
        for rank in range(int(environment["WORLD_SIZE"])):
            log = os.open(Path(folder, f"{rank}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            if (pid := os.fork()) == 0:
                os.dup2(log, 1)
                os.dup2(log, 2)
                os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
                getattr(module, function)(Path(folder), rank, *arguments)
                return
            os.close(log)
            ranks[pid] = rank
        print(json.dumps(list(ranks)), flush=True)
        for _ in ranks:
            pid, status = os.wait()
            Path(folder, f"{ranks[pid]}.status").write_text(str(os.waitstatus_to_exitcode(status)))
