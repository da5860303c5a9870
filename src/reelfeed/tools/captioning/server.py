"""A captioner behind an OpenAI-compatible server."""

import base64
import contextlib
import email.utils
import http.client
import io
import json
import logging
import os
import random
import re
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.tools.captioning.asking import Answer, Captioner, RequestFailed
from reelfeed.tools.captioning.settings import KEY_VARIABLE

if TYPE_CHECKING:
    from PIL.Image import Image

_FIRST_WAIT_SECONDS = 0.5  # It doubles with each attempt.
_ATTEMPTS, _ATTEMPTS_WHEN_BUSY = 5, 8  # The latter outlast a limit that is counted by the minute.
_LONGEST_WAIT_SECONDS = 600
_MAX_REPLY_BYTES = 16 << 20
_JPEG_QUALITY = 90
_FIRST_TRY = {"max_tokens": 1024, "temperature": 0.2}
_RETRY = {"max_tokens": 4096, "temperature": 0.7}
_BUSY, _PASSING = (429, 503), (408, 409, 425)
_NO_SUCH_MODEL = re.compile(r"(?i)(invalid|unknown|no such) model|model.{0,100}(not[ _]found|not exist)")
_BAD_KEY = re.compile(r"(?i)(invalid|incorrect|valid).api.key|api.key.(is )?(not.valid|invalid)")
_FILTERED = re.compile(r"(?i)content.(filter|policy|management)|moderation|flagged|safety system")

_log = logging.getLogger(__name__)


