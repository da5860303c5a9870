"""The manifest of version 4, which is for a model with sound."""

import json

import pytest

import reelfeed as rf
from reelfeed.cache import manifest
from support.released import GOLDEN, summarise

FOLDER = GOLDEN / "sound-cache-v4"


def test_it_gives_the_same_batches():
    (batch,) = rf.Loader(rf.Cache(FOLDER / "cache"), 2)
    (stored,) = json.loads((FOLDER / "batches.json").read_text())
    assert {"audio_latents", "audio_mask", "has_audio", "fps"} < stored.keys()
    for key, value in stored.items():
        assert summarise(batch)[key] == (value if key == "seed" else pytest.approx(value, rel=1e-9)), key


def test_a_release_without_sound_refuses_it(monkeypatch):
    monkeypatch.setattr(manifest, "NEWEST_VERSION", 3)
    with pytest.raises(rf.ReelfeedError, match=r"version 4.*Upgrade"):
        rf.Cache(FOLDER / "cache")
