import pytest

from reelfeed.tools.captioning import server as client
from support.chat_server import chat_server


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-dummy")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(client, "_FIRST_WAIT_SECONDS", 1e-4)
    with chat_server() as running:
        yield running
