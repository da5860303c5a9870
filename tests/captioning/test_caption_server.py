"""The client, against a server that fails as real ones do."""

import email.utils
import socket
import time

import pytest
from PIL import Image

import reelfeed as rf
from reelfeed.tools.captioning.asking import NoCaption
from reelfeed.tools.captioning.server import Server
from support.chat_server import DROP, completion, failure
from support.media import make_frame

FRAMES = [Image.fromarray(make_frame(index)) for index in (3, 9)]


def describe(url, model=None, limit_seconds=30):
    return Server(url, model, 1, limit_seconds).describe(FRAMES, 2, None)


def test_a_request_has_the_frames_the_key_and_the_only_model(server):
    for url in (server.url, server.url.removesuffix("v1"), f"{server.url}/chat/completions/"):
        assert describe(url) == "frames 3 9"
    assert {(each.path, each.key, each.body["model"]) for each in server.requests} == {
        ("/v1/chat/completions", "Bearer sk-dummy", "seer")
    }
    server.models = None
    assert describe(server.url) == "frames 3 9" and "model" not in server.requests[-1].body
    server.models = ["b", "a"]
    with pytest.raises(rf.SettingsError, match="`captioner`: a, b"):
        describe(server.url)


def test_passing_faults_are_outlasted(server):
    cut = 200, '{"choices": [{"mess', {"Content-Length": 500}
    server.script = [failure(500), DROP, cut, (502, "<html>Bad gateway</html>"), completion(None)]
    server.script += [
        failure(429),
        failure(503),
        (200, {"error": "overloaded"}),
        completion("A ki", "length"),
    ]
    assert describe(server.url) == "frames 3 9" and len(server.requests) == 10
    assert server.requests[-1].body["max_tokens"] > server.requests[0].body["max_tokens"]


def test_an_answer_that_is_late_is_asked_for_again(server):
    server.script = [lambda _: time.sleep(1.5) or completion("late")]
    assert describe(server.url, "seer", limit_seconds=0.5) == "frames 3 9"


def test_it_waits_as_long_as_it_is_told(server, monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    server.script = [failure(429, Retry_After=7), failure(503, Retry_After=date)]
    assert describe(server.url) == "frames 3 9" and 7 in waits and 90 < max(waits) <= 100


def test_fields_that_a_model_refuses_are_left_out(server):
    server.script = [
        failure(400, "Unsupported parameter: 'max_tokens'"),
        failure(400, "'temperature' is fixed"),
    ]
    assert describe(server.url) == "frames 3 9" and server.requests[-1].body.keys() == {"messages", "model"}


@pytest.mark.parametrize(
    "reply",
    [
        completion("<think>I'm sorry, hm.</think>\n\nA red\nkite."),
        completion("it began in the prompt</think> <answer>A red kite.</answer>"),
        completion('**Caption:** "A red kite."', reasoning_content="hm"),
        completion([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "A red kite.\0"}]),
    ],
)
def test_only_the_caption_is_taken_from_an_answer(server, reply):
    server.answer = reply
    assert describe(server.url) == "A red kite."


@pytest.mark.parametrize(
    ("reply", "reason", "num_requests"),
    [
        (completion("I\u2019m sorry, but I can't help with that."), "refused", 3),
        (completion(None, refusal="No."), "refused", 3),
        (failure(400, "It violates our content policy."), "refused", 3),
        (completion("<think>The kite is"), "cut off", 3),
        (completion("<think>a</think> "), "empty", 3),
        (failure(500, "CUDA error"), r"answered 500 \(CUDA error\).*5 attempts", 5),
        (failure(400, "At most 1 image"), "At most 1 image.*`caption_frames`", 1),
    ],
)
def test_a_clip_gets_no_caption_rather_than_a_bad_one(server, reply, reason, num_requests):
    server.answer = reply
    with pytest.raises(NoCaption, match=reason):
        describe(server.url)
    assert len(server.requests) == num_requests


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (failure(401, "Incorrect API key provided: sk-dummy"), r"provided: \*\*\*.*OPENAI_API_KEY"),
        (failure(404, "The model `x` does not exist."), "with `captioner`"),
        (failure(429, "insufficient_quota"), "credit"),
        (failure(429, Retry_After=7200), "120 minutes"),
        (failure(307, Location="/elsewhere"), "Check `server`"),
    ],
)
def test_what_no_retry_mends_stops_at_once(server, reply, message):
    server.answer = reply
    with pytest.raises(rf.ReelfeedError, match=message) as caught:
        describe(server.url)
    assert len(server.requests) == 1 and "sk-dummy" not in str(caught.value)


def test_a_wrong_address_or_key_is_refused_and_no_secret_shown(server, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(rf.ReelfeedError, match=r"Cannot reach http://127.0.0.1:\d+/v1: "):
            describe(f"http://127.0.0.1:{unheard.getsockname()[1]}?key=secret")
    monkeypatch.setenv("OPENAI_API_KEY", "secret\nkey")
    for url in (server.url.removeprefix("http://"), server.url.replace("//", "//me:secret@"), server.url):
        with pytest.raises(rf.ReelfeedError) as caught:
            describe(url)
        assert "secret" not in str(caught.value) and not server.requests
