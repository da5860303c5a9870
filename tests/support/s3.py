"""moto's S3 server on loopback, which can be stopped and started again without losing its objects."""

import contextlib
import logging
import socket
from typing import NamedTuple

import fsspec
import pytest
from moto.core.base_backend import BackendDict
from moto.server import ThreadedMotoServer

from reelfeed.storage import remote


class Request(NamedTuple):
    method: str
    path: str  # /bucket/key, or /bucket for a listing
    range: str | None
    num_bytes: int  # of the answer's body


class Traffic(list):
    """The requests of all processes, in the order in which they were answered."""

    @property
    def num_bytes(self):
        return sum(request.num_bytes for request in self)


class S3:
    def __init__(self):
        self._counters = []
        self.alter = lambda request, body: body  # A test may delay an answer here, or cut it short.
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # What rides out a fault is then reelfeed's own patience.
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()
        self._store, self._server._server.app = self._server._server.app, self._answer

    @contextlib.contextmanager
    def counting(self):
        self._counters.append(traffic := Traffic())
        try:
            yield traffic
        finally:
            self._counters.pop()

    def _answer(self, environ, start_response):
        body = b"".join(self._store(environ, start_response))
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE"), 0)
        body = self.alter(request, body)
        for traffic in self._counters:
            traffic.append(request._replace(num_bytes=len(body)))
        return [body]

    def stop(self):
        self._server.stop()
        self._server._server.server_close()

    def upload(self, folder, url):
        filesystem = fsspec.filesystem("s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"])
        filesystem.makedirs(url, exist_ok=True)
        filesystem.put(f"{folder}/", url, recursive=True)
        return url


@contextlib.contextmanager
def running_s3():
    """An empty server, to which this process and those that it starts send all their S3 requests."""
    server = S3()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        _forget_clients()
        server.start()
        try:
            yield server
        finally:
            server.stop()
            BackendDict.reset()  # moto keeps one store for the whole process.
            _forget_clients()


def _forget_clients():
    """They would keep the address of an earlier server."""
    remote._filesystem.cache_clear()
    fsspec.get_filesystem_class("s3").clear_instance_cache()