class _Reply(NamedTuple):
    status: int
    """0 if no whole reply came. `body` then says why."""
    body: str
    wait_seconds: float | None = None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The key and the frames go only where the user said."""

    def redirect_request(self, *_: Any) -> None:
        return None


class Server(Captioner):
    def __init__(self, url: str, model: str | None, num_at_once: int, limit_seconds: float) -> None:
        self._base = _parse_url(url)
        self._shown = self._base._replace(query="").geturl()  # A query may hold a key.
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SettingsError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._limit_seconds, self.num_at_once = limit_seconds, num_at_once
        self._has_answered, self._paused_until = False, 0.0
        self._unknown_fields: set[str] = set()
        self._model = model or self._only_model()
        self.name = f"{self._model} at {self._shown}" if self._model else self._shown

    def ask(self, frames: Sequence["Image"], prompt: str, is_retry: bool) -> Answer:
        content = [*map(_as_part, frames), {"type": "text", "text": prompt}]
        request: dict[str, Any] = {"messages": [{"role": "user", "content": content}]}
        request |= {"model": self._model} if self._model else {}
        fields, attempt = _RETRY if is_retry else _FIRST_TRY, 0
        while True:
            time.sleep(max(0, self._paused_until - time.monotonic()))
            known = {name: value for name, value in fields.items() if name not in self._unknown_fields}
            reply = self._send("chat/completions", request | known)
            if reply.status == 200 and (answer := _parse_answer(reply.body)):
                return answer
            if 400 <= reply.status < 500 and _FILTERED.search(reply.body):
                return Answer("", is_refusal=True)
            self._stop_if_hopeless(reply)
            # Reasoning models take neither field, and a short context has no room for so many tokens.
            if reply.status in (400, 422) and (refused := {name for name in known if name in reply.body}):
                self._unknown_fields |= refused
                continue
            self._wait(reply, attempt := attempt + 1, len(frames))

    def _wait(self, reply: _Reply, attempt: int, num_frames: int) -> None:
        """Until the next attempt, if there is to be one."""
        if 400 <= reply.status < 500 and reply.status not in (*_BUSY, *_PASSING):
            fewer = ", or show it fewer with `caption_frames`" * (num_frames > 1)
            raise RequestFailed(f"{self._explain(reply)} Check that the model takes images{fewer}.")
        if attempt >= (_ATTEMPTS_WHEN_BUSY if reply.status in _BUSY else _ATTEMPTS):
            raise RequestFailed(f"{self._explain(reply)} That was the last of {attempt} attempts.")
        seconds = _FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(1, 1.25)
        seconds = max(seconds, reply.wait_seconds or 0)
        if seconds > _LONGEST_WAIT_SECONDS:
            raise ReelfeedError(f"{self._explain(reply)} It asks for a wait of {seconds / 60:,.0f} minutes.")
        if seconds > 10:
            _log.info("%s Trying again in %.0f seconds.", self._explain(reply), seconds)
        if reply.status in _BUSY:  # All requests hold back.
            self._paused_until = max(self._paused_until, time.monotonic() + seconds)
        time.sleep(seconds)

    def _stop_if_hopeless(self, reply: _Reply) -> None:
        status, remedy = reply.status, None
        if status in (401, 403) or (status == 400 and _BAD_KEY.search(reply.body)):
            remedy = f"{'Check' if self._key else 'Put'} its key in the environment variable {KEY_VARIABLE}."
        elif status == 402 or (status == 429 and "insufficient_quota" in reply.body):
            remedy = "Check the account's credit."
        elif 400 <= status < 500 and _NO_SUCH_MODEL.search(reply.body):
            remedy = "Name one of its models with `captioner`."
        elif 300 <= status < 400 or status in (404, 405, 501):
            remedy = "Check `server`, which usually ends in /v1, and `captioner`."
        elif status in (400, 422) and not self._model and "model" in reply.body:
            remedy = "Name its model with `captioner`."
        if remedy:
            raise ReelfeedError(f"{self._explain(reply)} {remedy}")

    def _only_model(self) -> str | None:
        """None if the server lists none. Many that serve one model need no name."""
        reply, names = self._send("models"), []
        if reply.status == 401:
            self._stop_if_hopeless(reply)
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            names = [str(each["id"]) for each in json.loads(reply.body)["data"]]
        if len(names) > 1:
            raise SettingsError(
                f"{self._shown} has {len(names):,} models. Name one that takes images with `captioner`: "
                f"{', '.join(sorted(names)[:30])}{', ...' * (len(names) > 30)}"
            )
        return names[0] if names else None

    def _send(self, route: str, payload: dict[str, Any] | None = None) -> _Reply:
        headers = {"Content-Type": "application/json", "User-Agent": "reelfeed"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        url = self._base._replace(path=f"{self._base.path}/{route}").geturl()
        request = urllib.request.Request(url, json.dumps(payload).encode() if payload else None, headers)
        deadline = time.monotonic() + self._limit_seconds
        try:
            try:
                response = self._opener.open(request, timeout=min(self._limit_seconds, 10**6))
            except urllib.error.HTTPError as error:
                response = error
            with response:
                self._has_answered = True
                wait_seconds = _parse_wait(response.headers.get("Retry-After", ""))
                return _Reply(response.status, _read_body(response, deadline), wait_seconds)
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, TimeoutError):
                return _Reply(0, f"none came in {self._limit_seconds:g} seconds; see `time_limit_seconds`")
            is_dropped = isinstance(cause, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError)
            if isinstance(error, urllib.error.URLError) and not (is_dropped or self._has_answered):
                raise ReelfeedError(
                    f"Cannot reach {self._shown}: {cause}. Start the server, or check `server`."
                ) from None
            return _Reply(0, str(cause))

    def _explain(self, reply: _Reply) -> str:
        said: Any = reply.body
        with contextlib.suppress(ValueError, RecursionError):
            said = json.loads(said)
        for key in ("error", "message", "detail"):
            said = said.get(key, said) if isinstance(said, dict) else said
        said = " ".join(str(said).split())
        for secret in filter(None, (self._key, *dict(urllib.parse.parse_qsl(self._base.query)).values())):
            said = said.replace(secret, "***")  # Servers quote the key that they reject.
        what = {0: "gave no answer", 200: "gave no chat completion"}.get(reply.status)
        return f"{self._shown} {what or f'answered {reply.status}'}{f' ({said[:300]})' if said else ''}."


def _parse_url(url: str) -> urllib.parse.SplitResult:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.username is not None:
            raise ReelfeedError(f"`server` must hold no name or password. Put the key in {KEY_VARIABLE}.")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")
            if re.fullmatch(r"[!-~]+", url):
                path = parts.path.rstrip("/").removesuffix("/chat/completions") if parts.path[1:] else "/v1"
                return parts._replace(path=path, fragment="")
    raise SettingsError("`server` must be a URL such as http://localhost:8000/v1.")


def _as_part(frame: "Image") -> dict[str, Any]:
    frame.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _read_body(response: Any, deadline: float) -> str:
    """A socket's time limit starts again with each byte, so it would never end an answer that trickles."""
    body = bytearray()
    while part := response.read1(1 << 16):
        body += part
        if time.monotonic() > deadline:
            raise TimeoutError
        if len(body) > _MAX_REPLY_BYTES:
            raise http.client.HTTPException(f"its reply is over {_MAX_REPLY_BYTES >> 20} MiB")
    return body.decode(errors="replace")


def _parse_wait(header: str) -> float | None:
    """Retry-After is a number of seconds, or a date."""
    if re.fullmatch(r"\s*\d+(\.\d+)?\s*", header, re.ASCII):
        return float(header)
    with contextlib.suppress(ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return None


def _parse_answer(body: str) -> Answer | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        choice = json.loads(body)["choices"][0]
        ending, message = choice.get("finish_reason"), choice["message"]
        text = message.get("refusal") or message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        if isinstance(text, str) and ending not in ("error", "abort"):
            return Answer(
                text, ending == "length", ending == "content_filter" or bool(message.get("refusal"))
            )
    return None
