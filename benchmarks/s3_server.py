"""Serves a folder as an S3 store on loopback, read-only, and counts what is asked of it.

It runs in a process of its own and sends files through the kernel, so that it takes little CPU time.
"""

import contextlib
import email.utils
import hashlib
import multiprocessing
import os
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


class Store(ThreadingHTTPServer):
    """Each subfolder of `root` is a bucket. The counters and the delay are shared between processes."""

    request_queue_size = 128

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.num_requests, self.num_bytes = multiprocessing.Value("q"), multiprocessing.Value("q")
        self.delay_seconds = multiprocessing.Value("d")

    def take_counts(self) -> tuple[int, int]:
        """Requests and bytes since the last call."""
        counts = self.num_requests.value, self.num_bytes.value
        self.num_requests.value = self.num_bytes.value = 0
        return counts


@contextlib.contextmanager
def serving(root: Path) -> Iterator[Store]:
    """Also points this process's S3 clients, and its children's, at the store."""
    with Store(root) as store:
        os.environ |= {
            "AWS_ENDPOINT_URL": store.url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        process = multiprocessing.get_context("fork").Process(target=store.serve_forever, daemon=True)
        process.start()
        try:
            yield store
        finally:
            process.kill()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Store

    def do_GET(self) -> None:
        time.sleep(self.server.delay_seconds.value)
        address = urlsplit(self.path)
        path = self.server.root / unquote(address.path).strip("/")
        if address.query:
            body = _listing(path, parse_qs(address.query).get("prefix", [""])[0]).encode()
            self._begin(200, len(body), {})
            self.wfile.write(body)
        elif not path.is_file():
            self._begin(404, 0, {})
        else:
            self._send_file(path)

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass

    def _send_file(self, path: Path) -> None:
        size, asked = path.stat().st_size, self.headers.get("Range")
        first, _, last = (asked or "0-").removeprefix("bytes=").partition("-")
        start, end = int(first), min(size, int(last or size) + 1)
        headers = {"ETag": _etag(path), "Last-Modified": email.utils.formatdate(0, usegmt=True)}
        headers |= {"Content-Range": f"bytes {start}-{end - 1}/{size}"} if asked else {}
        self._begin(206 if asked else 200, end - start, headers)
        if self.command == "GET":
            with open(path, "rb") as file, contextlib.suppress(ConnectionError):
                self.connection.sendfile(file, start, end - start)

    def _begin(self, status: int, num_bytes: int, headers: dict[str, str]) -> None:
        with self.server.num_requests.get_lock():
            self.server.num_requests.value += 1
            self.server.num_bytes.value += num_bytes * (self.command == "GET")
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(num_bytes)}).items():
            self.send_header(name, value)
        self.end_headers()


def _etag(path: Path) -> str:
    return '"' + hashlib.md5(f"{path} {path.stat().st_mtime_ns}".encode()).hexdigest() + '"'


def _listing(bucket: Path, prefix: str) -> str:
    """Buckets hold no folders here."""
    files = [path for path in sorted(bucket.iterdir()) if path.name.startswith(prefix)]
    contents = "".join(
        f"<Contents><Key>{path.name}</Key><Size>{path.stat().st_size}</Size><ETag>{_etag(path)}</ETag></Contents>"
        for path in files
    )
    return f"<ListBucketResult><KeyCount>{len(files)}</KeyCount>{contents}</ListBucketResult>"
