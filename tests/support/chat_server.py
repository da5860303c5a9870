"""An OpenAI-compatible server on loopback, which reads the numbers of the frames that it is shown."""

import base64
import contextlib
import http.server
import io
import json
import threading
from types import SimpleNamespace

import numpy as np
from PIL import Image

from support.media import frame_indices

DROP = "drop"  # the connection, with no reply


def completion(text, ending="stop", **message):
    return 200, {"choices": [{"message": {"content": text, **message}, "finish_reason": ending}]}


def failure(status, message="", **headers):
    return (
        status,
        {"error": {"message": message}},
        {name.replace("_", "-"): headers[name] for name in headers},
    )


def naming_frames(request):
    return completion(f"frames {' '.join(map(str, request.frames))}")


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        models = self.server.models
        self._send(*(failure(404) if models is None else (200, {"data": [{"id": name} for name in models]})))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        *parts, text = body["messages"][0]["content"]
        files = (io.BytesIO(base64.b64decode(part["image_url"]["url"].split(",")[1])) for part in parts)
        images = [np.asarray(Image.open(file)).transpose(2, 0, 1) for file in files]
        request = SimpleNamespace(
            body=body, prompt=text["text"], frames=frame_indices(images), path=self.path
        )
        request.key, request.size = self.headers["Authorization"], images[0].shape[1:]
        self.server.requests.append(request)
        reply = self.server.script.pop(0) if self.server.script else self.server.answer
        if (reply := reply(request) if callable(reply) else reply) != DROP:
            self._send(*reply)

    def _send(self, status, body, headers=()):
        data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(data)} | dict(headers)).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def chat_server():
    """`script` has the next replies, and `answer` the one after those. A function gets the request."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.models, server.requests, server.script, server.answer = ["seer"], [], [], naming_frames
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
