"""moto's S3 server on loopback, which can be stopped and started again without losing its objects."""

import logging
import socket

import fsspec
from moto.server import ThreadedMotoServer


class S3:
    def __init__(self):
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

    def stop(self):
        self._server.stop()
        self._server._server.server_close()

    def upload(self, folder, url):
        filesystem = fsspec.filesystem("s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"])
        filesystem.makedirs(url, exist_ok=True)
        filesystem.put(f"{folder}/", url, recursive=True)
        return url
